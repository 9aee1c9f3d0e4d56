"""The HDF5Data layer's source."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import missing_file, read_lines
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.source import Batch, closed_error, require_settings
from dragonlite.caffe.formats.hdf5_files import read_floats, reading_hdf5
from dragonlite.caffe.formats.weights import is_hdf5
from dragonlite.errors import FormatError, NetError, ShapeError, did_you_mean
from dragonlite.proto import Message


class Hdf5Source:
    """Batches of the rows of listed files, which hold a dataset named after each top.

    As in Caffe, one file is in memory at a time, and `shuffle` reorders the files on each pass and
    the rows within each file.
    """

    def __init__(self, layer: Message, rng: np.random.Generator) -> None:
        _check_layer(layer)
        settings = layer.hdf5_data_param
        self._names: list[str] = list(layer.top)
        self._batch_size: int = settings.batch_size
        self._shuffle: bool = settings.shuffle
        self.place = Place.first(rng)
        self._files = _read_file_list(settings.source)
        #: The number of rows in each file that has been opened.
        self._lengths: dict[str, int] = {}

        first = self.place.order(len(self._files), self._shuffle, 0)[0]
        self._first_file = self._loaded_file = self._files[first]
        self._tables = _read_tables(self._loaded_file, self._names)
        self._lengths[self._loaded_file] = len(self._tables[0])
        #: A place's key, and the range of samples that the loaded file's `_rows` give under it.
        self._loaded_samples = self.place.key, range(0)
        self.shapes: list[tuple[int, ...]] = [
            (self._batch_size, *table.shape[1:]) for table in self._tables
        ]

    def next_batch(self) -> Batch:
        if not self._files:
            raise closed_error()
        batch = [np.empty(shape, np.float32) for shape in self.shapes]
        start, filled = self.place.first_sample(self._batch_size), 0
        while filled < self._batch_size:
            key, samples = self._loaded_samples
            if key != self.place.key or start + filled not in samples:
                self._go_to(start + filled)
                continue
            rows = self._rows[start + filled - samples.start :][: self._batch_size - filled]
            for index, top in enumerate(batch):
                top[filled : filled + len(rows)] = self._tables[index][rows]
            filled += len(rows)
        self.place = self.place.following()
        return batch

    def close(self) -> None:
        self._files, self._tables = [], []

    def _go_to(self, sample: int) -> None:
        """Load the file that holds `sample`. Of the files before it, only the lengths are read."""
        self._loaded_samples = self.place.key, range(0)
        epoch = start = 0
        while True:
            if all(path in self._lengths for path in self._files):
                epoch, position = divmod(sample, sum(self._lengths[path] for path in self._files))
                start = sample - position
            for index in self.place.order(len(self._files), self._shuffle, epoch).tolist():
                path = self._files[index]
                if sample < start + self._length(path):
                    self._load(path)
                    count = self._lengths[path] = len(self._tables[0])  # it may have been rewritten
                    self._rows = self.place.order(count, self._shuffle, epoch, index)
                    self._loaded_samples = self.place.key, range(start, start + count)
                    return
                start += self._lengths[path]

    def _length(self, path: str) -> int:
        if path not in self._lengths:
            with reading_hdf5(path) as file:
                shape = getattr(file.get(self._names[0]), "shape", None)
            if not shape or not shape[0]:
                self._load(path)  # which says what is wrong with it
                shape = self._tables[0].shape
            self._lengths[path] = shape[0]
        return self._lengths[path]

    def _load(self, path: str) -> None:
        if path != self._loaded_file:
            self._loaded_file, self._tables = "", []  # two files may not fit in memory
            tables = _read_tables(path, self._names)
            for name, table, shape in zip(self._names, tables, self.shapes, strict=True):
                if table.shape[1:] != shape[1:]:
                    raise ShapeError(
                        f"the rows of {name!r} have shape {table.shape[1:]} in {path!r},"
                        f" but {shape[1:]} in {self._first_file!r}",
                        fix="let the files differ only in their number of rows",
                    )
            self._loaded_file, self._tables = path, tables


def _check_layer(layer: Message) -> None:
    require_settings(layer, "hdf5_data_param", "source", "batch_size")
    if layer.HasField("transform_param"):
        raise NetError(
            "an HDF5Data layer does not apply a transform_param",
            fix="remove it, and transform the data before storing it or with a Power layer",
        )


def _read_file_list(path: str) -> list[str]:
    if is_hdf5(path):
        raise FormatError(
            f"{path!r} is an HDF5 file, but `source` must be a text file that lists HDF5 files",
            fix=f"write the line {path} into a text file, and name that as the source",
        )
    files = []
    lines = read_lines(path, "HDF5 list")
    for number, line in enumerate(lines, start=1):
        for name in _names_on(line):
            if not os.path.isfile(name):
                error = missing_file(name, "HDF5 file")
                beside = os.path.join(os.path.dirname(path), name)
                fix = f"write {beside!r}: paths start from the working directory, not from the list"
                raise type(error)(
                    f"{path}:{number}: {error.message}",
                    fix=fix if os.path.isfile(beside) else error.fix,
                )
            files.append(name)
    if not files:
        raise FormatError(f"{path!r} lists no HDF5 files", fix="write one path on each line")
    return files


def _names_on(line: str) -> list[str]:
    """The paths on a line of a list.

    Caffe splits at any space, but a whole line that names a file is plainly meant as one path.
    """
    whole = line.strip().strip('"')
    if os.path.isfile(whole):
        return [whole]
    if not whole or whole.startswith("#"):
        return []
    words = whole.split()
    return words if any(map(os.path.isfile, words)) else [whole]


def _read_tables(path: str, names: Sequence[str]) -> list[NDArray[np.float32]]:
    with reading_hdf5(path) as file:
        tables = [_read_table(file, path, name) for name in names]

    counts = {name: len(table) for name, table in zip(names, tables, strict=True)}
    if len(set(counts.values())) > 1:
        raise ShapeError(
            f"the datasets in {path!r} differ in their number of rows: {counts}",
            fix="store one row for each sample, along the first axis of every dataset",
        )
    if not len(tables[0]):
        raise FormatError(f"the datasets in {path!r} have no rows", fix="take it off the list")
    return tables


def _read_table(file: Any, path: str, name: str) -> NDArray[np.float32]:
    dataset = file.get(name)
    if not hasattr(dataset, "shape"):
        present = [str(key) for key in file if key != name]  # a name that is not UTF-8 is bytes
        raise FormatError(
            f"{path!r} has no dataset {name!r}",
            fix=did_you_mean(name, present) or f"name each top after a dataset; it has {present}",
        )
    if dataset.dtype.kind not in "biuf" or not dataset.shape:
        raise FormatError(
            f"the dataset {name!r} in {path!r} has type {dataset.dtype} and shape {dataset.shape}",
            fix="store an array of numbers, with one row for each sample",
        )
    return read_floats(dataset)
