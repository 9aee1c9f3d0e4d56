"""From a task to plans: simplify, lower, lay out, set constant work aside, fuse, plan memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from dragonlite.compiler.attention import fuse_attention, may_have_attention
from dragonlite.compiler.cheap_values import recompute_cheap_values
from dragonlite.compiler.constants import independent_sets, own_leaves, recipe, worth_preparing
from dragonlite.compiler.fusion import Barrier, Group, fuse
from dragonlite.compiler.layout import Layout
from dragonlite.compiler.loops import gather_loops, opening_scans
from dragonlite.compiler.memory import Arena, nbytes, plan_arena
from dragonlite.compiler.narrowing import narrow_activations
from dragonlite.compiler.outputs import delay_unsafe_overwrites, give_outputs_memory, has_memory
from dragonlite.compiler.recomputation import with_recomputation
from dragonlite.compiler.rewrite import Rule, rewrite
from dragonlite.compiler.simplify import EXPANSIONS, SIMPLIFICATIONS
from dragonlite.compiler.task import Task
from dragonlite.core.ports import Ports
from dragonlite.graph.op import Composite
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.ops.attention import Attention


class Target(Protocol):
    """What the compiler asks of a back end."""

    @property
    def lowerings(self) -> Sequence[Rule]:
        """Rewrites that choose the processor's kernels and the layouts they need.

        A rule for a kind of `Composite` claims it: it sees the operator before its expansion.
        """

    def restructured(self, roots: Sequence[Tensor]) -> Sequence[Tensor]:
        """`roots`, after the rewrites that depend on who else uses a node. Lowering follows."""

    def gathered(self, plan: Plan) -> Plan:
        """`plan`, with those of its groups joined that the processor runs best in one launch."""


@dataclass(frozen=True)
class Plan:
    """Kernels in order, and a numbered buffer for every tensor that they read or write.

    The caller gives the first buffers: the inputs, the outputs, what the `ports` keep and what they
    take. The arena's tensors follow. All its nodes are the compiler's own, so it holds no value.
    """

    groups: list[Group]
    layout: Layout
    buffers: dict[Tensor, int]
    arena: Arena
    ports: Ports
    #: For each output's buffer that is an input's too, that input's buffer.
    overwrites: Mapping[int, int]

    @classmethod
    def of(
        cls,
        groups: list[Group],
        layout: Layout,
        given: Sequence[Tensor],
        ports: Ports,
        overwrites: Mapping[int, int],
    ) -> Plan:
        """Every tensor whose buffer is not `given` goes into the arena."""
        arena = plan_arena(groups, layout, set(given))
        buffers = {x: number for number, x in enumerate([*given, *arena.tensors])}
        return cls(groups, layout, buffers, arena, ports, overwrites)

    @property
    def given(self) -> list[Tensor]:
        return list(self.buffers)[: len(self.buffers) - len(self.arena.tensors)]


@dataclass
class _Part:
    """One part of a task, in the compiler's own nodes."""

    inputs: list[Tensor]
    #: For each output, the node that is stored in its memory.
    outputs: list[Tensor]
    overwrites: Mapping[int, int]

    def plan(
        self, groups: list[Group], layout: Layout, offered: Sequence[Tensor], kept: Sequence[Tensor]
    ) -> Plan:
        """The part's plan. It takes what it reads of `offered`, and stores `kept` for later."""
        touched = _touched(groups, layout)
        takes = [number for number, x in enumerate(offered) if x in touched]
        given = [*self.inputs, *self.outputs, *kept, *(offered[number] for number in takes)]
        overwrites = {len(self.inputs) + y: x for y, x in self.overwrites.items()}
        return Plan.of(groups, layout, given, Ports(takes, list(map(nbytes, kept))), overwrites)


def make_plans(
    task: Task, target: Target, simplify: Sequence[Rule] = SIMPLIFICATIONS
) -> list[Plan]:
    """The preparations, and then a plan for each part of the task."""
    leaves = own_leaves(task)
    values = [y for part in task.parts for y in part.outputs]
    claims = [rule for rule in target.lowerings if issubclass(rule.kind, Composite)]
    given = leaves
    if any(rule.kind is Attention for rule in claims) and may_have_attention(values, leaves):
        values, given = fuse_attention(values, leaves), {x: x for x in leaves.values()}
    rules = [opening_scans(values, given), *claims, *EXPANSIONS, *simplify]
    values = list(target.restructured(rewrite(values, rules, given)))
    layout = Layout()
    values = layout.apply(narrow_activations(rewrite(values, target.lowerings, {})))
    nodes, outputs = give_outputs_memory(values, len(task.outputs), layout)
    remaining = iter(outputs)
    parts = [
        _Part(
            [leaves[x] for x in part.inputs],
            [next(remaining) for _ in part.outputs],
            part.overwrites,
        )
        for part in task.parts
    ]

    constants = [leaves[x] for x in task.constants]
    prepared = dict.fromkeys(worth_preparing(nodes, outputs, layout) if constants else ())
    nodes = recompute_cheap_values([x for x in nodes if x not in prepared], set(outputs), layout)
    handed_on = (layout[x].base for node in nodes for x in node.inputs if x in prepared)
    plans = _preparations(list(prepared), filter(has_memory, handed_on), constants, layout)
    offered = constants + [x for plan in plans for x in plan.given[: len(plan.ports.keeps)]]

    first, *later = _fuse_parts(nodes, parts, layout, task.recomputes)
    wanted_later = _touched([group for groups in later for group in groups], layout)
    stored = dict.fromkeys(layout[x].base for group in first for x in group.stored)
    saved = [x for x in stored if x in wanted_later and x not in parts[0].outputs]
    plans.append(parts[0].plan(first, layout, offered, saved))
    offered = [*parts[0].inputs, *parts[0].outputs, *saved]
    plans += [parts[1].plan(groups, layout, offered, ()) for groups in later]
    return list(map(target.gathered, plans))


def _touched(groups: Iterable[Group], layout: Layout) -> set[Tensor]:
    return {layout[x].base for group in groups for x in group.reads + group.stored}


def _preparations(
    nodes: list[Tensor], results: Iterable[Tensor], constants: Sequence[Tensor], layout: Layout
) -> list[Plan]:
    """A plan for each set of `results` that share work, so a new weight redoes only its own."""
    results, plans = dict.fromkeys(results), []
    numbers = {x: number for number, x in enumerate(constants)}
    for groups in independent_sets(fuse(nodes, results, layout, {}), layout):
        stored = dict.fromkeys(layout[x].base for group in groups for x in group.stored)
        kept = [x for x in stored if x in results]
        how, sources = recipe(kept, layout)
        ports = Ports([numbers[x] for x in sources], list(map(nbytes, kept)), how)
        plans.append(Plan.of(groups, layout, kept + sources, ports, {}))
    return plans


def _fuse_parts(
    nodes: list[Tensor], parts: Sequence[_Part], layout: Layout, recomputes: bool
) -> list[list[Group]]:
    """The kernels of each part. They are fused as one graph, so two parts cost what one would."""
    first, barrier, position = parts[0], None, len(nodes)
    if len(parts) > 1:
        early = set(ancestors(first.outputs))
        nodes = sorted(nodes, key=lambda node: node not in early)
        position = len(early.intersection(nodes))
        barrier = Barrier(position, first.outputs, {*parts[1].inputs, *parts[1].outputs})
    nodes, loop_of = gather_loops(nodes)
    outputs = {y for part in parts for y in part.outputs}
    groups = fuse(nodes, outputs, layout, loop_of, barrier)
    halves = [[x for x in groups if (x.position >= position) == late] for late in (False, True)]
    halves = halves[: len(parts)]
    if recomputes:
        halves = with_recomputation(halves, layout, outputs)
    for part, own in zip(parts, halves, strict=True):
        old_inputs = {output: part.inputs[x] for output, x in part.overwrites.items()}
        delay_unsafe_overwrites(own, part.outputs, old_inputs, layout)
    return halves
