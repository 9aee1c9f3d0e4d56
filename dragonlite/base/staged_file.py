"""A file object for a library that cannot survive a failed write."""

from __future__ import annotations

import io
import os
from typing import Any


class StagedFile(io.RawIOBase):
    """Changes to an open file, which take effect together at `commit`. No write fails.

    Bytes past the file's old end go to the disk at once, where they harm nothing. Those that
    replace old ones wait in memory, as do all from the moment that the disk refuses any.
    """

    def __init__(self, descriptor: int) -> None:
        self._file = io.FileIO(descriptor, "r+", closefd=False)
        self._old_size = self._size = os.fstat(descriptor).st_size
        self._position = 0
        self._waiting: list[tuple[int, bytes]] = []
        self._failure: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def readinto(self, buffer: Any) -> int:
        start, count = self._position, len(buffer)
        self._file.seek(start)
        content = bytearray(self._file.read(count).ljust(count, b"\0"))
        for place, piece in self._waiting:
            first, last = max(place, start), min(place + len(piece), start + count)
            if first < last:
                content[first - start : last - start] = piece[first - place : last - place]
        memoryview(buffer).cast("B")[:] = content
        self._position += count
        return count

    def write(self, buffer: Any) -> int:
        start, content = self._position, memoryview(buffer).cast("B")
        old = max(self._old_size - start, 0)
        if not self._failure:
            try:
                self._store(start + old, content[old:])
            except OSError as error:
                self._failure = error.with_traceback(None)  # its frames hold the caller's memory
        if waiting := bytes(content if self._failure else content[:old]):
            self._waiting.append((start, waiting))
        self._position += len(content)
        self._size = max(self._size, self._position)
        return len(content)

    def commit(self) -> None:
        """Finish the changes, or raise the disk's error and leave the file as it was."""
        try:
            if self._failure:
                raise self._failure
            self._file.truncate(max(self._size, self._old_size))
        except OSError:
            self._file.truncate(self._old_size)
            raise
        for place, piece in self._waiting:
            self._store(place, memoryview(piece))
        self._file.truncate(self._size)

    def _store(self, place: int, content: memoryview) -> None:
        self._file.seek(place)
        while content:
            content = content[self._file.write(content) :]
