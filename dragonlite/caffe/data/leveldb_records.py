"""The records of a LevelDB database, as bytes. This needs the `leveldb` extra."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from dragonlite.base.temporary import temporary_name
from dragonlite.caffe.data.records import LEVELDB_FILE, Record, corrupt
from dragonlite.errors import FileError, FormatError


def _plyvel(path: str) -> Any:
    try:
        import plyvel
    except ImportError as error:
        raise FileError(
            f"the LevelDB {path!r} needs plyvel, which cannot be imported ({error})",
            fix='run pip install ".[leveldb]" in the DragonLite checkout',
        ) from None
    return plyvel


class LevelDbReader:
    """Reads a LevelDB through a scratch folder of links, since opening one rewrites it.

    A database can then be on a read-only disk, or open in other nets and processes.
    """

    def __init__(self, path: str) -> None:
        self.description = f"the LevelDB {path!r}"
        if not os.path.isfile(os.path.join(path, LEVELDB_FILE)):
            raise FormatError(
                f"{path!r} is not a LevelDB: it has no file {LEVELDB_FILE}",
                fix="name the database's folder; for an LMDB, set the backend to LMDB",
            )
        self._plyvel = _plyvel(path)
        stack = ExitStack()
        self._remove = weakref.finalize(self, stack.close)
        scratch = stack.enter_context(temporary_name(os.path.join(tempfile.gettempdir(), "db")))
        try:
            os.mkdir(scratch, 0o700)
            _link_files(path, scratch)
            self._database = self._plyvel.DB(scratch, paranoid_checks=True)
        except self._plyvel.Error as error:
            raise corrupt(self.description, _reason(error).replace(scratch, path)) from None
        except OSError as error:
            raise FileError(
                f"cannot read {self.description}: {error}", fix="check its permissions"
            ) from None

    def __iter__(self) -> Iterator[Record]:
        try:
            yield from self._database.iterator(verify_checksums=True, fill_cache=False)
        except self._plyvel.Error as error:
            raise corrupt(self.description, _reason(error)) from None

    def lazily(self) -> Iterator[Record]:
        """One pass, with the values read: LevelDB stores them between the keys."""
        return iter(self)

    def close(self) -> None:
        self._database.close()
        self._remove()


def _link_files(folder: str, scratch: str) -> None:
    """Mirror a database in `scratch`: links to its tables, which never change, and copies."""
    for name in os.listdir(folder):
        original, copy = os.path.abspath(os.path.join(folder, name)), os.path.join(scratch, name)
        if name.endswith((".ldb", ".sst")):
            try:
                os.symlink(original, copy)
            except OSError:  # Windows lets few users make links
                shutil.copyfile(original, copy)
        elif name.endswith(".log") or name.startswith(("MANIFEST", LEVELDB_FILE)):
            shutil.copyfile(original, copy)


def _reason(error: Exception) -> str:
    return " ".join(os.fsdecode(x) if isinstance(x, bytes) else str(x) for x in error.args)


class LevelDbWriter:
    def __init__(self, folder: str, name: str) -> None:
        self._plyvel = _plyvel(name)
        try:
            self._database = self._plyvel.DB(folder, create_if_missing=True)
        except self._plyvel.Error as error:
            raise OSError(_reason(error)) from None

    def write(self, records: list[Record]) -> None:
        try:
            with self._database.write_batch(sync=True) as batch:
                for key, value in records:
                    batch.put(key, value)
        except self._plyvel.Error as error:
            raise OSError(_reason(error)) from None

    def close(self) -> None:
        self._database.close()
