"""Makes a net's layers and blobs from its definition, and joins them up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dragonlite.base import cache
from dragonlite.base.lazy import resolved
from dragonlite.caffe.engine import python_layer
from dragonlite.caffe.engine.backward_needs import mark_backward_needs
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.declarations import Declarations, SetUp
from dragonlite.caffe.engine.graph_layer import GraphLayer
from dragonlite.caffe.engine.layer import InputLayer, NetLayer
from dragonlite.caffe.engine.naming import Naming
from dragonlite.caffe.engine.parameters import Parameter, ParameterTable
from dragonlite.caffe.engine.registry import LayerType, by_name, is_users_type, type_of
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.core.storage import Storage
from dragonlite.errors import blaming
from dragonlite.graph.scopes import chosen_precision
from dragonlite.runtime.operations import Holder

_UNNAMED_LOSS = "(automatic)"  # as Caffe shows it

#: The class for each kind of layer type. Most nets need, and so import, only the first two.
_CLASSES = {
    "graph": "graph_layer:GraphLayer",
    "input": "layer:InputLayer",
    "source": "layer:SourceLayer",
    "operator": "operator_layer:OperatorLayer",
    "host": "host:ObjectLayer",
}


@functools.cache
def _class_for(kind: str) -> type[NetLayer]:
    found: type[NetLayer] = resolved(f"{__package__}.{_CLASSES[kind]}")
    return found


def _with_splits(definition: NetDefinition) -> list[LayerSpec]:
    from dragonlite.caffe.formats.splits import with_splits

    return with_splits(definition)


class Assembly:
    """The layers, blobs and parameters of one net, built in order from its definition."""

    def __init__(
        self,
        definition: NetDefinition,
        naming: Naming,
        types: Callable[[LayerSpec], LayerType] = type_of,
        shared: Sequence[Parameter] = (),
    ):
        """Build the layers. A replica passes its original's parameters as `shared`.

        Most parameters have no values until they are loaded, or `fill` is called.
        """
        self.naming, self._types = naming, types
        self.definition, self.name = definition, definition.name
        self.layers: list[NetLayer] = []
        #: The `caffe.Layer` that users see for each layer.
        self.models: list[python_layer.Layer] = []
        self.blobs: dict[str, Blob] = {}
        self.loss_weights: dict[str, float] = {}
        #: The storages whose `data` or `diff` has been handed out since `Habits` last checked.
        self.looks: set[Storage] = set()
        self._table = ParameterTable(naming, shared)
        self._writers: dict[Blob, tuple[NetLayer, int]] = {}
        self._unused: set[str] = set()
        self._key = None
        if definition.key and types is type_of:
            self._key = cache.key_of("set-up", definition.key, chosen_precision())
        known: dict[int, SetUp] = (self._key and cache.recall(self._key)) or {}
        #: The cached result of setting up each built-in layer, by the layer's number.
        self._set_ups = dict(known)
        for spec in definition.wired or _with_splits(definition):
            with blaming(spec.origin):
                self.layers.append(self._add(spec))
        if self._key and any(x is not known.get(number) for number, x in self._set_ups.items()):
            cache.keep(self._key, self._set_ups)
        self.parameters = self._table.all
        self.inputs = [
            top for layer in self.layers if isinstance(layer, InputLayer) for top in layer.tops
        ]
        #: The tops of the Input and data layers, in order.
        self.feeds = [top for layer in self.layers if layer.is_source for top in layer.tops]
        self.outputs = [self.blobs[name] for name in sorted(self._unused)]
        #: The parameters that a backward pass gives a gradient.
        self.reached: set[Parameter] = set()
        self.force_backward = definition.force_backward
        #: What the graphs depend on. `follow_settings` makes a new list when any of it changes.
        self.settings: list[object] = []
        self.follow_settings()

    def follow_settings(self) -> None:
        """Take up any change to an `lr_mult`, a hook or a BatchNorm mode."""
        assigned = (parameter.assigned_lr_mult for parameter in self.parameters)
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
            self.reached.update(trained)
        self.settings = settings

    def fill(self) -> None:
        """Give the parameters that have not been loaded their first values."""
        for parameter in self.parameters:
            parameter.fill()

    def state(self) -> list[Holder]:
        """The variables that a pass may change, whatever the settings are."""
        statistics: list[Holder] = [x for x in self.parameters if not x.differentiable]
        return list(dict.fromkeys(statistics + [x for y in self.layers for x in y.owned.state]))

    def _add(self, spec: LayerSpec) -> NetLayer:
        header = spec.header
        bottoms = [self.blobs[name] for name in header.bottom]
        record = self._set_ups.get(len(self.layers))
        if record and (is_users_type(header.type) or record.bottoms != [x.shape for x in bottoms]):
            record = None
        kind = record.kind if record else self._types(spec)
        header = spec.header  # OpenCV's reading of a layer edits it
        self._unused.difference_update(header.bottom)
        tops = [self._top(spec, index) for index in range(len(header.top))]
        if kind.loss and not tops:
            tops = [Blob(_UNNAMED_LOSS)]
            self.blobs.setdefault(_UNNAMED_LOSS, tops[0])
        self._unused.update(header.top)
        if kind.aliases_bottom:
            for top in tops:
                top.data_storage = bottoms[0].data_storage

        owned = Declarations(self._table)
        layer = _class_for(kind.kind)(spec, kind, self.definition.phase, owned, bottoms, tops)
        self._set_up(layer, record)
        self.models.append(layer.publish())
        if len(header.param) > len(layer.parameters):
            message = (
                f"it has {len(header.param)} param blocks, but {len(layer.parameters)} parameters"
            )
            raise spec.error(message, "param", len(layer.parameters), "remove the spare blocks")
        self._set_loss_weights(layer)
        for index, top in enumerate(tops):
            if top in self._writers:
                earlier, number = self._writers[top]
                earlier.overwritten[number] = True
            self._writers[top] = layer, index
        return layer

    def _set_up(self, layer: NetLayer, record: SetUp | None) -> None:
        """Declare the layer's parameters and shape its tops, from `record` if the cache has one."""
        number, kind, shapes = len(self.layers), layer.kind, [x.shape for x in layer.bottoms]
        if record:
            layer.owned.repeat(layer.spec, record.declared)
            for top, shape in zip(layer.tops, record.tops, strict=True):
                top.reshape(*shape)
        else:
            layer.set_up()
            if self._key and kind.built_in and kind.kind in ("graph", "input"):
                tops = [top.shape for top in layer.tops]
                named = by_name(layer.type, layer.spec.header.fork)
                record = SetUp(shapes, named, tops, layer.owned.record())
                self._set_ups[number] = record
        if isinstance(layer, GraphLayer):
            layer.usual_shapes = {
                x.data_storage: y for x, y in zip(layer.bottoms, shapes, strict=True)
            }
            layer.key = f"{self._key} {number} {shapes}" if record else None

    def _top(self, spec: LayerSpec, index: int) -> Blob:
        name = spec.header.top[index]
        if name not in self.blobs:
            self.blobs[name] = Blob(name, self.looks)
        elif spec.header.bottom[index : index + 1] != [name]:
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
        weights = list(layer.spec.header.loss_weight)
        if weights and len(weights) != len(layer.tops):
            message = f"it has {len(weights)} loss weights for {len(layer.tops)} tops"
            raise layer.spec.error(message, "loss_weight", fix="give one for each top")
        layer.loss_weights[: len(weights) or layer.kind.loss] = weights or [1.0] * layer.kind.loss
        for top, weight in zip(layer.tops, layer.loss_weights, strict=True):
            self.loss_weights[top.name] = weight
            if weight:
                top.diff_storage.write(np.full(top.shape, weight))
