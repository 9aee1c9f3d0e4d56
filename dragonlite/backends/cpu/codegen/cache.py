"""Compiled objects on disk. The cache is only ever a saving: any fault in it means recompiling."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from dragonlite.base.limits import size_setting

VERSION = 1
_HEADER = b"DragonLite cache" + VERSION.to_bytes(4, "little")
_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY, _UNFINISHED = ".entry", ".unfinished"
_DEFAULT_LIMIT = 512 << 20
_BLOCK_BYTES = 4096  # the least that a file takes on most disks
# Listing the folder is slow, so it is trimmed this often while one limit's worth is written.
_TRIMS_A_LIMIT = 16

#: For each folder, what this process may still write before it trims again.
_allowances: dict[Path, int] = {}


def load(key: str) -> bytes | None:
    path = _folder() / f"{key}{_ENTRY}"
    try:
        if not (_limit() and _is_private(path.parent)):
            return None
        with open(path, "rb", opener=_without_waiting) as file:
            # The open file is what counts: the folder may have been swapped since its check.
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_own(status)) or status.st_size > _limit():
                return None
            start, content = file.read(len(_HEADER) + _DIGEST_BYTES), file.read()
    except OSError:
        return None
    if start != _start(key, content):  # LLVM aborts the process on a damaged object
        return None
    with suppress(OSError):
        os.utime(path)  # so that trimming keeps what is in use
    return content


def save(key: str, code: bytes) -> None:
    folder, limit = _folder(), _limit()
    entry = _start(key, code) + code
    if _on_disk(len(entry)) > limit:
        return
    with suppress(OSError):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if not _is_private(folder):
            return
        descriptor, temporary = tempfile.mkstemp(_UNFINISHED, dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(entry)
            os.replace(temporary, folder / f"{key}{_ENTRY}")
        finally:
            Path(temporary).unlink(missing_ok=True)
        _allowances[folder] = _allowances.get(folder, 0) - _on_disk(len(entry))
        if _allowances[folder] < 0:
            _allowances[folder] = limit // _TRIMS_A_LIMIT
            _trim(folder, limit - limit // _TRIMS_A_LIMIT)


def _folder() -> Path:
    folder = os.environ.get("DRAGONLITE_CACHE_DIR")
    if not folder:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.join(home, "dragonlite")
    # Users who are given one cache folder each get their own part of it.
    return Path(folder, "cpu" if sys.platform == "win32" else f"cpu-{os.geteuid()}")


def _limit() -> int:
    chosen = size_setting("DRAGONLITE_CACHE_LIMIT")
    return _DEFAULT_LIMIT if chosen is None else chosen


def _start(key: str, content: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode() + b"\0" + content).digest()


def _without_waiting(path: str, flags: int) -> int:
    """Opening a pipe would wait for its writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_own(status: os.stat_result) -> bool:
    """Entries are machine code, so nobody else may have been able to write them."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_private(folder: Path) -> bool:
    if private := _is_own(folder.stat()):
        return private
    warnings.warn(
        f"other users can write to the kernel cache {str(folder)!r}, so it is not used; "
        "delete it, or set DRAGONLITE_CACHE_DIR to a folder of your own",
        stacklevel=1,
    )
    return False


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES


def _trim(folder: Path, room: int) -> None:
    """Keep the most recently used files that fit. What killed writers left ages out with them."""
    files = []
    for name in os.listdir(folder):
        if name.endswith((_ENTRY, _UNFINISHED)):
            with suppress(OSError):  # another process is trimming too
                status = os.stat(folder / name)
                files.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(files, reverse=True):
        room -= _on_disk(size)
        if room < 0:
            with suppress(OSError):
                os.remove(folder / name)
