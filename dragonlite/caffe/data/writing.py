"""Making databases. One appears under its name only when it is complete."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.base.files import StrPath, write_failure
from dragonlite.base.temporary import temporary_name
from dragonlite.caffe.data.leveldb_records import LevelDbWriter
from dragonlite.caffe.data.lmdb_records import LmdbWriter
from dragonlite.caffe.data.records import LMDB_FILE, Record, RecordWriter
from dragonlite.errors import DTypeError, Error, FileError, ShapeError
from dragonlite.proto import caffe_pb2

_BYTES_A_TRANSACTION = 2**24
_MAX_KEY_BYTES = 511  # LMDB's limit


@contextmanager
def new_database(path: StrPath, backend: str) -> Iterator[Callable[[bytes, bytes], None]]:
    """Create an "lmdb" or a "leveldb", and give a function that adds a key and its value.

    The keys must come in rising order.
    """
    name = os.fspath(path)
    _require_unused(name)
    with _scratch_beside(name) as folder:
        writer = LmdbWriter(folder) if backend == "lmdb" else LevelDbWriter(folder, name)
        with _buffered(writer) as put:
            yield put
        _require_unused(name)
        os.rename(folder, name)


def _require_unused(path: str) -> None:
    if os.path.lexists(os.path.abspath(path)):
        raise FileError(f"{path!r} already exists", fix="remove it, or choose another name")


@contextmanager
def _scratch_beside(path: str) -> Iterator[str]:
    try:
        with temporary_name(os.path.abspath(path)) as folder:
            os.mkdir(folder)
            yield folder
    except Error:
        raise
    except OSError as error:
        raise write_failure(path, error) from None


@contextmanager
def _buffered(writer: RecordWriter) -> Iterator[Callable[[bytes, bytes], None]]:
    records: list[Record] = []
    size = 0

    def put(key: bytes, value: bytes) -> None:
        nonlocal size
        records.append((key[:_MAX_KEY_BYTES], value))
        size += len(key) + len(value)
        if size >= _BYTES_A_TRANSACTION:
            writer.write(records)
            records.clear()
            size = 0

    with closing(writer):
        yield put
        writer.write(records)


def write_lmdb(path: StrPath, images: ArrayLike, labels: ArrayLike) -> None:
    """Store uint8 NCHW images and their labels, in order, in place of any LMDB at `path`."""
    images, labels = np.asarray(images), np.asarray(labels)
    if images.dtype != np.uint8:
        raise DTypeError(
            f"images must be uint8, not {images.dtype}",
            fix="scale them to 0..255, then use images.astype(np.uint8)",
        )
    if images.ndim != 4 or not images.size or labels.shape != images.shape[:1]:
        raise ShapeError(
            "images and labels must have shapes (N, C, H, W) and (N,) with no size of 0,"
            f" not {images.shape} and {labels.shape}",
            fix="for gray images of shape (N, H, W), pass images[:, np.newaxis]",
        )
    if labels.dtype.kind not in "biuf" or not _are_int32(labels.astype(np.float64)):
        raise DTypeError(
            "labels must be whole numbers that fit 32 bits", fix="keep other targets in HDF5 files"
        )

    count, channels, height, width = images.shape
    digits = max(8, len(str(count)))  # keys sort as text, so they need one width

    name = os.path.realpath(path)
    with _scratch_beside(os.path.join(name, LMDB_FILE) if os.path.isdir(name) else name) as folder:
        with _buffered(LmdbWriter(folder)) as put:
            datum = caffe_pb2.Datum(channels=channels, height=height, width=width)
            for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
                datum.data, datum.label = image.tobytes(), int(label)
                put(b"%0*d" % (digits, index), datum.SerializeToString())
        if os.path.isdir(name):
            os.replace(os.path.join(folder, LMDB_FILE), os.path.join(name, LMDB_FILE))
        else:
            os.rename(folder, name)


def _are_int32(values: NDArray[np.float64]) -> bool:
    return bool(np.all((values == np.floor(values)) & (values >= -(2**31)) & (values < 2**31)))
