"""Gathers nodes into groups, each of which becomes one kernel."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from dragonlite.compiler.layout import Layout, preferred_order
from dragonlite.compiler.lowered import Anchor, Arrange, Copy, Fold, Loop, Order, Read
from dragonlite.core.sizes import Shape, Sizes
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import Elementwise
from dragonlite.graph.primitives.quantization import Dequantize
from dragonlite.graph.primitives.views import Arange, Full, Pad, ViewOp
from dragonlite.graph.tensor import Tensor

# Longer chains gain nothing, compile slowly and run into CUDA's limit on arguments.
MAX_GROUP_SIZE = 48


def stages(groups: Sequence[Group]) -> list[tuple[Loop | None, list[Group]]]:
    """Each loop with its groups, and the runs of groups between loops."""
    return [(loop, list(run)) for loop, run in itertools.groupby(groups, lambda group: group.loop)]


def whole_loops(groups: Sequence[Group]) -> list[list[Group]]:
    """Each loop's groups together, and each other group by itself."""
    return [x for loop, run in stages(groups) for x in ([run] if loop else [[y] for y in run])]


def in_running_order(groups: Sequence[Group], sizes: Sizes) -> list[Group]:
    """The group of each launch: a loop's come once for each of its steps."""
    return [x for loop, run in stages(groups) for x in run * (sizes(loop.count) if loop else 1)]


def is_computed(node: Tensor) -> bool:
    """Whether a kernel computes `node`. Leaves, views, fills, ranges and `Concat` need none."""
    return node.op is not None and not isinstance(node.op, ViewOp | Full | Arange | Concat)


def takes_registers(node: Tensor) -> bool:
    """Whether `node` reads its inputs only at its own index, so they need not be in memory."""
    return isinstance(node.op, Elementwise | Fold)


@dataclass(eq=False)
class Group:
    """Nodes that are computed together, element by element, over one shape.

    A node that is neither elementwise nor a fold is a *source*: it reads its inputs from memory.
    """

    position: int
    loop: Loop | None
    nodes: list[Tensor] = field(default_factory=list)
    stored: list[Tensor] = field(default_factory=list)

    @property
    def folds(self) -> list[Tensor]:
        return [node for node in self.nodes if isinstance(node.op, Fold)]

    @property
    def sources(self) -> list[Tensor]:
        return [node for node in self.nodes if not takes_registers(node)]

    @property
    def anchor(self) -> Tensor | None:
        return next((node for node in self.nodes if isinstance(node.op, Anchor)), None)

    @property
    def shape(self) -> Shape:
        if self.folds:
            return self.folds[0].inputs[0].shape
        return (self.sources or self.nodes[-1:])[0].shape

    @property
    def reads(self) -> list[Tensor]:
        return list({x: None for node in self.nodes for x in node.inputs if x not in self.nodes})

    def loop_order(self, layout: Layout) -> Order:
        """The order of the loops. It follows the main operator, and not copies or padding."""
        if self.folds:
            return preferred_order([layout[self.folds[0].inputs[0]]])
        for node in self.sources + self.nodes:
            if not isinstance(node.op, Arrange | Copy | Pad):
                return layout[node].order
        return layout[self.nodes[-1]].order

    def crosses(self, source: Tensor, layout: Layout) -> bool:
        """Whether the group touches memory in another order than `source`. That suits only maps."""
        axis = layout[source].inner_axis
        touched = (x for x in self.reads + self.stored if x.shape == source.shape)
        return axis is not None and any(layout[x].lies_across(axis) for x in touched)

    def accepts(self, node: Tensor, stored: bool, layout: Layout) -> bool:
        """Whether `node`, which the group reads, can be computed in it, and `stored` if it must."""
        if len(self.nodes) >= MAX_GROUP_SIZE or isinstance(node.op, Fold):
            return False
        if not takes_registers(node) and self.crosses(node, layout):
            return False
        if self.folds:
            return takes_registers(node) and not stored
        if isinstance(node.op, Anchor):
            return not self.sources
        return takes_registers(node) or self.anchor is None


@dataclass(frozen=True)
class Barrier:
    """Where a graph is run in two parts, with Python in between."""

    #: The position of the second part's first node.
    position: int
    #: The first part's outputs, which must be stored before the barrier.
    outputs: Collection[Tensor]
    #: The second part's inputs and outputs, which do not exist before the barrier.
    later: Container[Tensor]

    def stops(self, group: Group, host: Group, layout: Layout) -> bool:
        """Whether `group` is unable to move up into `host`."""
        return host.position < self.position <= group.position and any(
            layout[x].base in self.later for x in group.reads + group.stored
        )


def fuse(
    nodes: Sequence[Tensor],
    outputs: Container[Tensor],
    layout: Layout,
    loop_of: Mapping[Tensor, Loop],
    barrier: Barrier | None = None,
) -> list[Group]:
    """The groups that compute `nodes`, in running order.

    Going backwards, each node joins the first group that uses it, unless it is needed in memory
    sooner.
    """
    groups: list[Group] = []
    takers: dict[Tensor, set[Group]] = defaultdict(set)
    # For each node that must be in memory, the position by which it must be there.
    needed_in_memory = dict.fromkeys(barrier.outputs, barrier.position) if barrier else {}
    never = len(nodes)
    for position, node in reversed(list(enumerate(nodes))):
        deadline = needed_in_memory.get(node, never)
        first = min(takers[node], key=lambda group: group.position, default=None)
        if is_computed(node):
            stored = node in outputs or node in needed_in_memory or len(takers[node]) > 1
            loop = loop_of.get(node)
            if not (
                first
                and first.position < deadline
                and first.loop is loop
                and first.accepts(node, stored, layout)
            ):
                first, stored = Group(position, loop), True
                groups.append(first)
            first.nodes.insert(0, node)
            first.stored[:0] = [node] * stored
        deadline = min(deadline, first.position if first else never)
        # Keep int8 levels in memory: otherwise their float source, four times as large, would be.
        fuses_inputs = takes_registers(node) and not isinstance(node.op, Dequantize)
        for x in node.inputs:
            if first and is_computed(node) and fuses_inputs:
                takers[x].add(first)
            else:
                needed_in_memory[x] = min(needed_in_memory.get(x, never), deadline)
    return _merge_upwards(groups[::-1], layout, barrier)


def _merge_upwards(groups: list[Group], layout: Layout, barrier: Barrier | None) -> list[Group]:
    """Move a group into an earlier one that has its data in registers already.

    So one pass serves several folds of a tensor, a pooling and its index, or a result and a
    map of it.
    """
    written_at: dict[Tensor, int] = {}
    offers: dict[Hashable, Group] = {}
    kept = []

    def can_join(group: Group, host: Group) -> bool:
        taped = {layout[x].base for x in group.reads if isinstance(x.op, Read)}
        from_memory = [x for x in group.reads if group.sources or x not in host.nodes]
        # What a step reads from a tape, an earlier step wrote.
        bases = [layout[x].base for x in from_memory]
        ready = max((written_at.get(base, -1) for base in bases if base not in taped), default=-1)
        fits = len(host.nodes) + len(group.nodes) <= MAX_GROUP_SIZE
        if any(group.crosses(source, layout) for source in host.sources):
            return False
        if barrier and barrier.stops(group, host, layout):
            return False
        return ready < host.position and host.loop is group.loop and fits

    for group in groups:
        shared = _shared_reads(group, layout)
        wants = shared if group.folds or group.sources else group.reads
        hosts = (offers[key] for key in wants if key in offers)
        host = next((host for host in hosts if can_join(group, host)), None)
        if host:
            host.nodes += group.nodes
            host.stored += group.stored
        else:
            host = group
            kept.append(group)
            offers.update(dict.fromkeys(shared, group))
        for node in group.stored:
            base = layout[node].base
            written_at[base] = max(written_at.get(base, -1), host.position)
            if not group.folds:
                offers[node] = host
    return kept


def _shared_reads(group: Group, layout: Layout) -> list[Hashable]:
    """Keys for what `group` reads. Groups that share one walk the same memory in the same loops."""
    if group.anchor is not None:
        return []
    loops = group.shape, group.loop_order(layout)
    if group.folds:
        fold = group.folds[0].op
        assert isinstance(fold, Fold)
        return [(x, loops, fold.reduce.axes, fold.parts) for x in group.reads if layout[x].whole]
    return [(source.inputs, loops) for source in group.sources]
