"""What the two kinds of database have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeAlias

from dragonlite.errors import FormatError

#: A key and its value.
Record: TypeAlias = tuple[bytes, bytes]
#: A key, and its value or the means to read that.
LazyRecord: TypeAlias = tuple[bytes, bytes | Callable[[], bytes]]

#: The files that tell the kinds apart.
LMDB_FILE, LEVELDB_FILE = "data.mdb", "CURRENT"


class RecordReader(Protocol):
    """Reads a database's records. It takes no lock on the database, and writes nothing there."""

    #: For messages: "the LMDB 'train_lmdb'".
    description: str

    def __iter__(self) -> Iterator[Record]:
        """One pass, in key order."""

    def lazily(self) -> Iterator[LazyRecord]:
        """One pass in key order, whose values may be left unread until they are called for."""

    def close(self) -> None: ...


class RecordWriter(Protocol):
    """Writes a new database's records. Its errors are OSErrors."""

    def write(self, records: list[Record]) -> None:
        """Add records whose keys rise, from above the last one written."""

    def close(self) -> None: ...


def fetched(records: Iterable[LazyRecord]) -> Iterator[Record]:
    """`records`, with each lazy value read."""
    return ((key, value if isinstance(value, bytes) else value()) for key, value in records)


def no_records(reader: RecordReader) -> FormatError:
    return FormatError(
        f"{reader.description} has no records",
        fix="write it again, and check that the write transaction is committed",
    )


def corrupt(description: str, detail: str) -> FormatError:
    return FormatError(
        f"{description} is truncated or corrupt: {detail}", fix="copy or write it again"
    )
