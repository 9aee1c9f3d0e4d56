"""What the two kinds of database have in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol, TypeAlias

from dragonlite.errors import FormatError

#: A key and its value.
Record: TypeAlias = tuple[bytes, bytes]

#: The files that tell the kinds apart.
LMDB_FILE, LEVELDB_FILE = "data.mdb", "CURRENT"


class RecordReader(Protocol):
    """It takes no lock on its database, and writes nothing there."""

    #: For messages: "the LMDB 'train_lmdb'".
    description: str

    def __iter__(self) -> Iterator[Record]:
        """One pass, in key order."""

    def close(self) -> None: ...


class RecordWriter(Protocol):
    """Its errors are OSErrors."""

    def write(self, records: list[Record]) -> None:
        """Add records whose keys rise, from above the last one written."""

    def close(self) -> None: ...


def corrupt(description: str, detail: str) -> FormatError:
    return FormatError(
        f"{description} is truncated or corrupt: {detail}", fix="copy or write it again"
    )
