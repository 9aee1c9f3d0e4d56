"""A layer that is made of operators, and so is compiled."""

from __future__ import annotations

from collections.abc import Mapping

from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.caffe.engine.layer_graph import LayerGraph
from dragonlite.core.dtypes import FLOAT32, is_float
from dragonlite.core.sizes import constant_shape
from dragonlite.core.storage import Storage
from dragonlite.graph.scopes import Mode, current_mode
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.operations import GraphOperation


class GraphLayer(NetLayer, GraphOperation):
    def set_up(self) -> None:
        shapes = self.kind.first_shapes([blob.shape for blob in self.bottoms])
        graph = LayerGraph(self, [Tensor.leaf(shape, FLOAT32) for shape in shapes], {})
        for top, tensor in zip(self.tops, graph.tops, strict=True):
            if top in self.bottoms and tensor.shape != top.shape:
                message = f"it cannot work in place: it turns shape {top.shape} into {tensor.shape}"
                raise self.spec.error(message, "top", fix="give the top a name of its own")
            top.reshape(*constant_shape(tensor.shape))
        self.state = list(graph.updates)

    def trace(self, values: Mapping[Storage, Tensor], state: Mapping[Tensor, Tensor]) -> LayerGraph:
        return LayerGraph(self, [values[bottom.data_storage] for bottom in self.bottoms], state)

    def _scripted(self, *bottoms: Tensor) -> list[Tensor]:
        inputs = [x if is_float(x.dtype) else x.astype(FLOAT32) for x in bottoms]
        pinned = self.spec.proto.HasField("phase")
        mode = Mode(self.mode.phase if pinned else None, precision=self.precision)
        mode = mode.over(current_mode())
        return LayerGraph(self, inputs, {}, mode.over(Mode(self.mode.phase))).scripted_tops()
