"""One layer as a graph. Segments and scripted graphs are both made of these."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.core.sizes import Shape
from dragonlite.core.storage import Storage
from dragonlite.errors import blaming
from dragonlite.graph.gradient import backpropagate
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.requirements import collect_requirements
from dragonlite.graph.scopes import Mode, origin_scope, recorded_mode_scope
from dragonlite.graph.state import with_update
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, substitute
from dragonlite.ops.array import full
from dragonlite.proto import caffe_pb2
from dragonlite.runtime.operations import Gradients, Trace


class LayerGraph(Trace):
    """`state` holds the values that earlier layers of the same pass gave to leaves."""

    def __init__(
        self,
        layer: NetLayer,
        inputs: Sequence[Tensor],
        state: Mapping[Tensor, Tensor],
        mode: Mode | None = None,
    ):
        self.layer = layer
        mode, origin = mode or layer.mode, layer.spec.origin
        phase = caffe_pb2.Phase.Value(mode.phase)
        context = LayerContext(layer.spec, phase, layer.owned, state, mode.frozen_statistics)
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
        self.updates = context.updates
        self.carried = {x.storage: x for x in context.carried_leaves if x.storage}
        self.nodes = ancestors(
            [*self.tops, *self.updates.values()], {*self.bottoms, *state.values()}
        )
        self.requirements = stated + [r for node in self.nodes for r in node.requirements]
        written = [i for i in range(len(layer.tops)) if not self._passes_on(i)]
        self.outputs = {layer.tops[i].data_storage: self.tops[i] for i in written}
        # A hook may replace a top, and a later layer may overwrite it.
        intact = [i for i in written if not (layer.overwritten[i] or layer.public._hooks)]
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
        """The tops, bringing their updates along. State that passes would carry starts at zero."""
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
        bottoms = [index for index, need in enumerate(layer.bottom_needs) if need]
        needs = zip(layer.parameters, layer.parameter_needs, strict=True)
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
