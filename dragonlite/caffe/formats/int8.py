"""The file of a quantised net: its weights, most of them in 8 bits, and its activations' grids."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dragonlite.base.files import StrPath
from dragonlite.caffe.formats.stored_blob import StoredBlob
from dragonlite.caffe.formats.weights import INT8_SIGNATURE, LayerWeights
from dragonlite.core.archive import Format, read_archive, reading, write_archive
from dragonlite.core.dtypes import FLOAT32, UINT8
from dragonlite.core.memory import Array
from dragonlite.core.quantization import LAST_LEVEL, WEIGHT_ZERO, Grid, weight_levels
from dragonlite.errors import FormatError
from dragonlite.proto import Message, graph_pb2

INT8 = Format("int8 file", INT8_SIGNATURE, 1, graph_pb2.QuantizedNetDef, "caffe.Net")


class QuantizedLayer(NamedTuple):
    name: str
    type: str
    blobs: Sequence[Array]
    #: For the number of each blob that is stored in 8 bits, the axis that has a scale per index.
    axes: Mapping[int, int]
    grids: Sequence[Grid | None]


def write_int8(path: StrPath, layers: Iterable[QuantizedLayer]) -> None:
    message, tensors = graph_pb2.QuantizedNetDef(), []

    def number_of(array: Array) -> int:
        tensors.append(("", array))
        return len(tensors) - 1

    for layer in layers:
        stored = message.layers.add(name=layer.name, type=layer.type)
        for index, values in enumerate(layer.blobs):
            if index in layer.axes:
                levels, scales = weight_levels(values, layer.axes[index])
                stored.blobs.add(values=number_of(levels), scales=number_of(scales))
            else:
                stored.blobs.add(values=number_of(values))
        for grid in layer.grids:
            stored.bottoms.add(**grid._asdict() if grid else {})
    write_archive(path, INT8, message, tensors)


def read_int8(path: StrPath, content: memoryview) -> list[LayerWeights]:
    """The layers, with float32 weights that quantise to the stored levels again."""
    archive = read_archive(path, INT8, content)
    with reading(path, INT8):
        return [
            LayerWeights(
                layer.name,
                layer.type,
                [StoredBlob(_values(blob, archive.values)) for blob in layer.blobs],
                tuple(map(_grid, layer.bottoms)),
            )
            for layer in archive.message.layers
        ]


def _values(blob: Message, tensors: Sequence[Array]) -> Array:
    if max(blob.values, blob.scales) >= len(tensors):
        raise FormatError("a blob's values are missing")
    values: Array = tensors[blob.values]
    scales: Array = tensors[blob.scales]
    if not blob.HasField("scales") and values.dtype == FLOAT32:
        return values
    fits = all(count in (1, size) for count, size in zip(scales.shape, values.shape, strict=False))
    if (values.dtype, scales.dtype, scales.ndim) != (UINT8, FLOAT32, values.ndim) or not fits:
        raise FormatError("a blob's values do not go with its scales")
    with np.errstate(all="ignore"):
        weights: Array = np.subtract(values, WEIGHT_ZERO, dtype=FLOAT32) * scales
    return weights


def _grid(bottom: Message) -> Grid | None:
    if not bottom.HasField("scale"):
        return None
    if not (0 < bottom.scale < math.inf and bottom.zero <= LAST_LEVEL):
        raise FormatError(f"a bottom has the scale {bottom.scale} and the zero {bottom.zero}")
    return Grid(bottom.scale, bottom.zero)
