"""What a data layer reads its samples from: a list or a database, in order or shuffled."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import decode_name, missing_file
from dragonlite.caffe.data.cursor import Cursor
from dragonlite.caffe.data.leveldb_records import LevelDbReader
from dragonlite.caffe.data.lmdb_records import LmdbReader
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.records import (
    LEVELDB_FILE,
    LMDB_FILE,
    Record,
    RecordReader,
    fetched,
    no_records,
)
from dragonlite.caffe.data.source import closed_error, naming
from dragonlite.proto import caffe_pb2


def open_database(path: str, backend: str) -> RecordReader:
    """A reader for an "lmdb" or a "leveldb". A folder that is plainly one kind is read so."""
    if not os.path.exists(path):
        raise missing_file(path, "database")
    is_lmdb = os.path.isfile(path) or os.path.exists(os.path.join(path, LMDB_FILE))
    if is_lmdb == os.path.exists(os.path.join(path, LEVELDB_FILE)):
        is_lmdb = backend == "lmdb"
    return LmdbReader(path) if is_lmdb else LevelDbReader(path)


def one_pass(reader: RecordReader) -> Iterator[Record]:
    """A database's records, once each. It raises if there are none."""
    records = iter(reader)
    first = next(records, None)
    if first is None:
        raise no_records(reader)
    return chain([first], records)


def naming_record(reader: RecordReader, key: bytes) -> AbstractContextManager[None]:
    return naming(record_name(reader, key))


def record_name(reader: RecordReader, key: bytes) -> str:
    return f"record {decode_name(key)!r} of {reader.description}"


class Entries(Protocol):
    """An endless sequence of entries, read in passes."""

    def read(self, place: Place, start: int, count: int) -> list[tuple[str, Any]]:
        """`count` entries from number `start` on, each as (its location for errors, the entry)."""

    def close(self) -> None: ...


class Listed:
    """Entries that are held in memory. `shuffle` reorders them for each pass."""

    def __init__(self, entries: Sequence[tuple[str, Any]], shuffle: bool):
        self._entries, self._shuffle = entries, shuffle
        #: The order of the current pass, under that pass's key and number.
        self._orders: dict[tuple[int, int], NDArray[np.int64]] = {}

    def read(self, place: Place, start: int, count: int) -> list[tuple[str, Any]]:
        return [self._entry(place, number) for number in range(start, start + count)]

    def _entry(self, place: Place, number: int) -> tuple[str, Any]:
        epoch, position = divmod(number, len(self._entries))
        if (key := (place.key, epoch)) not in self._orders:
            self._orders = {key: self.order(place, epoch)}
        return self._entries[int(self._orders[key][position])]

    def order(self, place: Place, epoch: int) -> NDArray[np.int64]:
        return place.order(len(self._entries), self._shuffle, epoch)

    def close(self) -> None:
        """No file stays open."""


class Stored:
    """A database's records. To shuffle them it lists them all, and of a LevelDB reads them all."""

    def __init__(self, path: str, backend: int, shuffle: bool = False):
        self.reader = open_database(path, caffe_pb2.DataParameter.DB.Name(backend).lower())
        self._cursor: Cursor | None = Cursor(self.reader)
        self._shuffle = shuffle
        self._listed: Listed | None = None

    def records(self, place: Place, start: int, count: int) -> list[Record]:
        if self._cursor is None:
            raise closed_error()
        if not self._shuffle:
            return self._cursor.read(start, count)
        if self._listed is None:
            if not (everything := [("", record) for record in self.reader.lazily()]):
                raise no_records(self.reader)
            self._listed = self.listed(everything)
        return list(fetched(record for _, record in self._listed.read(place, start, count)))

    def listed(self, records: list[tuple[str, Any]]) -> Listed:
        return Listed(records, shuffle=True)

    def read(self, place: Place, start: int, count: int) -> list[tuple[str, Any]]:
        records = self.records(place, start, count)
        return [(record_name(self.reader, key), value) for key, value in records]

    def close(self) -> None:
        self._cursor = None
        self.reader.close()
