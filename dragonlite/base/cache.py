"""Values that are slow to make, kept in this process and, as pickles, for later ones.

A pickle may be loaded only by the code that wrote it, so each key covers the package's own files.
"""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from dragonlite import errors
from dragonlite.base import IMPORTED_AT, cache_files
from dragonlite.base.turns import Turn

_T = TypeVar("_T")

# What the values in memory may come to, as pickles. A large net's take about a megabyte.
_MEMORY_BYTES = 32 << 20


class _Held:
    """The in-memory cache: the most recently used values, each with the size of its pickle."""

    def __init__(self) -> None:
        self.values: dict[str, tuple[Any, int]] = {}
        self.nbytes = 0
        self.turn = Turn()

    def take(self, key: str) -> Any:
        with self.turn.lock:
            if (entry := self.values.pop(key, None)) is None:
                return None
            self.values[key] = entry
            return entry[0]

    def add(self, key: str, value: object, nbytes: int) -> None:
        with self.turn.lock:
            self.nbytes += nbytes - self.values.get(key, (None, 0))[1]
            self.values[key] = value, nbytes
            while self.nbytes > _MEMORY_BYTES and self.values:
                self.nbytes -= self.values.pop(next(iter(self.values)))[1]


_held = _Held()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:40]


def key_of(*parts: object) -> str:
    """The key for a value that depends on `parts`, whose `repr` must tell all about them."""
    return digest(f"{_code_stamp()} {parts!a}".encode())


def _own_files(folder: str) -> Iterator[tuple[str, int, int, bool]]:
    """Each file under `folder`: its name, size and time, and whether it changed since import."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                status = entry.stat()
                # After an upgrade under a running process, that process runs neither version.
                changed = status.st_mtime_ns > IMPORTED_AT
                yield entry.name, status.st_size, status.st_mtime_ns, changed
            elif entry.name != "__pycache__":
                yield from _own_files(entry.path)


@functools.cache
def _code_stamp() -> str:
    """A digest of the package's files and NumPy's version.

    As for Python's own compiled files, a size and a time stand for each file's contents.
    """
    import numpy

    return digest(ascii((sorted(_own_files(errors.PACKAGE)), numpy.__version__)).encode())


def recall(key: str) -> Any:
    """The value that was kept for `key`, or None. All callers share it, so none may change it."""
    if (value := _held.take(key)) is None and (content := cache_files.load(key)) is not None:
        value = pickle.loads(content)
        _held.add(key, value, len(content))
    return value


def keep(key: str, value: _T) -> _T:
    """Store `value`, and give it back as a later process would get it."""
    try:
        content = pickle.dumps(value, protocol=5)
    except RecursionError:  # such as the size of a crop of a crop, a hundred times over
        return value
    cache_files.save(key, [content])
    kept: _T = pickle.loads(content)
    _held.add(key, kept, len(content))
    return kept


def recalled(
    key: str | None, make: Callable[[], _T], keeps: Callable[[_T], bool] = lambda value: True
) -> _T:
    """The cached value for `key`, or else `make()`. A key of None bypasses the cache.

    A new value is cached only if `keeps(value)` holds and making it gave no warning.
    """
    if key is None:
        return make()
    value: _T | None = recall(key)
    if value is not None:
        return value
    warnings = errors.warnings_given()
    value = make()
    return keep(key, value) if warnings == errors.warnings_given() and keeps(value) else value


def forget() -> None:
    """Drop what this process holds, as if it had just started."""
    global _held
    _held = _Held()
