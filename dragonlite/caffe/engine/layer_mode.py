"""Layer mode: a small compiled plan for each layer, on the blobs' own arrays, as Caffe runs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial

from dragonlite.backends.base import Backend
from dragonlite.caffe.engine.layer import Layer
from dragonlite.caffe.engine.layer_graph import LayerGraph
from dragonlite.core.dtypes import FLOAT32, is_float
from dragonlite.core.sizes import constant_shape
from dragonlite.core.storage import Storage
from dragonlite.graph.multiple import Item
from dragonlite.graph.primitives.views import Arange, Full, ViewOp
from dragonlite.graph.requirements import Binder
from dragonlite.graph.scopes import Mode, current_mode
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, leaves
from dragonlite.runtime.executable import Executable, Part
from dragonlite.runtime.signature import Pattern, Signatures, symbolic_shape


class Stores:
    """Where a pass reads and writes: here, the net's own storages. A replay redirects them."""

    def __call__(self, storage: Storage) -> Storage:
        return storage

    def saved(self, layer: GraphLayer) -> dict[Tensor, Storage]:
        return layer.saved


LIVE = Stores()


def _held_by(leaf: Tensor) -> Storage:
    assert leaf.storage is not None
    return leaf.storage


class GraphLayer(Layer):
    def set_up(self) -> None:
        graph = LayerGraph(self, [Tensor.leaf(blob.shape, FLOAT32) for blob in self.bottoms], {})
        for top, tensor in zip(self.tops, graph.tops, strict=True):
            if top in self.bottoms and tensor.shape != top.shape:
                message = f"it cannot work in place: it turns shape {top.shape} into {tensor.shape}"
                raise self.spec.error(message, "top", fix="give the top a name of its own")
            top.reshape(*constant_shape(tensor.shape))
        #: What the last forward pass kept for backward, such as a pooling mask.
        self.saved: dict[Tensor, Storage] = {}
        #: Pending while `saved` is out of date because a fused pass ran last.
        self.saved_marker = Storage()
        self._signatures = Signatures()
        self._plans: dict[tuple[Pattern, ...], LayerPlan] = {}

    def forget_plans(self) -> None:
        self._plans.clear()
        self.saved.clear()
        self.saved_marker.pending = None

    def _scripted(self, *bottoms: Tensor) -> list[Tensor]:
        inputs = [x if is_float(x.dtype) else x.astype(FLOAT32) for x in bottoms]
        pinned = self.spec.proto.HasField("phase")
        mode = Mode(self.mode.phase if pinned else None).over(current_mode())
        return LayerGraph(self, inputs, {}, mode.over(Mode(self.mode.phase))).scripted_tops()

    def _plan(self, stores: Stores) -> tuple[LayerPlan, list[tuple[int, ...]]]:
        shapes = [stores(bottom.data_storage).shape for bottom in self.bottoms]
        patterns = self._signatures.patterns(shapes)
        if patterns not in self._plans:
            self._plans[patterns] = LayerPlan(self, patterns, shapes)
        return self._plans[patterns], shapes

    def reshape(self) -> None:
        plan, shapes = self._plan(LIVE)
        sizes = plan.sizes_for(tuple(shapes))
        for top, tensor in zip(self.tops, plan.graph.tops, strict=True):
            top.data_storage.resize(sizes.shape(tensor.shape))

    def forward(self, backend: Backend, stores: Stores = LIVE) -> None:
        plan, shapes = self._plan(stores)
        for storage, x in plan.graph.carried.items():
            stores(storage).resize(plan.sizes_for(tuple(shapes)).shape(x.shape))
        plan.forward(backend, stores)
        stores(self.saved_marker).pending = None

    def backward(self, backend: Backend, stores: Stores = LIVE) -> None:
        stores(self.saved_marker).for_reading()
        plan, shapes = self._plan(stores)
        plan.backward(backend, stores, shapes)


class LayerPlan:
    def __init__(
        self, layer: GraphLayer, patterns: Sequence[Pattern], shapes: Sequence[tuple[int, ...]]
    ):
        self.layer = layer
        self.names = [f"blob {bottom.name!r}" for bottom in layer.bottoms]
        self.inputs = [
            Tensor.leaf(symbolic_shape(bottom.name, pattern, shape), FLOAT32)
            for bottom, pattern, shape in zip(layer.bottoms, patterns, shapes, strict=True)
        ]
        self.graph = graph = LayerGraph(layer, self.inputs, {})
        self.binder = Binder([x.shape for x in self.inputs], graph.requirements)
        self.sizes_for = lru_cache(1)(partial(self.binder.bind, names=self.names))
        self._tops = [index for index in range(len(layer.tops)) if not graph.passes_on(index)]
        self._held = leaves([*graph.tops, *graph.updates.values()], set(self.inputs))

        self._seeds = [Tensor.leaf(top.shape, FLOAT32) for top in graph.tops]
        self._gradients = graph.gradients(self._seeds) if layer.needs_backward else None
        self._reread, self._saved = self._cut()

    def _cut(self) -> tuple[dict[Tensor, int], list[Tensor]]:
        """What backward takes from forward: tops to read again, by number, and values to save.

        As in Caffe, backward sees edits to blobs. Unlike there, a blob that was overwritten in
        place is saved first, so its gradient is right.
        """
        if self._gradients is None:
            return {}, []
        layer, graph = self.layer, self.graph
        kept = [i for i in self._tops if not (layer.overwritten[i] or layer.public._hooks)]
        tops = {graph.tops[i]: i for i in kept}
        changed = [layer.tops[i] for i in self._tops]
        intact = {
            x for x, blob in zip(graph.bottoms, layer.bottoms, strict=True) if blob not in changed
        }
        boundary = {
            node
            for node in graph.nodes
            if node in tops or not (node.op is None or isinstance(node.op, ViewOp | Full | Arange))
        }
        slopes = [*self._gradients.bottoms.values(), *self._gradients.parameters.values()]
        # A gradient may read results of a scan that the tops did not need.
        boundary.update(
            node
            for node in ancestors(slopes, boundary)
            if isinstance(node.op, Item) and node.inputs[0] in boundary
        )
        needed = [
            node for node in ancestors(slopes, boundary) if node in boundary and node not in intact
        ]
        return {x: tops[x] for x in needed if x in tops}, [x for x in needed if x not in tops]

    @cached_property
    def _forward(self) -> tuple[Executable, list[int]]:
        layer, graph = self.layer, self.graph
        in_place = {
            self.inputs[layer.bottoms.index(layer.tops[i])]: graph.tops[i]
            for i in self._tops
            if layer.tops[i] in layer.bottoms
        }
        apart = [i for i in self._tops if layer.tops[i] not in layer.bottoms]
        outputs = [graph.tops[i] for i in apart] + self._saved
        updates = in_place | graph.updates
        part = Part(self.inputs + self._held, outputs, updates, updates)
        return Executable(part, requirements=graph.requirements), apart

    def _sources(self, stores: Stores) -> list[Storage]:
        bottoms = [bottom.data_storage for bottom in self.layer.bottoms]
        return [stores(storage) for storage in (*bottoms, *map(_held_by, self._held))]

    def _saved_storages(self, stores: Stores) -> list[Storage]:
        saved = stores.saved(self.layer)
        return [saved.get(x) or saved.setdefault(x, Storage((0,), x.dtype)) for x in self._saved]

    def forward(self, backend: Backend, stores: Stores) -> None:
        if self._tops:
            executable, apart = self._forward
            results = [stores(self.layer.tops[i].data_storage) for i in apart]
            executable(backend, self._sources(stores), results + self._saved_storages(stores))

    @cached_property
    def _backward(self) -> tuple[Executable, list[int]]:
        assert self._gradients is not None
        layer, (bottoms, parameters) = self.layer, self._gradients
        in_place = {
            self._seeds[layer.tops.index(layer.bottoms[i])]: slope
            for i, slope in bottoms.items()
            if layer.bottoms[i] in layer.tops
        }
        apart = [i for i in bottoms if layer.bottoms[i] not in layer.tops]
        sums = {
            parameter.gradient: parameter.gradient + slope
            for parameter, slope in parameters.items()
        }
        inputs = [*self.inputs, *self._held, *self._reread, *self._saved, *self._seeds, *sums]
        updates = in_place | sums
        return Executable(Part(inputs, [bottoms[i] for i in apart], updates, updates)), apart

    def backward(self, backend: Backend, stores: Stores, shapes: Sequence[tuple[int, ...]]) -> None:
        layer = self.layer
        if self._gradients is None or not any(self._gradients):
            return
        executable, apart = self._backward
        kept = [stores(layer.tops[i].data_storage) for i in self._reread.values()]
        kept += self._saved_storages(stores) + [stores(top.diff_storage) for top in layer.tops]
        sizes = self.sizes_for(tuple(shapes))
        for storage, x in zip(kept, [*self._reread, *self._saved, *self._seeds], strict=True):
            storage.resize(sizes.shape(x.shape))  # no forward pass may have sized it
        sums = [stores(p.blob.diff_storage) for p in self._gradients.parameters]
        results = [stores(layer.bottoms[i].diff_storage) for i in apart]
        executable(backend, self._sources(stores) + kept + sums, results)
