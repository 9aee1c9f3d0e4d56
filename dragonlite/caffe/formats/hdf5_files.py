"""Opening HDF5 files, with errors that name them.

The HDF5 library never writes to the disk itself: after a failed write it crashes the process.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import StrPath, atomic_write, reject_impostor, write_failure
from dragonlite.base.interrupts import uninterrupted
from dragonlite.base.limits import require_memory
from dragonlite.base.staged_file import StagedFile
from dragonlite.errors import Error, FileError, FormatError

_FORMAT = "earliest"  # the one that Caffe's older HDF5 libraries read
# h5py raises all of these for a damaged file.
_H5PY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, MemoryError)


def _start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(512)
    except OSError as error:
        raise FileError(
            f"cannot read {path!r}: {error.strerror}", fix="check that it is there, and readable"
        ) from None


@contextmanager
def reading_hdf5(path: StrPath) -> Iterator[Any]:
    import h5py

    name = os.fspath(path)
    reject_impostor(_start_of(name), name, "HDF5 file")
    try:
        with h5py.File(name, "r") as file:
            yield file
    except Error:
        raise
    except _H5PY_ERRORS as error:
        raise FormatError(
            f"cannot read {name!r} as an HDF5 file: {error}",
            fix="check that it is complete, and that the program that wrote it has closed it",
        ) from None


def read_floats(dataset: Any) -> NDArray[np.float32]:
    """A dataset as float32, if it fits in memory: a small file can declare any size."""
    what = f"{dataset.name!r} of shape {dataset.shape} in {dataset.file.filename!r}"
    nbytes = math.prod(dataset.shape) * (dataset.dtype.itemsize + 4 * (dataset.dtype != np.float32))
    require_memory(nbytes, what, "split the data into several files: one is in memory at a time")
    return np.asarray(dataset[()], np.float32)


@contextmanager
def writing_hdf5(path: StrPath) -> Iterator[Any]:
    """A new file that replaces `path` once the block ends well."""
    import h5py

    content = io.BytesIO()
    with h5py.File(content, "w", libver=_FORMAT) as file:
        yield file
    with atomic_write(path) as stream:
        stream.write(content.getbuffer())


def change_hdf5(path: str, change: Callable[[Any], None]) -> None:
    """Call `change` with the open file. After any failure, the file is as it was."""
    import h5py

    def run() -> None:
        h5py.File(path, "r+").close()  # it fails if a reader has the library's lock
        with open(path, "r+b") as stream:
            staged = StagedFile(stream.fileno())
            with h5py.File(staged, "r+", libver=_FORMAT) as file:
                change(file)
            staged.commit()

    try:
        uninterrupted(run)  # an interrupt inside `staged` would be a failed write
    except _H5PY_ERRORS as error:
        failure = write_failure(path, error if isinstance(error, OSError) else OSError(error))
        failure.fix = f"leave it as it is, and close it in any reader; {failure.fix}"
        raise failure from None
