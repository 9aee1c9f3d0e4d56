"""Hidden names for unfinished files, and the removal of what killed processes left under them.

A writer holds a lock file beside each such name. The system frees a lock when its process dies,
however it dies, so a name whose lock is free belongs to nobody.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

_LOCK = ".lock"
_NAME = re.compile(r"\.dragonlite-[0-9a-f]{8}-[0-9a-f]{12}\.tmp")
# A folder is listed less often the larger it is, so that a write costs no more than this many
# entries on average.
_ENTRIES_A_WRITE = 1000
_writes_until_sweep: dict[str, int] = {}

if sys.platform == "win32":

    def _remove_if_free(lock: str) -> None:
        os.remove(lock)  # which Windows refuses while the file is open

    def _hold(lock: BinaryIO) -> None:
        """On Windows, it is enough that the file is open."""

else:
    import fcntl

    def _remove_if_free(lock: str) -> None:
        with open(lock, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.remove(lock)

    def _hold(lock: BinaryIO) -> None:
        with suppress(OSError):  # on a disk without locks, nobody can take it either
            fcntl.flock(lock, fcntl.LOCK_EX)


@contextmanager
def temporary_name(path: str) -> Iterator[str]:
    """An unused name for a file or a folder. Whatever has it when the block ends is removed.

    It is beside `path`, since a rename is only atomic within one file system.
    """
    folder, base = os.path.split(path)
    _sweep(folder or os.curdir)
    stem, owner = f".dragonlite-{zlib.crc32(os.fsencode(base)):08x}", os.getpid()
    while True:
        name = os.path.join(folder, f"{stem}-{os.urandom(6).hex()}.tmp")
        try:
            with open(name + _LOCK, "xb") as lock:
                _hold(lock)
                if os.path.exists(name + _LOCK):  # or a sweep came between the two calls
                    yield name
                    return
        finally:
            if os.getpid() == owner:  # a forked child must leave it to its parent
                _remove(name)
                _remove(name + _LOCK)


def _sweep(folder: str) -> None:
    """Remove what dead writers left in `folder`, whichever files they were writing."""
    if (waiting := _writes_until_sweep.pop(folder, 0)) > 0:
        _writes_until_sweep[folder] = waiting - 1
        return
    try:
        entries = os.listdir(folder)
    except OSError:
        return
    if len(entries) >= _ENTRIES_A_WRITE:
        _writes_until_sweep[folder] = len(entries) // _ENTRIES_A_WRITE
    for name in filter(_NAME.fullmatch, {entry.removesuffix(_LOCK) for entry in entries}):
        path = os.path.join(folder, name)
        with suppress(OSError):  # its writer is alive, or is another user
            with suppress(FileNotFoundError):
                _remove_if_free(path + _LOCK)
            _remove(path)


def _remove(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.remove(path)
