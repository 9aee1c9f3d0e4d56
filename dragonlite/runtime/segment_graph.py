"""Some operations as one graph, and the variants of it that are compiled."""

from __future__ import annotations

import enum
from collections import ChainMap
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from dragonlite.base.collector import collector_paused
from dragonlite.base.lazy import cached_property
from dragonlite.base.recent import Recent
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Shape
from dragonlite.core.storage import Constants, Storage
from dragonlite.graph.primitives.views import Arange, Full, ViewOp
from dragonlite.graph.requirements import Binder
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, leaves, substitute
from dragonlite.runtime.executable import NO_CONSTANTS, Executable, Part, Shapes
from dragonlite.runtime.operations import GraphOperation, Trace
from dragonlite.runtime.replay import Replay

# Variants kept for different sets of watched blobs, and tables of shapes for different inputs.
_KEPT_VARIANTS, _KEPT_SHAPES = 12, 128


class Way(enum.Enum):
    """Which passes a variant runs."""

    FORWARD = "forward alone, on prepared weights"
    SPLIT = "forward, and backward later from what that saved"
    FUSED = "forward and backward in one program"


class Effects(NamedTuple):
    """What one run of a variant does to storages."""

    #: Its sources after the graph's own: seeds, what a lone operation rereads, parameters' sums.
    #: A variable stands for whichever storage it has at the time.
    reads: Sequence[Storage | Tensor]
    results: list[Storage]
    dropped: list[Storage]


class Variant(NamedTuple):
    executable: Executable
    way: Way
    accumulates: bool
    first: Effects
    #: Of the backward pass, where that is split off.
    second: Effects | None


class _Backward:
    """The gradients of some traces, as Caffe's backward pass would leave them in storages."""

    def __init__(self, traces: dict[GraphOperation, Trace]):
        #: The gradients that come from outside, such as a loss's weight.
        self.seeds: dict[Storage, Tensor] = {}
        self.values: dict[Storage, Tensor] = {}
        self.parameters: dict[Storage, Tensor] = {}
        #: For each operation, the tensors that its gradients start from, and those gradients.
        self.parts: dict[GraphOperation, tuple[list[Tensor], list[Tensor]]] = {}
        for operation, trace in reversed(traces.items()):
            if not operation.needs_backward:
                continue
            inputs, parameters = trace.gradients(self._seed)
            starts = [self._seed(storage, ()) for storage in operation.seeds]
            self.parts[operation] = starts, [*inputs.values(), *parameters.values()]
            self.values |= inputs
            for storage, gradient in parameters.items():
                earlier = self.parameters.get(storage)
                self.parameters[storage] = gradient if earlier is None else earlier + gradient

    def _seed(self, storage: Storage, shape: Shape) -> Tensor:
        if storage in self.values:
            return self.values[storage]
        return self.seeds.setdefault(storage, Tensor.leaf(shape, FLOAT32))


class SegmentGraph:
    """Runs `operations` on symbols. `values` then has what they would leave in each storage.

    `needed` is what every variant fills; None stands for everything.
    """

    def __init__(
        self,
        operations: Sequence[GraphOperation],
        inputs: dict[Storage, Tensor],
        needed: Container[Storage] | None,
    ):
        self.inputs, self._needed = inputs, needed
        self.values: dict[Storage, Tensor] = {}
        self.updates: dict[Tensor, Tensor] = {}
        self._traces: dict[GraphOperation, Trace] = {}
        for operation in operations:
            trace = operation.trace(ChainMap(self.values, inputs), self.updates)
            self._traces[operation] = trace
            self.values |= trace.outputs
            self.updates |= trace.updates
        traces = self._traces.values()
        self._requirements = [r for trace in traces for r in trace.requirements]
        self.carried = {s: x for trace in traces for s, x in trace.carried.items()}
        #: The outputs that a backward pass would read from their storages.
        self.visible = [s for trace in traces for s in trace.visible.values() if s in self.values]

        changing = {*self.updates, *(x for trace in traces for x in trace.trained)}
        roots = [*self.values.values(), *self.updates, *self.updates.values()]
        found = leaves(roots, set(inputs.values()))
        #: The leaves that have storages of their own, with the constant ones last.
        self.variables = sorted(found, key=lambda x: x not in changing)
        #: What a variant reads first. `sources` gives their storages.
        self._leaves = [*inputs.values(), *self.variables]
        self.first_constant = len(inputs) + len(changing.intersection(found))
        self._constants = NO_CONSTANTS
        self._optional = self._droppable(self.values, inputs)
        self._variants: Recent[tuple[object, ...], Variant] = Recent(_KEPT_VARIANTS)
        self._shapes: Recent[tuple[Shapes, bool], list[tuple[Storage, tuple[int, ...]]]]
        self._shapes = Recent(_KEPT_SHAPES)

    def sources(self) -> list[Storage]:
        """Looked up for each pass, since nets can swap their weights' storages."""
        return [*self.inputs, *[x.storage for x in self.variables if x.storage]]

    def constants(self, sources: Sequence[Storage], way: Way) -> Constants:
        """The constants among `sources`, of which only a pass that goes forward alone has any."""
        if way is Way.FORWARD:
            self._constants = self._constants.current(sources[self.first_constant :])
        else:
            self.release_prepared_weights()
        return self._constants

    def release_prepared_weights(self) -> None:
        """Training begins, which will outdate them."""
        if self._constants is not NO_CONSTANTS:
            self._constants = NO_CONSTANTS
            for variant in self._variants.values():
                variant.executable.release_prepared_weights()

    def _droppable(self, values: Iterable[Storage], read: Container[Storage]) -> frozenset[Storage]:
        if self._needed is None:
            return frozenset()
        return frozenset(x for x in values if x not in read and x not in self._needed)

    @cached_property
    def _backward(self) -> _Backward:
        with collector_paused():
            return _Backward(self._traces)

    @cached_property
    def _optional_with_gradients(self) -> frozenset[Storage]:
        return self._optional | self._droppable(self._backward.values, self._backward.seeds)

    @property
    def seeds(self) -> Iterable[Storage]:
        return self._backward.seeds

    def shapes(self, inputs: Shapes, gradients: bool) -> list[tuple[Storage, tuple[int, ...]]]:
        """The shape of each output and carried variable, or else of each gradient."""
        return self._shapes.find((inputs, gradients), self._bind, inputs, gradients)

    @cached_property
    def _binder(self) -> Binder:
        return Binder([x.shape for x in self.inputs.values()], self._requirements)

    def _bind(self, inputs: Shapes, gradients: bool) -> list[tuple[Storage, tuple[int, ...]]]:
        sizes = self._binder.bind(inputs, [x.label for x in self.inputs.values()])
        if gradients:
            tensors = self._backward.values | self._backward.seeds
        else:  # an output that overwrites an input keeps its shape until it has been read
            tensors = {s: x for s, x in self.values.items() if s not in self.inputs} | self.carried
        return [(storage, sizes.shape(x.shape)) for storage, x in tensors.items()]

    @cached_property
    def replay(self) -> Replay:
        """For what a forward pass drops."""
        return self._replay({}, self.values)

    @cached_property
    def gradient_replay(self) -> Replay:
        return self._replay(self._backward.seeds, self._backward.values)

    @cached_property
    def fused_replay(self) -> Replay:
        return self._replay(self._backward.seeds, self.values | self._backward.values)

    def _replay(self, seeds: Mapping[Storage, Tensor], values: Mapping[Storage, Tensor]) -> Replay:
        optional = self._optional_with_gradients if seeds else self._optional
        dropped = {storage: x for storage, x in values.items() if storage in optional}
        return Replay([*self._leaves, *seeds.values()], dropped, self._requirements)

    @cached_property
    def rereads(self) -> dict[GraphOperation, list[Storage]]:
        """For each operation, the storages whose edits its backward pass would see."""
        found = {}
        for operation, (starts, gradients) in self._backward.parts.items():
            trace = self._traces[operation]
            read = ancestors(gradients, {*starts, *_saved_nodes(trace)})
            found[operation] = [trace.visible[x] for x in read if x in trace.visible]
        return found

    def variant(self, way: Way, keep: Set[Storage], accumulates: bool) -> Variant:
        """The one that also fills `keep`, and adds to the parameters' gradients or sets them."""
        optional = self._optional if way is Way.FORWARD else self._optional_with_gradients
        key = way, optional.intersection(keep), accumulates
        return self._variants.find(key, self._build, way, optional, keep, accumulates)

    def _build(
        self, way: Way, optional: Set[Storage], keep: Set[Storage], accumulates: bool
    ) -> Variant:
        dropped = optional - keep
        own = self._leaves[: self.first_constant] if way is Way.FORWARD else self._leaves
        # Several operations keep a snapshot of their inputs, so they write to a second buffer.
        lone = self._needed is None
        overwritten, outputs, first = _written(self.inputs, self.values, dropped)
        part = Part(own, outputs, overwritten | self.updates, overwritten if lone else ())
        later, second = None, None
        if way is not Way.FORWARD:
            later, second = self._backward_part(dropped, accumulates, lone and way is Way.SPLIT)
        if way is Way.FUSED and later and second:
            part = part.joined(later)
            first = Effects(
                second.reads, first.results + second.results, first.dropped + second.dropped
            )
            later, second = None, None
        executable = Executable(part, later, self._leaves[len(own) :], self._requirements)
        return Variant(executable, way, accumulates, first, second)

    def _backward_part(
        self, dropped: Set[Storage], accumulates: bool, rereads: bool
    ) -> tuple[Part, Effects]:
        values, parameters = self._backward.values, self._backward.parameters
        live: dict[Storage | Tensor, Tensor] = {}
        if rereads:
            live, gradients = self._reading_afresh([*values.values(), *parameters.values()])
            parameters = dict(zip(parameters, gradients[len(values) :], strict=True))
            values = dict(zip(values, gradients, strict=False))
        sums = {s: Tensor.leaf(x.shape, x.dtype) for s, x in parameters.items() if accumulates}
        totals = {s: sums[s] + x if accumulates else x for s, x in parameters.items()}
        seeds = self._backward.seeds
        updates, outputs, effects = _written(seeds | sums, values | totals, dropped)
        inputs = [*seeds.values(), *sums.values(), *live.values()]
        part = Part(inputs, outputs, updates, updates if rereads else set(sums.values()))
        return part, effects._replace(reads=[*seeds, *sums, *live])

    def _reading_afresh(
        self, gradients: Sequence[Tensor]
    ) -> tuple[dict[Storage | Tensor, Tensor], list[Tensor]]:
        """A lone operation's `gradients`, on new leaves for the blobs and weights that they read.

        So, as in Caffe, the backward pass sees edits that were made after the forward pass. Unlike
        there, a blob that was overwritten in place is saved first, so its gradient is right.
        """
        (trace,) = self._traces.values()
        saved = _saved_nodes(trace)
        weights = {x: x for x in self.variables if x not in self.updates}
        places: dict[Tensor, Storage | Tensor] = {**weights, **trace.visible}
        read = {x: places[x] for x in ancestors(gradients, saved) if x in places}
        live = {place: Tensor.leaf(x.shape, x.dtype) for x, place in read.items()}
        return live, substitute(gradients, {x: live[place] for x, place in read.items()}, saved)


def _saved_nodes(trace: Trace) -> set[Tensor]:
    """Where the gradients stop looking back: at stored values. A view is simply taken again."""
    stored = (x for x in trace.nodes if x.op and not isinstance(x.op, ViewOp | Full | Arange))
    return {*stored, *trace.visible}


def _written(
    inputs: Mapping[Storage, Tensor], values: Mapping[Storage, Tensor], dropped: Container[Storage]
) -> tuple[dict[Tensor, Tensor], list[Tensor], Effects]:
    """A value whose storage is an input's too is an update. The others are outputs, or dropped."""
    updates = {inputs[storage]: x for storage, x in values.items() if storage in inputs}
    results = [storage for storage in values if storage not in inputs and storage not in dropped]
    effects = Effects((), results, [storage for storage in values if storage in dropped])
    return updates, [values[storage] for storage in results], effects
