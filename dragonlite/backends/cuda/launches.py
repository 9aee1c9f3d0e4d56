"""Gathers a plan's groups into few launches, since on a GPU a small kernel costs only its start.

Groups follow each other in chains (see chains.py), and chains that do not depend on each other
share a launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from dragonlite.backends.cuda.chains import ChainRules
from dragonlite.backends.cuda.library_ops import bias_before_relu, calls_library
from dragonlite.compiler.fusion import Group, stages
from dragonlite.compiler.layout import Layout
from dragonlite.compiler.memory import nbytes
from dragonlite.compiler.plan import Plan
from dragonlite.core.sizes import Sizes, example
from dragonlite.graph.tensor import Tensor

# A result that is computed early holds its memory for longer, so only small ones are.
_MAX_EARLY_BYTES = 1 << 20

_Chain: TypeAlias = list[Group]


@dataclass(eq=False)
class Wave(Group):
    """One launch, whose `chains` may run in any order. A group on its own is a chain of one."""

    chains: list[_Chain] = field(default_factory=list)
    #: In a loop, the steps in which it is launched.
    steps: slice = field(default_factory=lambda: slice(None))

    @property
    def members(self) -> list[Group]:
        return [group for chain in self.chains for group in chain]

    @property
    def reads(self) -> list[Tensor]:
        return [x for group in self.members for x in group.reads]


def _joined(first: Group, second: Group) -> Group:
    return replace(first, nodes=first.nodes + second.nodes, stored=first.stored + second.stored)


class _Scheduler:
    """Places the groups of a loop, or between loops, in launches, each as early as it can go."""

    def __init__(self, rules: ChainRules, groups: Iterable[Group]):
        self.launches: list[Group] = []
        self._rules = rules
        #: For each memory, the launch and the chain that last wrote it; and all that have read it.
        self._written: dict[Hashable, tuple[int, _Chain]] = {}
        self._read: dict[Hashable, list[tuple[int, _Chain]]] = {}
        for group in groups:
            self._add(group)

    def _add(self, group: Group) -> None:
        """Put `group` after all that it depends on: in their chain if it can, or else later."""
        reads, writes = self._rules.accesses([group])
        earlier = [self._written[x] for x in reads | writes if x in self._written]
        earlier += [reader for x in writes for reader in self._read.get(x, ())]
        last = max((number for number, _ in earlier), default=-1)
        small = sum(example(nbytes(x)) for x in group.stored) <= _MAX_EARLY_BYTES
        earliest = 0 if small else len(self.launches) - 1

        awaited = [chain for number, chain in earlier if number == last]
        is_single = bool(awaited) and all(chain is awaited[0] for chain in awaited)
        if last >= earliest and is_single and self._extend(awaited[0], group, small):
            place = last, awaited[0]
        else:
            place = self._start_chain(group, max(last + 1, earliest))
        self._written.update(dict.fromkeys(writes, place))
        for x in reads:
            self._read.setdefault(x, []).append(place)

    def _extend(self, chain: _Chain, group: Group, small: bool) -> bool:
        """Put `group` at the end of `chain`, if it can go there."""
        if self._rules.can_fold_while_storing(chain, group):
            chain[0] = _joined(chain[0], group)
        # A large map is faster by itself, with loops that suit its own strides.
        elif (small or chain[0].folds or group.loop) and self._rules.can_extend(chain, group):
            chain.append(group)
        else:
            return False
        return True

    def _start_chain(self, group: Group, earliest: int) -> tuple[int, _Chain]:
        """Place `group` in launch number `earliest` or later. Gives that launch, and its chain."""
        chain = [group]
        if group.anchor is not None:
            self.launches.append(group)
            return len(self.launches) - 1, chain
        for number in range(earliest, len(self.launches)):
            if isinstance(wave := self.launches[number], Wave):
                for other in wave.chains if group.folds else ():
                    if self._rules.can_fold_together(other, group):
                        other[0] = _joined(other[0], group)
                        return number, other
                wave.chains.append(chain)
                return number, chain
        self.launches.append(Wave(group.position, group.loop, chains=[chain]))
        return len(self.launches) - 1, chain


def _without_idle_waves(launches: Sequence[Group], rules: ChainRules) -> list[Group]:
    """`launches`, where a wave that nothing waits for has been put off to join the next one."""
    kept: list[Group] = []
    idle: Wave | None = None
    for launch in launches:
        if idle:
            read, written = rules.accesses(idle.members)
            reads, writes = rules.accesses(launch.members if isinstance(launch, Wave) else [launch])
            if written & (reads | writes) or read & writes:
                idle = None
        if isinstance(launch, Wave):
            if idle:
                kept.remove(idle)
                launch.chains += idle.chains
            idle = launch
        kept.append(launch)
    return kept


def _rotated(launches: list[Group], rules: ChainRules) -> list[Group]:
    """Loop rotation: one launch runs the last wave of a step and the first wave of the next.

    The first wave then runs by itself only in the first step, and the last in the last. If the two
    do not fit in one launch, `launches` stay as they are.
    """
    first, last = launches[0], launches[-1]
    if not (first.loop and isinstance(first, Wave) and isinstance(last, Wave)) or first is last:
        return launches
    next_step = replace(first.loop, lead=1)
    early = (replace(group, loop=next_step) for group in first.members)
    both, *others = _Scheduler(rules, [*last.members, *early]).launches
    if others:
        return launches
    assert isinstance(both, Wave)
    first.steps, both.steps, last.steps = slice(1), slice(-1), slice(-1, None)
    return [*launches[:-1], both, last]


def _library_calls_apart(groups: Sequence[Group], layout: Layout) -> Iterator[Group]:
    """`groups`, where an epilogue that a library cannot apply is free to join other launches."""
    for group in groups:
        if (
            (anchor := group.anchor) is None
            or not calls_library(group)
            or len(group.nodes) == 1
            or bias_before_relu(group, layout) is not None
        ):
            yield group
            continue
        yield replace(group, nodes=[anchor], stored=[anchor])
        nodes, stored = ([x for x in xs if x is not anchor] for xs in (group.nodes, group.stored))
        yield replace(group, nodes=nodes, stored=stored)


def gather_launches(plan: Plan) -> Plan:
    """`plan`, with all its groups in `Wave`s except those that have an anchor."""
    rules = ChainRules(plan)
    launches: list[Group] = []
    for _, groups in stages(plan.groups):
        stage = _Scheduler(rules, _library_calls_apart(groups, plan.layout))
        launches += _rotated(_without_idle_waves(stage.launches, rules), rules)
    for launch in launches:
        if isinstance(launch, Wave):
            launch.nodes = [x for group in launch.members for x in group.nodes]
            launch.stored = [x for group in launch.members for x in group.stored]
    # All that a launch touches is in use at once, so the arena is planned again.
    return Plan.of(launches, plan.layout, plan.given, plan.ports, plan.overwrites)


def running_order(plan: Plan, sizes: Sizes) -> Iterator[tuple[Group, int]]:
    """The launches of a gathered plan as they run, each with the step of its loop."""
    for loop, launches in stages(plan.groups):
        steps = range(sizes(loop.count) if loop else 1)
        for step, launch in itertools.product(steps, launches):
            if not isinstance(launch, Wave) or step in steps[launch.steps]:
                yield launch, step
