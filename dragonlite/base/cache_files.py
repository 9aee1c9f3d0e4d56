"""The cache's folder. It is only ever a saving: any fault in it means doing the work again."""

from __future__ import annotations

import mmap
import os
import stat
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

import xxhash

from dragonlite.base.limits import LARGE_BYTES, size_setting

VERSION = 2

# An entry is this header, a checksum of its key and its content, zeros, and then the content.
_HEADER = b"DragonLite cache" + VERSION.to_bytes(4, "little")
_CONTENT_START = 64  # so that mapped content is aligned as any other memory is
_ENTRY, _UNFINISHED = ".entry", ".unfinished"
_DEFAULT_LIMIT = 1 << 30
_BLOCK_BYTES = 4096  # the least that a file takes on most disks
# Listing the folder is slow, so it is trimmed this often while one limit's worth is written.
_TRIMS_A_LIMIT = 16

#: For each folder, what this process may still write before it trims again.
_allowances: dict[str, int] = {}


def load(key: str) -> memoryview | None:
    """The content of the entry for `key`, or None if it is missing, damaged or not to be trusted.

    A large entry is memory-mapped, so that processes share it. A write to it stays in this process.
    """
    folder, limit = _folder(), _limit()
    path = os.path.join(folder, f"{key}{_ENTRY}")
    try:
        if not (limit and _is_private(folder)):
            return None
        with open(path, "rb", opener=_without_waiting) as file:
            # The open file is what counts: the folder may have been swapped since its check.
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_own(status)) or status.st_size > limit:
                return None
            if status.st_size < LARGE_BYTES:
                entry = memoryview(file.read())
            else:
                entry = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except (OSError, ValueError):  # ValueError: it was emptied meanwhile
        return None
    content = entry[_CONTENT_START:]
    if entry[:_CONTENT_START] != _start(key, [content]):
        return None
    with suppress(OSError):
        os.utime(path)  # so that trimming keeps what is in use
    return content


def save(key: str, pieces: Sequence[bytes | memoryview]) -> None:
    """Store the bytes of `pieces`, unless they would push most other entries out."""
    folder, limit = _folder(), _limit()
    taken = _on_disk(_CONTENT_START + sum(map(len, pieces)))
    if taken > limit // 2:
        return
    with suppress(OSError):
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        os.makedirs(folder, 0o700, exist_ok=True)
        if not _is_private(folder):
            return
        temporary = os.path.join(folder, os.urandom(12).hex() + _UNFINISHED)
        try:
            with open(temporary, "xb", opener=_for_owner_alone) as file:
                file.writelines([_start(key, pieces), *pieces])
            os.replace(temporary, os.path.join(folder, f"{key}{_ENTRY}"))
        finally:
            with suppress(FileNotFoundError):
                os.remove(temporary)
        _allowances[folder] = _allowances.get(folder, 0) - taken
        if _allowances[folder] < 0:
            _allowances[folder] = limit // _TRIMS_A_LIMIT
            _trim(folder, limit - limit // _TRIMS_A_LIMIT)


def _folder() -> str:
    folder = os.environ.get("DRAGONLITE_CACHE_DIR")
    if not folder:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.path.join(home, "dragonlite")
    # Users who are given one cache folder each get their own part of it.
    return os.path.join(folder, "cpu" if sys.platform == "win32" else f"cpu-{os.geteuid()}")


def _limit() -> int:
    chosen = size_setting("DRAGONLITE_CACHE_LIMIT")
    return _DEFAULT_LIMIT if chosen is None else chosen


def _start(key: str, pieces: Sequence[bytes | memoryview]) -> bytes:
    """The bytes that precede an entry's content: the header, the checksum and the padding."""
    checksum = xxhash.xxh3_128(key.encode() + b"\0")
    for piece in pieces:
        checksum.update(piece)
    return (_HEADER + checksum.digest()).ljust(_CONTENT_START, b"\0")


def _for_owner_alone(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _without_waiting(path: str, flags: int) -> int:
    """An opener that does not block, as opening a pipe would until its writer came."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_own(status: os.stat_result) -> bool:
    """Whether only this user can have written the file. That matters: entries are machine code."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_private(folder: str) -> bool:
    """Whether only this user can write to `folder`. It warns if not."""
    if private := _is_own(os.stat(folder)):
        return private
    warnings.warn(
        f"other users can write to the kernel cache {folder!r}, so it is not used; "
        "delete it, or set DRAGONLITE_CACHE_DIR to a folder of your own",
        stacklevel=1,
    )
    return False


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES


def _trim(folder: str, room: int) -> None:
    """Keep the most recently used files that fit. What killed writers left ages out with them."""
    files = []
    for name in os.listdir(folder):
        if name.endswith((_ENTRY, _UNFINISHED)):
            with suppress(OSError):  # another process is trimming too
                status = os.stat(os.path.join(folder, name))
                files.append((status.st_mtime_ns, status.st_size, name))
    for _, size, name in sorted(files, reverse=True):
        room -= _on_disk(size)
        if room < 0:
            with suppress(OSError):
                os.remove(os.path.join(folder, name))
