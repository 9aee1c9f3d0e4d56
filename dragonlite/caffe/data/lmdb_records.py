"""The records of an LMDB database, as bytes."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from dragonlite.caffe.data.source import closed_error
from dragonlite.caffe.files import missing_file, reject_impostor, temporary_name, write_failure
from dragonlite.errors import FileError, FormatError

_DATA_FILE = "data.mdb"

# lmdb refuses to open one file twice in a process, so readers share environments, by inode.
# The lock is reentrant because the garbage collector may release a reader at any moment.
_lock = threading.RLock()
_environments: dict[tuple[int, int], Any] = {}
_reader_counts: Counter[tuple[int, int]] = Counter()


class RecordReader:
    """Reads a database in key order, round and round. It takes no lock and writes nothing."""

    def __init__(self, path: str) -> None:
        import lmdb

        self._path = path
        self._lmdb_error = lmdb.Error
        identity, self._environment = _acquire(path)
        self._release = weakref.finalize(self, _release, identity)
        self._release.atexit = False  # a prefetching thread may still be reading then
        try:
            self._count: int = self._environment.stat()["entries"]
            if not self._count:
                raise FormatError(
                    f"the LMDB {path!r} has no records",
                    fix="write it again, and check that the write transaction is committed",
                )
            self._transaction = self._environment.begin()
        except BaseException:
            self._release()
            raise
        self.rewind()

    def rewind(self) -> None:
        self._values = self._transaction.cursor().iternext(keys=False)
        self.position = 0

    def read(self, count: int) -> list[bytes]:
        if not self._release.alive:
            raise closed_error()
        records: list[bytes] = []
        while len(records) < count:
            if self.position == self._count:
                self.rewind()
            wanted = min(count - len(records), self._count - self.position)
            try:
                run = list(islice(self._values, wanted))
            except self._lmdb_error as error:
                raise _corrupt(self._path, str(error)) from None
            if len(run) < wanted:
                raise _corrupt(self._path, f"it has fewer than its {self._count:,} records")
            records += run
            self.position += wanted
        return records

    def key_at(self, position: int) -> bytes:
        """Walks from the start, so it is for error messages only."""
        keys = self._transaction.cursor().iternext(values=False)
        return bytes(next(islice(keys, position % self._count, None)))

    def close(self) -> None:
        if self._release.alive:
            self._transaction.abort()
            self._release()


def _acquire(path: str) -> tuple[tuple[int, int], Any]:
    data_file = _find_data_file(path)
    status = os.stat(data_file)
    identity = (status.st_dev, status.st_ino)
    with _lock:
        _reader_counts[identity] += 1
        try:
            if identity not in _environments:
                _environments[identity] = _open(path, data_file)
        except BaseException:
            _release(identity)
            raise
        return identity, _environments[identity]


def _release(identity: tuple[int, int]) -> None:
    with _lock:
        _reader_counts[identity] -= 1
        if not _reader_counts[identity]:
            del _reader_counts[identity]
            if identity in _environments:
                _environments.pop(identity).close()


def _find_data_file(path: str) -> str:
    if not os.path.exists(path):
        raise missing_file(path, "LMDB")
    data_file = os.path.join(path, _DATA_FILE) if os.path.isdir(path) else path
    if os.path.isfile(data_file):
        return data_file
    if os.path.exists(os.path.join(path, "CURRENT")):
        raise FormatError(f"{path!r} is a LevelDB, not an LMDB", fix="convert it to an LMDB")
    raise FormatError(
        f"{path!r} is not an LMDB: it has no {_DATA_FILE}",
        fix=f"name the folder that holds {_DATA_FILE}",
    )


def _open(path: str, data_file: str) -> Any:
    import lmdb

    try:
        with open(data_file, "rb") as file:
            start = file.read(512)
    except OSError as error:
        raise FileError(
            f"cannot read the LMDB {path!r}: {error.strerror}", fix="check its permissions"
        ) from None
    if not start:
        raise _corrupt(path, "its file is empty")
    reject_impostor(start, data_file, "LMDB file")
    try:
        environment = lmdb.open(data_file, subdir=False, readonly=True, lock=False)
    except lmdb.Error as error:
        if "already open" in str(error):
            raise FileError(
                f"the LMDB {path!r} is already open elsewhere in this process",
                fix="call close() on the lmdb environment that your script opened",
            ) from None
        raise _corrupt(path, str(error).removeprefix(f"{data_file}: ")) from None

    # The file is mapped into memory, where a read past its end would kill the process.
    needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    size = os.path.getsize(data_file)
    if size < needed:
        environment.close()
        raise _corrupt(path, f"it has {size:,} of its {needed:,} bytes")
    return environment


def _corrupt(path: str, detail: str) -> FormatError:
    return FormatError(
        f"the LMDB {path!r} is truncated or corrupt: {detail}", fix="copy or write it again"
    )


def write_records(path: str, records: Iterable[tuple[bytes, bytes]], max_bytes: int) -> None:
    """Make a database of (key, value) pairs in rising key order, in place of any at `path`."""
    import lmdb

    temporary = temporary_name(os.path.join(path, _DATA_FILE))
    try:
        if not os.path.isdir(path):
            os.mkdir(path)
        with (
            lmdb.open(temporary, subdir=False, lock=False, map_size=max_bytes) as environment,
            environment.begin(write=True) as transaction,
        ):
            transaction.cursor().putmulti(records, append=True)
        os.replace(temporary, os.path.join(path, _DATA_FILE))
    except OSError as error:
        raise write_failure(path, error) from None
    except lmdb.Error as error:
        raise FileError(
            f"cannot write the LMDB {path!r}: {error}",
            fix="check that its folder is writable and its disk is not full",
        ) from None
    finally:
        with suppress(OSError):
            os.remove(temporary)
