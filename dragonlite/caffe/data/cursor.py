"""A database as an endless sequence of records, to be read from any position."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from dragonlite.caffe.data.records import LazyRecord, Record, RecordReader, fetched, no_records


class Cursor:
    """Reads records by position. A database only goes forward, so going back starts a new pass."""

    def __init__(self, reader: RecordReader) -> None:
        self._reader = reader
        self._pass: Iterator[LazyRecord] | None = None
        #: The positions of this pass's first record, and of its next.
        self._start = self._next = 0
        #: The number of records, once a pass has ended.
        self._length = 0

    def read(self, position: int, count: int) -> list[Record]:
        """`count` records from `position` on, wrapping around at the database's end."""
        # After an error the pass cannot go on, so it is put back only at the end.
        records, self._pass = self._pass, None
        if records is None or position < self._next:
            records = self._begin(0, position)
        found: list[Record] = []
        while True:
            self._next += sum(1 for _ in islice(records, max(position - self._next, 0)))
            taken = list(fetched(islice(records, count - len(found))))
            found += taken
            self._next += len(taken)
            if len(found) == count:
                self._pass = records
                return found
            self._length = self._next - self._start
            if not self._length:
                raise no_records(self._reader)
            records = self._begin(self._next, position)

    def _begin(self, start: int, position: int) -> Iterator[LazyRecord]:
        """Start the pass at `start`, or a later one if whole passes lie before `position`."""
        if self._length and position > start:
            start = position - (position - start) % self._length
        self._start = self._next = start
        return self._reader.lazily()
