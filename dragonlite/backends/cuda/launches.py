"""Gathers a plan's groups into few launches, since on a GPU a small kernel costs only its start.

A *chain* is a fold and the later groups that stay within its rows, as in a softmax, a loss or a
normalisation. Chains and groups that do not depend on each other share a launch.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from dragonlite.compiler.fusion import Group, stages
from dragonlite.compiler.layout import Layout, View
from dragonlite.compiler.memory import nbytes
from dragonlite.compiler.plan import Plan
from dragonlite.core.sizes import Dim, example
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import fold_of

# Every tensor is an argument, and takes registers.
_MAX_CHAIN_TENSORS = 48
# A result that is computed early holds its memory for longer, so only small ones are.
_MAX_EARLY_BYTES = 1 << 20


@dataclass(eq=False)
class Wave(Group):
    """Its `chains` may run in any order, or at once. A group on its own is a chain of one."""

    chains: list[list[Group]] = field(default_factory=list)

    @property
    def reads(self) -> list[Tensor]:
        return [x for chain in self.chains for group in chain for x in group.reads]


def _steps(view: View) -> list[Dim]:
    return [0 if dim == 1 else stride for dim, stride in zip(view.shape, view.strides, strict=True)]


def _can_extend(chain: Sequence[Group], group: Group, layout: Layout) -> bool:
    """Whether `group` has the chain's rows, and reads what the chain wrote only in its own."""
    head = chain[0]
    if not head.folds or group.sources:
        return False
    fold, shape = fold_of(head.folds[0]), head.shape
    axes = fold.reduce.axes
    if group.folds:
        its = fold_of(group.folds[0])
        fits = group.shape == shape and its.reduce.axes == axes and its.parts == 1
    else:
        fits = group.shape in (shape, head.folds[0].shape[1:])
    tensors = {layout[x].base for member in (*chain, group) for x in member.reads + member.stored}
    if not fits or fold.parts != 1 or len(tensors) > _MAX_CHAIN_TENSORS:
        return False

    def same_row(read: View, written: View) -> bool:
        if read.offset != written.offset or len(read.shape) != len(written.shape):
            return False
        steps = enumerate(zip(_steps(read), _steps(written), strict=True))
        return all(mine == theirs or (axis in axes and mine == 0) for axis, (mine, theirs) in steps)

    written = {
        layout[x].base: layout[x].at(0) if member.folds else layout[x]
        for member in chain
        for x in member.stored
    }
    reads = (layout[x] for x in group.reads)
    return all(same_row(view, written[view.base]) for view in reads if view.base in written)


class _Stage:
    """The launches of a loop, or of the work between loops."""

    def __init__(self, layout: Layout, shared: dict[Tensor, Hashable]):
        self.launches: list[Group] = []
        self._layout, self._shared = layout, shared
        self._written: dict[Hashable, tuple[int, list[Group]]] = {}
        self._read: dict[Hashable, list[tuple[int, list[Group]]]] = {}

    def _memories(self, tensors: Sequence[Tensor]) -> list[Hashable]:
        views = (self._layout[x] for x in tensors)
        return [self._shared.get(view.base, view.base) for view in views if view.in_memory]

    def add(self, group: Group) -> None:
        reads, writes = self._memories(group.reads), self._memories(group.stored)
        needs = [self._written[x] for x in reads if x in self._written]
        disturbs = [self._written[x] for x in writes if x in self._written]
        disturbs += [reader for x in writes for reader in self._read.get(x, ())]
        last = max((number for number, _ in needs + disturbs), default=-1)
        small = sum(example(nbytes(x)) for x in group.stored) <= _MAX_EARLY_BYTES
        earliest = 0 if small else len(self.launches) - 1

        awaited = [chain for number, chain in needs if number == last]
        if (
            last >= earliest
            and all(number < last for number, _ in disturbs)
            and awaited
            and all(chain is awaited[0] for chain in awaited)
            and _can_extend(awaited[0], group, self._layout)
        ):
            place = last, awaited[0]
            awaited[0].append(group)
        else:
            place = self._start_chain(group, max(last + 1, earliest))
        self._written.update(dict.fromkeys(writes, place))
        for x in reads:
            self._read.setdefault(x, []).append(place)

    def _start_chain(self, group: Group, earliest: int) -> tuple[int, list[Group]]:
        chain = [group]
        if group.anchor is not None:
            self.launches.append(group)
            return len(self.launches) - 1, chain
        for number in range(earliest, len(self.launches)):
            if isinstance(launch := self.launches[number], Wave):
                launch.chains.append(chain)
                return number, chain
        self.launches.append(Wave(group.position, group.loop, chains=[chain]))
        return len(self.launches) - 1, chain


def gather_launches(plan: Plan) -> Plan:
    """`plan`, with all its groups in `Wave`s except those that have an anchor."""
    shared: dict[Tensor, Hashable] = {
        x: plan.overwrites.get(number, number) for number, x in enumerate(plan.given)
    }
    launches: list[Group] = []
    for _, groups in stages(plan.groups):
        stage = _Stage(plan.layout, shared)
        for group in groups:
            stage.add(group)
        launches += stage.launches
    for launch in launches:
        if isinstance(launch, Wave):
            members = [group for chain in launch.chains for group in chain]
            launch.nodes = [x for group in members for x in group.nodes]
            launch.stored = [x for group in members for x in group.stored]
    # All that a launch touches is in use at once, so the arena is planned again.
    return Plan.of(launches, plan.layout, plan.given, plan.ports, plan.overwrites)
