"""Makes a net's layers and blobs from its definition, and joins them up."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dragonlite.caffe.engine import python_layer
from dragonlite.caffe.engine.backward_needs import mark_backward_needs
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.context import Declarations
from dragonlite.caffe.engine.graph_layer import GraphLayer
from dragonlite.caffe.engine.host import ObjectLayer
from dragonlite.caffe.engine.layer import InputLayer, NetLayer, SourceLayer
from dragonlite.caffe.engine.operator_layer import OperatorLayer
from dragonlite.caffe.engine.parameters import Parameter, ParameterTable
from dragonlite.caffe.engine.registry import LayerType, type_of
from dragonlite.caffe.formats.definition import LayerSpec, NetDefinition
from dragonlite.caffe.formats.splits import with_splits
from dragonlite.core.storage import Storage
from dragonlite.errors import blaming
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.workspace import Workspace

_UNNAMED_LOSS = "(automatic)"  # as Caffe shows it

_CLASSES: dict[str, type[NetLayer]] = {
    "graph": GraphLayer,
    "input": InputLayer,
    "source": SourceLayer,
    "operator": OperatorLayer,
    "host": ObjectLayer,
}


class Assembly:
    def __init__(
        self,
        definition: NetDefinition,
        workspace: Workspace,
        types: Callable[[LayerSpec], LayerType] = type_of,
        shared: Sequence[Parameter] = (),
    ):
        """`shared` are the parameters of a net from the same definition, to use in place of new."""
        self.definition, self.name = definition, definition.name
        self.layers: list[NetLayer] = []
        #: The user's side of each layer.
        self.models: list[python_layer.Layer] = []
        self.blobs: dict[str, Blob] = {}
        self.loss_weights: dict[str, float] = {}
        self.looks: set[Storage] = set()
        self._table = ParameterTable(workspace, shared)
        self._writers: dict[Blob, tuple[NetLayer, int]] = {}
        self._unused: set[str] = set()
        for spec in with_splits(definition):
            with blaming(spec.origin):
                self.layers.append(self._add(spec, types(spec), definition.phase))
        self.parameters = self._table.all
        self.inputs = [
            top for layer in self.layers if isinstance(layer, InputLayer) for top in layer.tops
        ]
        #: The tops of the Input and data layers, in order.
        self.feeds = [top for layer in self.layers if layer.is_source for top in layer.tops]
        self.outputs = [self.blobs[name] for name in sorted(self._unused)]
        #: The parameters that a backward pass gives a gradient.
        self.reached: set[Tensor] = set()
        self.force_backward = definition.force_backward
        #: Replaced whenever `follow_settings` finds a change.
        self.settings: list[object] = []
        self.follow_settings()

    def follow_settings(self) -> None:
        """Take up any change to an `lr_mult`, a hook or a BatchNorm mode."""
        assigned = (parameter.tensor.lr_mult for parameter in self.parameters)
        settings: list[object] = [lr_mult is None or (bool(lr_mult),) for lr_mult in assigned]
        settings += [layer.public._graph_settings() for layer in self.layers]
        if settings == self.settings:
            return
        mark_backward_needs(self.layers, self.force_backward)
        self.reached.clear()
        for layer in self.layers:
            layer.frozen_statistics = layer.public._frozen_statistics
            needs = zip(layer.parameters, layer.parameter_needs, strict=True)
            trained = [parameter for parameter, need in needs if need and layer.needs_backward]
            layer.parameter_gradients = [parameter.blob.diff_storage for parameter in trained]
            self.reached.update(parameter.tensor for parameter in trained)
        self.settings = settings

    def state(self) -> list[Tensor]:
        """The variables that a pass may change, whatever the settings are."""
        statistics = [x.tensor for x in self.parameters if not x.differentiable]
        return list(dict.fromkeys(statistics + [x for layer in self.layers for x in layer.state]))

    def _add(self, spec: LayerSpec, kind: LayerType, phase: int) -> NetLayer:
        proto = spec.proto
        bottoms = [self.blobs[name] for name in proto.bottom]
        self._unused.difference_update(proto.bottom)
        tops = [self._top(spec, index) for index in range(len(proto.top))]
        if kind.loss and not tops:
            tops = [Blob(_UNNAMED_LOSS)]
            self.blobs.setdefault(_UNNAMED_LOSS, tops[0])
        self._unused.update(proto.top)
        if kind.aliases_bottom:
            for top in tops:
                top.data_storage = bottoms[0].data_storage

        layer = _CLASSES[kind.kind](spec, kind, phase, Declarations(self._table), bottoms, tops)
        layer.set_up()
        self.models.append(layer.publish())
        if len(proto.param) > len(layer.parameters):
            message = (
                f"it has {len(proto.param)} param blocks, but {len(layer.parameters)} parameters"
            )
            raise spec.error(message, "param", len(layer.parameters), "remove the spare blocks")
        self._set_loss_weights(layer)
        for index, top in enumerate(tops):
            if top in self._writers:
                earlier, number = self._writers[top]
                earlier.overwritten[number] = True
            self._writers[top] = layer, index
        return layer

    def _top(self, spec: LayerSpec, index: int) -> Blob:
        name = spec.proto.top[index]
        if name not in self.blobs:
            self.blobs[name] = Blob(name, self.looks)
        elif spec.proto.bottom[index : index + 1] != [name]:
            writer = self._writers.get(self.blobs[name])
            other = f"layer {writer[0].name!r}" if writer else "this layer"
            raise spec.error(
                f"top {name!r} is produced by {other} too",
                "top",
                index,
                "rename it; a layer can work in place only on a blob that no earlier layer reads",
            )
        return self.blobs[name]

    def _set_loss_weights(self, layer: NetLayer) -> None:
        weights = list(layer.spec.proto.loss_weight)
        if weights and len(weights) != len(layer.tops):
            message = f"it has {len(weights)} loss weights for {len(layer.tops)} tops"
            raise layer.spec.error(message, "loss_weight", fix="give one for each top")
        layer.loss_weights[: len(weights) or layer.kind.loss] = weights or [1.0] * layer.kind.loss
        for top, weight in zip(layer.tops, layer.loss_weights, strict=True):
            self.loss_weights[top.name] = weight
            if weight:
                top.diff_storage.write(np.full(top.shape, weight))
