"""A run of layers as one graph: forward, or forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Sequence, Set
from typing import NamedTuple

from dragonlite.backends.base import Backend
from dragonlite.base.collector import collector_paused
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.layer_graph import LayerGraph
from dragonlite.caffe.engine.layer_mode import GraphLayer
from dragonlite.caffe.engine.parameters import Parameter
from dragonlite.caffe.engine.replay import Replay
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Shape
from dragonlite.core.storage import Checkpoint, Constants, Storage
from dragonlite.graph.requirements import Binder, Requirement
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import leaves
from dragonlite.runtime.executable import Executable, Part, Shapes
from dragonlite.runtime.signature import Pattern, Signatures, symbolic_shape

# Plans kept for different sets of watched blobs, and tables of shapes for different inputs.
_KEPT_VARIANTS, _KEPT_SHAPES = 8, 128


class FusedPass:
    """`needed` is what every pass must fill: outputs, losses and later layers' bottoms.

    Unless it `replays`, nobody may look at the other blobs.
    """

    def __init__(
        self,
        layers: Sequence[GraphLayer],
        needed: Set[Storage],
        backward: bool,
        replays: bool = True,
    ):
        self.replays = replays
        self.layers = layers
        self.needed = needed
        self.backward = backward
        made: set[Storage] = set()
        self.inputs: dict[Storage, Blob] = {}
        for layer in layers:
            self.inputs.update(
                {b.data_storage: b for b in layer.bottoms if b.data_storage not in made}
            )
            made.update(top.data_storage for top in layer.tops)
        self._signatures = Signatures()
        self._graphs: dict[tuple[Pattern, ...], _FusedGraph] = {}
        self._last: tuple[Shapes, _FusedGraph] | None = None

    def run(self, backend: Backend, watched: Set[Storage], accumulate: bool = False) -> None:
        """Without `accumulate`, a backward pass replaces the parameters' diffs."""
        shapes = tuple([storage.shape for storage in self.inputs])
        if self._last is None or self._last[0] != shapes:
            patterns = self._signatures.patterns(shapes)
            if patterns not in self._graphs:
                with collector_paused():
                    self._graphs[patterns] = _FusedGraph(self, patterns, shapes)
            self._last = shapes, self._graphs[patterns]
        self._last[1].run(backend, shapes, watched, accumulate)


class _Variant(NamedTuple):
    executable: Executable
    results: list[Storage]
    dropped: list[Storage]


class _FusedGraph:
    """Runs the layers on symbols. `_values` then holds what Caffe would leave in each storage."""

    def __init__(self, owner: FusedPass, patterns: Sequence[Pattern], shapes: Shapes):
        self._layers, self._needed = owner.layers, owner.needed
        self._names = [f"blob {blob.name!r}" for blob in owner.inputs.values()]
        self._read: dict[Storage, Tensor] = {}
        self._values: dict[Storage, Tensor] = {}
        self._state: dict[Tensor, Tensor] = {}
        self._carried: dict[Storage, Tensor] = {}
        self._slopes: dict[Parameter, Tensor] = {}
        self._diffs: set[Storage] = set()
        for (storage, blob), pattern, shape in zip(
            owner.inputs.items(), patterns, shapes, strict=True
        ):
            self._value(storage, symbolic_shape(blob.name, pattern, shape))
        input_shapes = [x.shape for x in self._read.values()]

        requirements: list[Requirement] = []
        graphs = [self._add_forward(layer, requirements) for layer in self._layers]
        if owner.backward:
            for graph in reversed(graphs):
                self._add_backward(graph)
        self._changed = {x for s, x in self._read.items() if s in self._values} | set(self._state)
        self._optional = frozenset(self._values.keys() - self._read.keys() - self._needed)
        self._binder = Binder(input_shapes, requirements)
        everything = [*self._values.values(), *self._state.values(), *self._slopes.values()]
        self._leaves = [*self._read.values(), *leaves(everything, set(self._read.values()))]
        self._replays = owner.replays
        held = [] if owner.backward else self._leaves[len(self._read) :]
        self._constant = [x for x in held if x not in self._changed]
        self._varying = [x for x in self._leaves if x not in self._constant]
        self._constants = Constants()
        self._variant = functools.lru_cache(_KEPT_VARIANTS)(self._compile)
        self._shapes_for = functools.lru_cache(_KEPT_SHAPES)(self._bind)

    def _value(self, storage: Storage, shape: Shape) -> Tensor:
        if storage in self._values:
            return self._values[storage]
        if storage not in self._read:
            self._read[storage] = Tensor.leaf(shape, FLOAT32, storage)
        return self._read[storage]

    def _add_forward(self, layer: GraphLayer, requirements: list[Requirement]) -> LayerGraph:
        graph = LayerGraph(
            layer, [self._value(b.data_storage, ()) for b in layer.bottoms], self._state
        )
        for index, top in enumerate(layer.tops):
            if not graph.passes_on(index):
                self._values[top.data_storage] = graph.tops[index]
        self._state.update(graph.updates)
        self._carried.update(graph.carried)
        requirements += graph.requirements
        return graph

    def _add_backward(self, graph: LayerGraph) -> None:
        layer = graph.layer
        if not layer.needs_backward:
            return
        tops = zip(layer.tops, graph.tops, strict=True)
        bottoms, parameters = graph.gradients(
            [self._value(b.diff_storage, x.shape) for b, x in tops]
        )
        for index, slope in bottoms.items():
            self._values[layer.bottoms[index].diff_storage] = slope
            self._diffs.add(layer.bottoms[index].diff_storage)
        for parameter, slope in parameters.items():
            earlier = self._slopes.get(parameter)
            self._slopes[parameter] = slope if earlier is None else earlier + slope

    def _bind(self, shapes: Shapes) -> list[tuple[Storage, tuple[int, ...]]]:
        """The shape of each storage. One that is read has its shape for reading."""
        sizes = self._binder.bind(shapes, self._names)
        return [
            (storage, sizes.shape(x.shape))
            for storage, x in (self._values | self._read | self._carried).items()
        ]

    def _compile(self, watched: frozenset[Storage], accumulate: bool) -> _Variant:
        updates = {
            self._read[s]: x for s, x in self._values.items() if s in self._read
        } | self._state
        fresh = {s: x for s, x in self._values.items() if s not in self._read}
        outputs = {s: x for s, x in fresh.items() if s in self._needed or s in watched}
        dropped = [s for s in fresh if s not in outputs] + [
            layer.saved_marker for layer in self._layers
        ]
        sums = {p.gradient: p.gradient + slope for p, slope in self._slopes.items() if accumulate}
        if not accumulate:
            outputs |= {p.blob.diff_storage: slope for p, slope in self._slopes.items()}
        part = Part([*self._varying, *sums], list(outputs.values()), updates | sums, sums)
        executable = Executable(part, constants=self._constant)
        return _Variant(executable, list(outputs), dropped)

    def run(
        self, backend: Backend, shapes: Shapes, watched: Set[Storage], accumulate: bool
    ) -> None:
        for storage, shape in self._shapes_for(shapes):
            storage.resize(shape)
        variant = self._variant(self._optional.intersection(watched), accumulate)
        sources = [x.storage for x in self._varying if x.storage]
        self._constants = self._constants.current([x.storage for x in self._constant if x.storage])
        if self._replays:
            self._promise(backend, sources, variant)
        if accumulate:
            sources = [*sources, *(parameter.blob.diff_storage for parameter in self._slopes)]
        before = Checkpoint(x.storage for x in self._state if x.storage)
        try:
            variant.executable(backend, sources, variant.results, self._constants)
        except BaseException:
            before.restore()
            raise

    def _promise(self, backend: Backend, sources: list[Storage], variant: _Variant) -> None:
        """Leave a replay on each blob that the pass drops."""
        # The last pass's promise goes first, which frees its snapshots' memory for this one.
        for storage in (*variant.results, *variant.dropped):
            storage.pending = None
        replay = Replay(
            self._layers,
            backend,
            self._varying + self._constant,
            [x.snapshot() for x in sources] + self._constants.snapshots,
            self._changed,
            variant.dropped,
            self._diffs,
        )
        for storage in variant.dropped:
            storage.pending = replay
