"""The passes, in order: simplify, lower, lay out, set steady work aside, fuse, plan memory."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from dragonlite.compiler.fusion import Group, fuse, is_computed, takes_registers
from dragonlite.compiler.layout import Layout, View
from dragonlite.compiler.loops import gather_loops, opening_scans
from dragonlite.compiler.lowered import Copy
from dragonlite.compiler.memory import Arena, plan_arena
from dragonlite.compiler.recompute import recompute_cheap_values
from dragonlite.compiler.rewrite import Rule, rewrite
from dragonlite.compiler.simplify import EXPANSIONS, SIMPLIFICATIONS
from dragonlite.compiler.steady import independent_sets, mark_steady, worth_preparing
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors


class Target(Protocol):
    @property
    def lowerings(self) -> Sequence[Rule]:
        """Rewrites that choose the processor's kernels and the layouts they need."""


@dataclass(frozen=True)
class Task:
    """What to compile. `inputs` may be any tensors: the graph is cut there."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    #: For each output that is given the same memory as an input, that input's position.
    overwrites: Mapping[int, int]
    #: The positions of the inputs that seldom change, such as a deployed net's weights.
    steady: Collection[int] = ()

    @property
    def first_steady(self) -> int:
        """The position from which all the inputs are steady."""
        return 1 + max(set(range(len(self.inputs))).difference(self.steady), default=-1)


@dataclass(frozen=True)
class Preparation:
    """So many groups, which need to run only after one of these inputs has changed."""

    groups: int
    inputs: list[int]


@dataclass(frozen=True)
class Plan:
    """Kernels in order, and a home for every tensor that they read or write.

    Homes are numbered: the inputs, the outputs, the constants, then the arena's tensors.
    `preparations` cover the first groups. Their results are the first `lasting` in the arena.
    """

    groups: list[Group]
    layout: Layout
    homes: dict[Tensor, int]
    constants: list[Tensor]
    arena: Arena
    preparations: list[Preparation]
    lasting: int
    first_steady: int


def make_plan(
    task: Task, target: Target, simplify: Sequence[Rule] = SIMPLIFICATIONS, prepare: bool = False
) -> Plan:
    """With `prepare`, the caller promises to keep the lasting tensors from run to run."""
    inputs = [Tensor.leaf(x.shape, x.dtype) for x in task.inputs]
    mark_steady(inputs[position] for position in task.steady if prepare)
    outputs = rewrite(
        task.outputs,
        [opening_scans(task.outputs, set(task.inputs)), *EXPANSIONS, *simplify],
        dict(zip(task.inputs, inputs, strict=True)),
    )
    outputs = rewrite(outputs, target.lowerings, {})
    layout = Layout()
    outputs = layout.apply(outputs)
    nodes, bases = _give_outputs_memory(outputs, layout)
    given = {x: position for position, x in enumerate(inputs)}
    constants = [node for node in nodes if node.op is None and node not in given]

    early = dict.fromkeys(worth_preparing(nodes, set(bases), layout) if prepare else ())
    nodes = recompute_cheap_values([x for x in nodes if x not in early], set(bases), layout)
    handed_on = (layout[x].base for node in nodes for x in node.inputs if x in early)
    lasting = dict.fromkeys(filter(is_computed, handed_on))
    prepared = independent_sets(fuse(list(early), lasting, layout, {}), layout)
    nodes, loop_of = gather_loops(nodes)
    groups = fuse(nodes, set(bases), layout, loop_of)
    _delay_unsafe_overwrites(
        groups, bases, {o: inputs[i] for o, i in task.overwrites.items()}, layout
    )

    groups = [*itertools.chain(*prepared), *groups]
    homes = {node: home for home, node in enumerate(inputs + bases + constants)}
    arena = plan_arena(groups, layout, homes, lasting)
    homes |= {node: home for home, node in enumerate(arena.tensors, len(homes))}
    preparations = []
    for members in prepared:
        read = {layout[x].base for group in members for x in group.reads}
        preparations.append(Preparation(len(members), [given[x] for x in read if x in given]))
    return Plan(
        groups, layout, homes, constants, arena, preparations, len(lasting), task.first_steady
    )


def _row_major_copy(x: Tensor, layout: Layout) -> Tensor:
    with origin_scope(x.origin):
        copy = Copy()(x)
    layout[copy] = View.dense(copy)
    return copy


def _give_outputs_memory(
    outputs: Sequence[Tensor], layout: Layout
) -> tuple[list[Tensor], list[Tensor]]:
    """All nodes in order, and for each output the node that is stored in its memory."""
    bases: dict[Tensor, None] = {}
    copies: dict[Tensor, list[Tensor]] = {}
    for output in outputs:
        view = layout[output]
        base = view.base
        made_here = is_computed(base) or isinstance(base.op, Concat)
        if not (made_here and view.whole and view.is_dense(range(output.ndim))) or base in bases:
            base = _row_major_copy(output, layout)
            copies.setdefault(output, []).append(base)
        bases[base] = None
    return [x for node in ancestors(outputs) for x in (node, *copies.get(node, ()))], list(bases)


def _delay_unsafe_overwrites(
    groups: list[Group], bases: list[Tensor], victims: Mapping[int, Tensor], layout: Layout
) -> None:
    """Send an output through a temporary if its memory's old contents are still wanted."""
    first_writer = {layout[x].base: group for group in reversed(groups) for x in group.stored}
    last_reader = {layout[x].base: group for group in groups for x in group.reads}
    for output, victim in victims.items():
        base = bases[output]
        writer, reader = first_writer[base], last_reader.get(victim)
        if reader is None or reader.position < writer.position:
            continue
        if reader is not writer or not _reads_where_it_writes(writer, victim, base, layout):
            bases[output] = copy = _row_major_copy(base, layout)
            # The same bytes in the same order, whatever shape and layout `base` has.
            layout[copy] = View(copy, base.shape, layout[base].strides)
            groups.append(Group(groups[-1].position + 1, None, [copy], [copy]))


def _reads_where_it_writes(group: Group, victim: Tensor, base: Tensor, layout: Layout) -> bool:
    if group.folds or base not in group.stored:
        return False
    written = layout[base]
    return all(
        takes_registers(node)
        and layout[x].whole
        and all(layout[x].strides[axis] == written.strides[axis] for axis in written.long_axes)
        for node in group.nodes
        for x in node.inputs
        if x not in group.nodes and layout[x].base is victim
    )
