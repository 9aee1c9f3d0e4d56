"""Layers that are Python objects working on blobs: the user's, DummyData and HDF5Output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dragonlite.caffe.engine import python_layer
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.layer import HostLayer
from dragonlite.caffe.engine.tables import BlobVec
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.errors import Error
from dragonlite.graph.multiple import Item, ItemGradients
from dragonlite.graph.op import Gradients, Spec
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full
from dragonlite.ops.python import PythonCall
from dragonlite.runtime.signature import Signatures, symbolic_shape


class ObjectLayer(HostLayer):
    """A layer that calls the `LayerMethods` of the object that its type builds."""

    def set_up(self) -> None:
        built = self.kind.build(self.context())
        #: The object whose methods are called; None for a user's layer, which is `public` itself.
        self._object = None if isinstance(built, python_layer.Layer) else built
        if self._object is None:
            built.blobs, built.type = self.public.blobs, self.type
            self._public = lambda: built
        self._call("setup", BlobVec(self.bottoms), BlobVec(self.tops))
        self.reshape()
        for index, blob in enumerate(self.public.blobs):
            self.parameters.append(self.owned.table.adopt(self.spec, index, blob))
            self.owned.shapes.append(blob.shape)

    def reshape(self) -> None:
        self._call("reshape", BlobVec(self.bottoms), BlobVec(self.tops))

    def forward(self) -> None:
        self.reshape()
        self._call("forward", BlobVec(self.bottoms), BlobVec(self.tops))

    def backward(self) -> None:
        self._call("backward", BlobVec(self.tops), list(self.bottom_needs), BlobVec(self.bottoms))

    def _scripted(self, *bottoms: Tensor) -> list[Tensor]:
        if not bottoms:
            return super()._scripted()
        patterns = Signatures().patterns([top.shape for top in self.tops])
        specs = tuple(
            Spec(symbolic_shape(top.name, pattern, top.shape), FLOAT32)
            for top, pattern in zip(self.tops, patterns, strict=True)
        )
        inputs = [*(x.astype(FLOAT32) for x in bottoms), *(p.tensor for p in self.parameters)]
        with origin_scope(self.spec.origin):
            call = LayerCall(self._run_on, self._gradient_on, specs, "the layer", len(bottoms))
            return call.on(*inputs)

    def _run_on(self, *arrays: Array) -> tuple[Array, ...]:
        bottoms = _blobs_of(arrays[: len(self.bottoms)])
        tops = _blobs_of([np.zeros(top.shape) for top in self.tops])
        self._call("reshape", bottoms, tops)
        self._call("forward", bottoms, tops)
        return tuple(top.data_storage.read() for top in tops)

    def _gradient_on(self, index: int, *arrays: Array) -> Array:
        """The gradient of one bottom or parameter, from the tops, their diffs and the bottoms."""
        count = len(self.tops)
        tops, bottoms = _blobs_of(arrays[:count]), _blobs_of(arrays[2 * count :])
        for top, diff in zip(tops, arrays[count:], strict=False):
            top.diff_storage.write(diff)
        kept = [blob.diff_storage.read().copy() for blob in self.blobs]
        try:
            for blob in self.blobs:
                blob.diff_storage.clear()
            self._call("backward", tops, [i == index for i in range(len(bottoms))], bottoms)
            return [*bottoms, *self.blobs][index].diff_storage.read().copy()
        finally:
            for blob, diff in zip(self.blobs, kept, strict=True):
                blob.diff_storage.write(diff)

    def _call(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self._object or self.public, method)(*arguments)
        except Error as error:
            error.origin = error.origin or self.spec.origin
            raise
        except Exception as error:
            error.add_note(f"in {method}() of {self.spec.origin}")
            raise


def _blobs_of(arrays: Sequence[Array]) -> BlobVec:
    blobs = BlobVec(Blob() for _ in arrays)
    for blob, array in zip(blobs, arrays, strict=True):
        blob.data_storage.write(array)
    return blobs


@dataclass(frozen=True, eq=False)
class LayerCall(PythonCall):
    """A Python layer as an operator. Its inputs are the bottoms, and then the parameters.

    Each input's gradient is a call of its own, so that `propagate_down` marks only what is used.
    """

    #: How many of the inputs are bottoms.
    bottoms: int

    def grad(self, dy: ItemGradients, y: Tensor, *inputs: Tensor) -> Gradients:
        assert self.backward is not None
        tops = [Item(index)(y) for index in range(len(self.specs))]
        diffs = [dy[i] if i in dy else full(0, x.shape, x.dtype) for i, x in enumerate(tops)]
        calls = [
            PythonCall(partial(self.backward, index), None, (Spec(x.shape, x.dtype),), self.name)
            for index, x in enumerate(inputs)
        ]
        return [call.on(*tops, *diffs, *inputs[: self.bottoms])[0] for call in calls]
