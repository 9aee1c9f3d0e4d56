"""The HDF5Output layer."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

from dragonlite.base.files import write_failure
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.python_layer import LayerMethods
from dragonlite.caffe.formats.hdf5_files import change_hdf5, writing_hdf5
from dragonlite.core.memory import Array
from dragonlite.errors import NetError, ShapeError
from dragonlite.proto import Message

_DATASETS = ("data", "label")


class Hdf5Output(LayerMethods):
    """Stores a layer's two bottoms. The first pass replaces the file; later ones add rows.

    The file is closed between passes, so that it can be read at any time.
    """

    def __init__(self, layer: Message) -> None:
        name = layer.hdf5_output_param.file_name
        if not name:
            raise NetError("hdf5_output_param needs a file_name", fix="name the file to write")
        self._path: str = os.path.abspath(name)
        self._row_shapes: list[tuple[int, ...]] | None = None
        try:
            tempfile.TemporaryFile(dir=os.path.dirname(self._path)).close()
        except OSError as error:
            raise write_failure(name, error) from None

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if bottom[0].shape[:1] != bottom[1].shape[:1]:
            raise ShapeError(
                f"its bottoms have shapes {bottom[0].shape} and {bottom[1].shape}",
                fix="give it data and labels with the same number of samples",
            )

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        # Caffe stores four axes, whatever the blob has.
        arrays = [
            blob.data_storage.read().reshape(blob.shape + (1,) * (4 - len(blob.shape)))
            for blob in bottom
        ]
        shapes = [array.shape[1:] for array in arrays]
        if self._row_shapes is None:
            self._create(arrays)
            self._row_shapes = shapes
        elif shapes == self._row_shapes:
            change_hdf5(self._path, partial(_append, arrays))
        else:
            raise ShapeError(
                f"its samples have shapes {shapes}, but {self._row_shapes} in {self._path!r}",
                fix="let only the batch size change between passes",
            )

    def _create(self, arrays: Sequence[Array]) -> None:
        with writing_hdf5(self._path) as file:
            for name, array in zip(_DATASETS, arrays, strict=True):
                file.create_dataset(name, data=array, maxshape=(None,) * array.ndim)


def _append(arrays: Sequence[Array], file: Any) -> None:
    for name, array in zip(_DATASETS, arrays, strict=True):
        dataset = file[name]
        start = len(dataset)
        dataset.resize(start + len(array), axis=0)
        dataset[start:] = array
