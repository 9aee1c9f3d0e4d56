"""The records of an LMDB database, as bytes.

The reader walks the file's B-tree itself. The lmdb package refuses to open one database twice in a
process, and scripts often hold theirs open; it also maps the file, so damage kills the process.
"""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from dragonlite.base.files import reject_impostor
from dragonlite.caffe.data.records import LMDB_FILE, LazyRecord, Record, corrupt, fetched
from dragonlite.errors import FileError, FormatError

_MAGIC = 0xBEEFC0DE
# By the format's version (LMDB 0.9 writes 1, and LMDB 1.0 writes 3), for 64-bit machines: the size
# of a page's header, and the place in a page from which its offsets count.
_LAYOUTS = {1: (16, 0), 3: (24, 24)}
# The page size; the main tree's flags, depth, record count and root; the last page; the commit.
_META = struct.Struct("<24xI48xHH24xQQQQ")
# A leaf's value size and flags, which in a branch are the halves of a page number; the key size.
_NODE = struct.Struct("<IHH")
_LEAF_PAGE, _SEPARATE_VALUE, _DUPLICATE_KEYS = 2, 1, 4
_MAX_DEPTH = 32
_FIRST_MAP_BYTES = 2**24


class _Meta(NamedTuple):
    page_size: int
    flags: int
    depth: int
    records: int
    root: int
    last_page: int
    commit: int


class LmdbReader:
    """Reads an LMDB's file. Each pass gives the records of the last commit before it."""

    def __init__(self, path: str) -> None:
        self.description = f"the LMDB {path!r}"
        name = os.path.join(path, LMDB_FILE) if os.path.isdir(path) else path
        if not os.path.isfile(name):
            raise FormatError(
                f"{path!r} is not an LMDB: it has no {LMDB_FILE}",
                fix=f"name the folder that holds {LMDB_FILE}",
            )
        try:
            self._file = open(name, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._unreadable(error) from None
        self._close = weakref.finalize(self, self._file.close)
        self._close.atexit = False  # a prefetching thread may still be reading then
        start = self._file.read(512)
        reject_impostor(start, name, "LMDB file")
        self._size = 0
        for version, (header, base) in _LAYOUTS.items():
            if start.startswith(struct.pack("<II", _MAGIC, version), header):
                self._version, self._header, self._base = version, header, base
                return
        raise corrupt(self.description, "it does not start as the LMDBs of 64-bit machines do")

    def close(self) -> None:
        self._close()

    def __iter__(self) -> Iterator[Record]:
        return fetched(self.lazily())

    def lazily(self) -> Iterator[LazyRecord]:
        meta = self._meta()
        needed = (meta.last_page + 1) * meta.page_size
        if self._size < needed:
            raise corrupt(self.description, f"it has {self._size:,} of its {needed:,} bytes")
        if meta.flags & _DUPLICATE_KEYS:
            raise FormatError(
                f"{self.description} allows duplicate keys", fix="write it again without dupsort"
            )
        count = 0
        try:
            for page in self._leaves(meta.root, meta.depth, meta) if meta.records else ():
                records = self._records(page)
                count += len(records)
                if count > meta.records:
                    break
                yield from records
        except struct.error:
            raise self._damaged(meta, "a record lies outside its page") from None
        if count != meta.records:
            raise self._damaged(meta, f"it does not have its {meta.records:,} records")

    def _meta(self) -> _Meta:
        """The header of the latest commit. Commits take turns to write the first two pages."""
        self._size = os.fstat(self._file.fileno()).st_size
        first = _Meta(*_META.unpack(self._read(self._header, _META.size)))
        second = _Meta(*_META.unpack(self._read(first.page_size + self._header, _META.size)))
        meta = second if second.commit > first.commit else first
        if not 256 <= meta.page_size <= 2**16 or meta.depth > _MAX_DEPTH:
            raise corrupt(self.description, "its header is damaged")
        return meta

    def _leaves(self, number: int, depth: int, meta: _Meta) -> Iterator[bytes]:
        page = self._read(number * meta.page_size, meta.page_size)
        (flags,) = struct.unpack_from("<H", page, self._header - 6)
        is_leaf = bool(flags & _LEAF_PAGE)
        if page[:8] != number.to_bytes(8, "little") or is_leaf != (depth == 1) or depth < 1:
            raise self._damaged(meta, f"page {number} is not what its tree expects")
        if is_leaf:
            yield page
            return
        for start in self._nodes(page):
            low, high, _ = _NODE.unpack_from(page, start)
            yield from self._leaves(low | high << 32, depth - 1, meta)

    def _nodes(self, page: bytes) -> list[int]:
        (end,) = struct.unpack_from("<H", page, self._header - 4)
        count = (end + self._base - self._header) // 2
        return [self._base + at for at in struct.unpack_from(f"<{count}H", page, self._header)]

    def _records(self, page: bytes) -> list[LazyRecord]:
        records: list[LazyRecord] = []
        for start in self._nodes(page):
            size, flags, key_size = _NODE.unpack_from(page, start)
            start += _NODE.size
            key = page[start : start + key_size]
            start += key_size + (key_size & 1 if self._version == 3 else 0)
            if flags & _SEPARATE_VALUE:
                (number,) = struct.unpack_from("<Q", page, start)
                records.append((key, partial(self._read, number * len(page) + self._header, size)))
            else:
                records.append((key, page[start : start + size]))
        return records

    def _read(self, start: int, size: int) -> bytes:
        content = b""
        try:
            if start + size <= self._size:
                self._file.seek(start)
                content = self._file.read(size)
        except OSError as error:
            raise self._unreadable(error) from None
        if len(content) < size:
            raise corrupt(self.description, f"it ends before byte {start + size:,}")
        return content

    def _damaged(self, meta: _Meta, detail: str) -> FormatError:
        if self._meta().commit == meta.commit:
            return corrupt(self.description, detail)
        return FormatError(
            f"{self.description} was changed while it was being read",
            fix="finish writing it before the net is built",
        )

    def _unreadable(self, error: OSError) -> FileError:
        return FileError(
            f"cannot read {self.description}: {error.strerror}", fix="check its permissions"
        )


class LmdbWriter:
    def __init__(self, folder: str) -> None:
        import lmdb

        self._lmdb = lmdb
        try:
            self._environment = lmdb.open(folder, lock=False, sync=False, map_size=_FIRST_MAP_BYTES)
        except lmdb.Error as error:
            raise OSError(str(error)) from None

    def write(self, records: list[Record]) -> None:
        environment = self._environment
        try:
            while True:
                try:
                    with environment.begin(write=True) as transaction:
                        _, added = transaction.cursor().putmulti(records, append=True)
                    assert added == len(records), "the keys must rise"
                    return
                except self._lmdb.MapFullError:
                    environment.set_mapsize(2 * environment.info()["map_size"])
        except self._lmdb.Error as error:
            raise OSError(str(error)) from None

    def close(self) -> None:
        try:
            self._environment.sync(True)
        except self._lmdb.Error as error:
            raise OSError(str(error)) from None
        finally:
            self._environment.close()
