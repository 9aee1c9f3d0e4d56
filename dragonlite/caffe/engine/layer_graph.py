"""One layer as a graph. Segments and scripted graphs are both made of these."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.graph_layer import GraphLayer, LayerSettings
from dragonlite.core.dtypes import FLOAT32, is_float
from dragonlite.core.quantization import Grid
from dragonlite.core.sizes import Shape, constant_shape
from dragonlite.core.storage import Storage
from dragonlite.errors import blaming
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.quantizing import quantized, rounded_leaves, sites_in
from dragonlite.graph.requirements import collect_requirements
from dragonlite.graph.scopes import Mode, current_mode, origin_scope, recorded_mode_scope
from dragonlite.graph.state import with_update
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, substitute
from dragonlite.ops.array import full
from dragonlite.proto import caffe_pb2
from dragonlite.runtime.operations import Gradients, Held, Holder, Trace


class LayerGraph(Trace):
    """The graph of one layer, built on `inputs`.

    `state` holds the values that earlier layers of the same pass gave to leaves.
    """

    def __init__(
        self,
        layer: GraphLayer,
        inputs: Sequence[Tensor],
        state: Mapping[Tensor, Tensor],
        settings: LayerSettings,
    ):
        self.layer, self._settings, self.needs_backward = layer, settings, settings.needs_backward
        mode, origin = settings.mode, layer.spec.origin
        phase = caffe_pb2.Phase.Value(mode.phase)
        context = LayerContext(
            layer.spec,
            phase,
            layer.owned,
            state,
            mode.frozen_statistics,
            fills=not layer.kind.built_in,
        )
        with (
            origin_scope(origin),
            blaming(origin),
            recorded_mode_scope(mode),
            collect_requirements() as stated,
        ):
            # Two bottoms can be one tensor, and still need a gradient each.
            self.bottoms = [Identity()(x) for x in inputs]
            tops = layer.kind.build(context, *self.bottoms)
        self.tops: list[Tensor] = [tops] if isinstance(tops, Tensor) else list(tops)
        if any(settings.grids):
            self.tops = _on_grids(self.tops, self.bottoms, settings.grids)
        self.updates = context.updates
        self.carried = {x.storage: x for x in context.carried_leaves if x.storage}
        self.nodes = ancestors(
            [*self.tops, *self.updates.values()], {*self.bottoms, *state.values()}
        )
        self.requirements = stated + [r for node in self.nodes for r in node.requirements]
        holders: dict[Tensor, Holder] = {x.tensor: x for x in layer.parameters}
        others = (x for x in (*layer.owned.leaves.values(), *self.nodes) if x.op is None)
        self.holders = holders | {
            x: Held(x.storage) for x in others if x.storage and x not in holders
        }

        written = [i for i in range(len(layer.tops)) if not self._passes_on(i)]
        self.outputs = {layer.tops[i].data_storage: self.tops[i] for i in written}
        # A hook may replace a top, and a later layer may overwrite it.
        intact = [i for i in written if not (layer.overwritten[i] or settings.hooked)]
        self.visible = {self.tops[i]: layer.tops[i].data_storage for i in intact} | {
            x: bottom.data_storage
            for x, bottom in zip(self.bottoms, layer.bottoms, strict=True)
            if bottom.data_storage not in self.outputs
        }

    def _passes_on(self, top: int) -> bool:
        """Whether this top is a bottom, unchanged and in the same memory."""
        layer = self.layer
        return any(
            x is self.tops[top] and bottom.data_storage is layer.tops[top].data_storage
            for x, bottom in zip(self.bottoms, layer.bottoms, strict=True)
        )

    def scripted_tops(self) -> list[Tensor]:
        """The tops for a scripted graph, with the updates of running statistics attached.

        Recurrent state, which a net carries from pass to pass, starts at zero.
        """
        zeros = {x: full(0, x.shape, x.dtype) for x in self.carried.values()}
        tops = []
        with origin_scope(self.layer.spec.origin):
            for top in substitute(self.tops, zeros, set(self.bottoms)):
                for leaf, new in self.updates.items():
                    top = top if leaf in zeros else with_update(top, leaf, new)
                tops.append(Identity()(top))
                tops[-1].requirements = tuple(self.requirements)
        return tops

    def gradients(self, seed: Callable[[Storage, Shape], Tensor]) -> Gradients:
        layer = self.layer
        bottoms = [index for index, need in enumerate(self._settings.bottom_needs) if need]
        needs = zip(layer.parameters, self._settings.parameter_needs, strict=True)
        parameters = list(dict.fromkeys(parameter for parameter, need in needs if need))
        wrt = [self.bottoms[index] for index in bottoms] + [p.tensor for p in parameters]
        with origin_scope(layer.spec.origin), blaming(layer.spec.origin):
            seeds: dict[Tensor, Tensor] = {}
            for top, storage in zip(self.tops, layer.seeds, strict=False):
                diff = seed(storage, top.shape)
                seeds[top] = seeds[top] + diff if top in seeds else diff
            found = zip(wrt, backpropagate(seeds, wrt, self.bottoms), strict=True)
            gradients = iter([full(0, x.shape, x.dtype) if g is None else g for x, g in found])
        return Gradients(
            {layer.bottoms[index].diff_storage: next(gradients) for index in bottoms},
            {parameter.blob.diff_storage: next(gradients) for parameter in parameters},
        )


def _on_grids(
    tops: Sequence[Tensor], bottoms: Sequence[Tensor], grids: Sequence[Grid | None]
) -> list[Tensor]:
    """`tops`, computed from bottoms that are quantised to `grids`."""
    by_number: dict[int | None, Grid | None] = dict(enumerate(grids))
    sites = sites_in(ancestors(tops, set(bottoms)))
    found = {site: grid for site in sites if (grid := by_number.get(site.among(bottoms)))}
    return quantized(tops, found, set(bottoms))


def _built_on(layer: GraphLayer, shapes: list[tuple[int, ...]]) -> LayerGraph:
    inputs = [Tensor.leaf(shape, FLOAT32) for shape in layer.kind.first_shapes(shapes)]
    return LayerGraph(layer, inputs, {}, layer.settings)


def rounded_parameters(layer: GraphLayer) -> dict[int, int]:
    """The parameters that the layer reads in 8 bits: for each number, the axis of its scales."""
    shapes = [layer.usual_shapes[blob.data_storage] for blob in layer.bottoms]
    axes = rounded_leaves(_built_on(layer, shapes).nodes)
    return {n: axes[x.tensor] for n, x in enumerate(layer.parameters) if x.tensor in axes}


def first_build(layer: GraphLayer) -> None:
    """Build the layer on its bottoms' present shapes, to declare its state and shape its tops."""
    graph = _built_on(layer, [blob.shape for blob in layer.bottoms])
    for top, tensor in zip(layer.tops, graph.tops, strict=True):
        if top in layer.bottoms and tensor.shape != top.shape:
            message = f"it cannot work in place: it turns shape {top.shape} into {tensor.shape}"
            raise layer.spec.error(message, "top", fix="give the top a name of its own")
        top.reshape(*constant_shape(tensor.shape))
    layer.owned.updated = [x for x in layer.parameters if x.tensor in graph.updates]


def scripted_tops(layer: GraphLayer, bottoms: Sequence[Tensor]) -> list[Tensor]:
    inputs = [x if is_float(x.dtype) else x.astype(FLOAT32) for x in bottoms]
    own, pinned = layer.mode.phase, layer.spec.proto.HasField("phase")
    mode = Mode(own if pinned else None, precision=layer.precision).over(current_mode())
    settings = layer.settings._replace(mode=mode.over(Mode(own)))
    return LayerGraph(layer, inputs, {}, settings).scripted_tops()
