"""Layers that users write in Python, to OpenCV's interface."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.python_layer import LayerMethods
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.dnn.opencv import public
from dragonlite.errors import ArgumentError, ShapeError

#: For each type, its classes. The last one registered is in force.
_classes: dict[str, list[Any]] = {}


@public
def registerLayer(type: str, layer_class: Any) -> None:
    """Use `layer_class` for the layers of this `type`, in every net that has not run yet."""
    if not isinstance(type, str) or not callable(layer_class):
        raise ArgumentError(
            f"a layer type needs a name and a class, not {type!r} and {layer_class!r}",
            fix='write registerLayer("Crop", CropLayer)',
        )
    _classes.setdefault(type, []).append(layer_class)


def unregisterLayer(type: str) -> None:
    """Undo the last registration of this type."""
    del _classes.get(type, [])[-1:]


def is_registered(name: str) -> bool:
    return bool(_classes.get(name))


def custom_type(name: str, params: dict[str, Any], blobs: tuple[Array, ...]) -> LayerType:
    """The layer type that runs the class last registered under `name`."""
    make = _classes[name][-1]
    return LayerType("host", lambda ctx: _Adapter(make(params, blobs)), (0, None), (0, None))


class _Adapter(LayerMethods):
    """Runs an OpenCV layer, an object with `getMemoryShapes` and `forward`, on a net's blobs."""

    def __init__(self, layer: Any):
        for method in ("getMemoryShapes", "forward"):
            if not callable(getattr(layer, method, None)):
                message = f"its class {type(layer).__name__} has no {method}"
                raise ArgumentError(message, fix=f"define {method}(self, inputs)")
        self._layer = layer
        self._shapes: list[tuple[int, ...]] | None = None

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        shapes = [blob.shape for blob in bottom]
        if shapes != self._shapes:
            found = _one_each(self._layer.getMemoryShapes(shapes), top, "getMemoryShapes")
            for blob, shape in zip(top, found, strict=False):
                blob.reshape(*np.ravel(shape))
            self._shapes = shapes

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        found = self._layer.forward(tuple(blob.data_storage.read().copy() for blob in bottom))
        for blob, value in zip(top, _one_each(found, top, "forward"), strict=False):
            array = as_array(value, FLOAT32, "what forward returned")
            if np.squeeze(array).shape != tuple(dim for dim in blob.shape if dim != 1):
                message = f"forward gave shape {array.shape}, but getMemoryShapes gave {blob.shape}"
                raise ShapeError(message, fix="make the two agree")
            blob.data_storage.write(array.reshape(blob.shape))


def _one_each(found: object, tops: Sequence[Blob], method: str) -> Sequence[Any]:
    if not isinstance(found, list | tuple) or len(found) < len(tops):
        message = f"{method} did not return a list with an item for each of {len(tops)} tops"
        raise ShapeError(message, fix="return a list, even of one item")
    return found
