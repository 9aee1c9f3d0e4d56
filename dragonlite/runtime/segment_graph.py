"""Some operations as one graph, and the jobs that are compiled from it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Mapping, Sequence, Set

from dragonlite.base.collector import collector_paused
from dragonlite.base.lazy import cached_property
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Shape
from dragonlite.core.storage import Storage
from dragonlite.graph.primitives.views import Arange, Full, ViewOp
from dragonlite.graph.requirements import Binder
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, leaves, substitute
from dragonlite.runtime.job import Job, Options, Part
from dragonlite.runtime.operations import GraphOperation, Holder, Trace, inputs_of
from dragonlite.runtime.segment_metadata import (
    BackwardFacts,
    Effects,
    ForwardFacts,
    SegmentSpec,
    ShapeTable,
    Way,
)
from dragonlite.runtime.signature import symbolic_shape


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
            if not trace.needs_backward:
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


def _input_leaves(spec: SegmentSpec) -> dict[Storage, Tensor]:
    declared = {s: x for operation in spec.operations for s, x in operation.declared.items()}
    free, found = zip(spec.patterns, spec.examples, strict=True), {}
    for storage, name in inputs_of(spec.operations).items():
        if storage in declared:
            found[storage] = declared[storage]
        else:
            found[storage] = Tensor.leaf(symbolic_shape(name, *next(free)), FLOAT32)
            found[storage].description = f"blob {name!r}"
    return found


class SegmentGraph:
    """Traces a spec's operations into one graph, from which `SegmentMetadata` is worked out.

    The cache may hold some metadata from one process and some from another. So the order of all
    that is listed here follows from the spec alone.
    """

    def __init__(self, spec: SegmentSpec):
        self._inputs = inputs = _input_leaves(spec)
        self._lone, self._recomputes = spec.needed is None, spec.recomputes
        #: What the operations would leave in each storage.
        self._values: dict[Storage, Tensor] = {}
        self._updates: dict[Tensor, Tensor] = {}
        self._traces: dict[GraphOperation, Trace] = {}
        for operation, settings in zip(spec.operations, spec.settings, strict=True):
            trace = operation.trace(ChainMap(self._values, inputs), self._updates, settings)
            self._traces[operation] = trace
            self._values |= trace.outputs
            self._updates |= trace.updates
        traces = self._traces.values()
        self._requirements = [r for trace in traces for r in trace.requirements]
        self._holders: dict[Tensor, Holder] = {}
        for trace in traces:  # a variable's own layer comes before any that is merely given it
            self._holders |= {x: y for x, y in trace.holders.items() if x not in self._holders}

        changing = {*self._updates, *(x for trace in traces for x in trace.trained)}
        roots = [*self._values.values(), *self._updates, *self._updates.values()]
        found = leaves(roots, set(inputs.values()))
        places = {x: place for place, x in enumerate(self._holders)}
        #: The leaves that have storages of their own, with the constant ones last.
        self._variables = sorted(found, key=lambda x: (x not in changing, places.get(x, 0)))
        #: What a variant reads first.
        self._leaves = [*inputs.values(), *self._variables]
        self._first_constant = len(inputs) + len(changing.intersection(found))

    def _holder(self, variable: Tensor) -> Holder:
        return self._holders.get(variable, variable)

    def _shape_table(self, tensors: Mapping[Storage, Tensor]) -> ShapeTable:
        inputs = self._inputs.values()
        binder = Binder([x.shape for x in inputs], self._requirements)
        shapes = {storage: x.shape for storage, x in tensors.items()}
        return ShapeTable(binder, [x.label for x in inputs], shapes)

    def forward_facts(self) -> ForwardFacts:
        traces, values = self._traces.values(), self._values
        carried = {storage: x for trace in traces for storage, x in trace.carried.items()}
        # An output that overwrites an input keeps its shape until it has been read.
        sized = {storage: x for storage, x in values.items() if storage not in self._inputs}
        return ForwardFacts(
            outputs=dict.fromkeys(values),
            variables=list(map(self._holder, self._variables)),
            first_constant=self._first_constant,
            updated=list(map(self._holder, self._updates)),
            weights=[self._holder(x) for x in self._variables if x not in self._updates],
            carried=list(carried),
            visible=[x for trace in traces for x in trace.visible.values() if x in values],
            shapes=self._shape_table(sized | carried),
        )

    @cached_property
    def _backward(self) -> _Backward:
        with collector_paused():
            return _Backward(self._traces)

    def backward_facts(self) -> BackwardFacts:
        values, seeds = self._backward.values, self._backward.seeds
        return BackwardFacts(list(values), list(seeds), self._shape_table(values | seeds))

    def rereads(self) -> dict[GraphOperation, list[Storage]]:
        found = {}
        for operation, (starts, gradients) in self._backward.parts.items():
            trace = self._traces[operation]
            read = ancestors(gradients, {*starts, *_saved_nodes(trace)})
            found[operation] = [trace.visible[x] for x in read if x in trace.visible]
        return found

    def replay(self, storages: Sequence[Storage], gradients: bool) -> Job:
        """The job that computes `storages`. If some are `gradients`, it takes the seeds too."""
        inputs, values = self._leaves, self._values
        if gradients:
            inputs = [*inputs, *self._backward.seeds.values()]
            values = values | self._backward.values
        return Job(Part(inputs, [values[x] for x in storages]), requirements=self._requirements)

    def variant(
        self, way: Way, dropped: Set[Storage], accumulates: bool
    ) -> tuple[Job, Effects, Effects | None]:
        """The job, the effects of its first part, and those of its second if it has one."""
        own = self._leaves[: self._first_constant] if way is Way.FORWARD else self._leaves
        # Several operations keep a snapshot of their inputs, so they write to a second buffer.
        lone = self._lone
        overwritten, outputs, first = _written(self._inputs, self._values, dropped)
        part = Part(own, outputs, overwritten | self._updates, overwritten if lone else ())
        later, second = None, None
        if way is not Way.FORWARD:
            later, second = self._backward_part(dropped, accumulates, lone and way is Way.SPLIT)
        if way is Way.FUSED and later and second:
            part = part.joined(later)
            first = Effects(
                second.reads, first.results + second.results, first.dropped + second.dropped
            )
            later, second = None, None
        options = Options(sparse=True, recomputes=self._recomputes)
        job = Job(part, later, self._leaves[len(own) :], self._requirements, options)
        return job, first, second

    def _backward_part(
        self, dropped: Set[Storage], accumulates: bool, rereads: bool
    ) -> tuple[Part, Effects]:
        values, parameters = self._backward.values, self._backward.parameters
        live: dict[Storage | Holder, Tensor] = {}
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
    ) -> tuple[dict[Storage | Holder, Tensor], list[Tensor]]:
        """A lone operation's `gradients`, on new leaves for the blobs and weights that they read.

        So, as in Caffe, the backward pass sees edits that were made after the forward pass. Unlike
        there, a blob that was overwritten in place is saved first, so its gradient is right.
        """
        (trace,) = self._traces.values()
        saved = _saved_nodes(trace)
        weights = {x: self._holder(x) for x in self._variables if x not in self._updates}
        places: dict[Tensor, Storage | Holder] = {**weights, **trace.visible}
        reached = set(ancestors(gradients, saved))
        read = {x: place for x, place in places.items() if x in reached}
        live = {place: Tensor.leaf(x.shape, x.dtype) for x, place in read.items()}
        return live, substitute(gradients, {x: live[place] for x, place in read.items()}, saved)


def _saved_nodes(trace: Trace) -> set[Tensor]:
    """The nodes of `trace` that a backward pass reads from memory. Views are taken again."""
    stored = (x for x in trace.nodes if x.op and not isinstance(x.op, ViewOp | Full | Arange))
    return {*stored, *trace.visible}


def _written(
    inputs: Mapping[Storage, Tensor], values: Mapping[Storage, Tensor], dropped: Container[Storage]
) -> tuple[dict[Tensor, Tensor], list[Tensor], Effects]:
    """Sort `values` into updates, whose storage is an input's too, outputs, and dropped ones."""
    updates = {inputs[storage]: x for storage, x in values.items() if storage in inputs}
    results = [storage for storage in values if storage not in inputs and storage not in dropped]
    effects = Effects((), results, [storage for storage in values if storage in dropped])
    return updates, [values[storage] for storage in results], effects
