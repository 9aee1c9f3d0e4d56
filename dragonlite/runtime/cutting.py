"""A function's graph as operations: its host operators, and the subgraphs between them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dragonlite.core.sizes import Size
from dragonlite.core.storage import Storage
from dragonlite.errors import blaming
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import Bundle, Item
from dragonlite.graph.primitives.views import Arange, Full, ViewOp
from dragonlite.graph.requirements import Binder, Requirement
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import Either, ancestors
from dragonlite.runtime.operations import GraphOperation, HostCall, Operation, Trace


@dataclass
class Results(Trace):
    """The trace of a graph that is built already: its outputs, updates and requirements."""

    outputs: Mapping[Storage, Tensor]
    updates: Mapping[Tensor, Tensor] = field(default_factory=dict)
    requirements: Sequence[Requirement] = ()
    trained: Collection[Tensor] = ()


class Subgraph(GraphOperation):
    """A part of a function's graph that has no host operator, as one compiled operation."""

    def __init__(self, inputs: Mapping[Storage, Tensor], results: Results):
        self.declared, self._results = inputs, results
        self.inputs = {storage: x.stated_name for storage, x in inputs.items()}
        self.outputs = list(results.outputs)

    def trace(
        self, values: Mapping[Storage, Tensor], state: Mapping[Tensor, Tensor], settings: None
    ) -> Trace:
        return self._results


class HostNode(HostCall):
    """One host operator. It works on copies, which it may keep or change."""

    def __init__(self, node: Tensor, results: Sequence[Tensor], places: Mapping[Tensor, Storage]):
        self.node = node
        self._results = {y: places[y] for y in results}
        # A variable's storage is looked up in each call, since nets can swap their weights'.
        self._operands = [(x, places.get(x)) for x in node.inputs]
        self.inputs = {storage: x.stated_name for x, storage in self._operands if storage}
        self.outputs = list(self._results.values())

    def forward(self) -> None:
        assert self.node.op is not None
        arrays = [(storage or x._held()).read().copy() for x, storage in self._operands]
        with blaming(self.node.origin):
            found = self.node.op.reference(*arrays)
        for y, storage in self._results.items():
            storage.write(np.asarray(found[y.op.index] if isinstance(y.op, Item) else found))


def has_host_operators(inputs: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    given = set(inputs)
    return any(isinstance(x.op, HostOp) and x not in given for x in ancestors(results, given))


def operations_of(inputs: Mapping[Storage, Tensor], whole: Results) -> list[Operation]:
    """Cut a graph into subgraphs and host operators, which alternate.

    Each node is computed in the latest subgraph that can have it. So the updates are all in the
    last, and an exception in Python code leaves the variables alone.
    """
    places = {x: storage for storage, x in inputs.items()}
    results = [*whole.outputs.values(), *whole.updates.values()]
    nodes = [node for node in ancestors(results, places) if node not in places]
    items: dict[Tensor, list[Tensor]] = {}
    for node in nodes:
        if isinstance(node.op, Item):
            items.setdefault(node.inputs[0], []).append(node)

    def values_of(node: Tensor) -> list[Tensor]:
        return items.get(node, []) if isinstance(node.spec, Bundle) else [node]

    hosts = [node for node in nodes if isinstance(node.op, HostOp)]
    if not hosts:
        return [Subgraph(inputs, whole)]
    ready = {*places, *(x for x in nodes if x.op is None)}
    ready.update(y for host in hosts for y in values_of(host))
    # For each subgraph: what it reads from before it, and what it leaves for later operations.
    reads: list[list[Tensor]] = []
    gives: list[list[Tensor]] = [[x for x in host.inputs if x not in ready] for host in hosts]
    maker: dict[Tensor, int] = {}
    for number, demand in enumerate([*(host.inputs for host in hosts), results]):
        earlier = Either(ready, maker)
        needed = ancestors(demand, earlier)
        reads.append([x for x in needed if x in earlier and (x.op or x in places)])
        for x in reads[-1]:
            if x in maker:
                gives[maker[x]].append(x)
        for x in needed:
            if x not in earlier and not isinstance(x.op, ViewOp | Full | Arange):
                maker.update(dict.fromkeys(values_of(x), number))

    operations: list[Operation] = []
    # A subgraph also takes the tensors that determine sizes, whether it reads them or not; and
    # the results of the host operator before it, since binding those checks their shapes.
    sizing = {dim: x for x in reversed(places) for dim in x.shape if isinstance(dim, Size)}
    returned: list[Tensor] = []
    for number, read in enumerate(reads):
        takes = {places[x]: x for x in (*sizing.values(), *read, *returned)}
        if number < len(hosts):
            new = [x for x in gives[number] if maker.get(x, number) == number]
            places |= {x: Storage((), x.dtype) for x in new}
            outputs, updates = {places[x]: x for x in new}, {}
        else:
            outputs, updates = dict(whole.outputs), dict(whole.updates)
            takes |= {places[x]: x for x in updates if x in places}
        known = determined(list(takes.values()), whole.requirements).requirements
        trained = {*whole.trained, *whole.updates}
        operations.append(Subgraph(takes, Results(outputs, updates, known, trained)))
        for host in hosts[number : number + 1]:
            returned = values_of(host)
            places |= {y: Storage((), y.dtype) for y in returned}
            operations.append(HostNode(host, returned, places))
            sizing = {d: y for y in returned for d in y.shape if isinstance(d, Size)} | sizing
    return operations


def determined(inputs: Sequence[Tensor], requirements: Sequence[Requirement]) -> Binder:
    """A binder for those requirements that can be checked from the shapes of `inputs`."""
    binder = Binder([x.shape for x in inputs], requirements)
    binder.forget_the_undetermined()
    return binder
