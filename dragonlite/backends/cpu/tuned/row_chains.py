"""Runs a fold, and the groups that follow it within the same rows, in one kernel.

A softmax or a normalisation goes over its input several times. A task takes a band of *rows*, which
are the outer axes that nothing reduces, and makes all those passes while the band is in the cache.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.chains import Chain
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.layout import View
from dragonlite.compiler.plan import Plan
from dragonlite.core.sizes import Dim, Shape, ceil_div, clamp, example, larger, product
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, fold_of
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.skeletons import emit_rows
from dragonlite.kernels.trace import statistics
from dragonlite.kernels.values import least

# The elements of a band that suit the first-level cache, and of a row that suits the second.
_BAND, _LONGEST_ROW = 2048, 1 << 17
_MOST_LINKS = 12


@dataclass(eq=False)
class RowChain(Chain):
    """Groups that share their rows, as one kernel. What is not `stored` is in scratch memory."""

    axes: tuple[int, ...] = ()

    def axes_in(self, shape: Shape) -> list[int]:
        """The row axes of a tensor or a group. A fold's shares add an axis before them."""
        return [axis + len(shape) - len(self.links[0].shape) for axis in self.axes]

    @property
    def rows(self) -> Dim:
        return product(self.links[0].shape[axis] for axis in self.axes)

    def row_size(self, shape: Shape) -> Dim:
        return product(dim for axis, dim in enumerate(shape) if axis not in self.axes_in(shape))

    def steps(self, view: View) -> list[tuple[Dim, Dim]] | None:
        """The size and the stride of each row axis."""
        if len(view.shape) < len(self.links[0].shape):
            return None
        return [(view.shape[axis], view.strides[axis]) for axis in self.axes_in(view.shape)]

    def trace(self, plan: Plan, machine: Machine) -> Kernel:
        statistics.traced += 1
        k, width = Kernel(machine.processor), larger(self.row_size(self.links[0].shape), 1)
        band = clamp(_BAND // width, 1, ceil_div(larger(self.rows, 1), machine.threads))
        each = band * larger(machine.processor.grain // (2 * band * width), 1)
        (task,) = k.split_tasks(ceil_div(self.rows, each))
        private = [x for link in self.links for x in link.stored if x not in self.stored]
        rooms = {x: k.scratch(band * self.row_size(x.shape), x.dtype) for x in private}
        stop = least((task + 1) * each, self.rows)
        for number in k.loop(ceil_div(each, band)):
            first = least(task * each + number * band, stop)
            for link in self.links:
                body = Body(k, plan, link)
                for x in link.reads + link.stored:
                    if (base := plan.layout[x].base) in rooms:
                        # The operands keep their indices, so they start before the scratch memory.
                        skipped = first * self.row_size(base.shape)
                        body.operand(x).pointer = rooms[base] + (0 - skipped)
                emit_rows(body, self.axes_in(link.shape), first, least(first + band, stop))
        return k


def _long_axes(plan: Plan, group: Group) -> list[int]:
    return [axis for axis in group.loop_order(plan.layout) if group.shape[axis] != 1]


def _started(plan: Plan, group: Group, machine: Machine) -> RowChain | None:
    """A chain of one, if `group` reduces its innermost axis and has enough rows of a good size."""
    if not group.folds or group.sources:
        return None
    reduced, order = fold_of(group.folds[0]).reduce.axes, _long_axes(plan, group)
    if not order or order[-1] not in reduced:
        return None
    axes = order[: min(order.index(axis) for axis in reduced if axis in order)]
    chain = RowChain(group.position, group.loop, links=[group], axes=tuple(axes))
    width, rows = example(chain.row_size(group.shape)), example(chain.rows)
    enough = rows >= 2 * machine.threads or rows * width <= machine.processor.grain
    fits = axes and enough and machine.lanes <= width <= _LONGEST_ROW
    return chain if fits and _is_plain(plan, group) else None


def _is_plain(plan: Plan, group: Group) -> bool:
    """Whether it writes whole tensors that overwrite no input, and transposes nothing."""
    views = [plan.layout[x] for x in group.stored]
    if group.sources or any(not x.whole or plan.buffers[x.base] in plan.overwrites for x in views):
        return False
    touched = [plan.layout[x] for x in group.reads] + ([] if group.folds else views)
    return not any(x.lies_across(axis) for x in touched for axis in _long_axes(plan, group)[-1:])


def _can_follow(plan: Plan, chain: RowChain, group: Group) -> bool:
    """Whether `group` has the chain's rows, and reads what the chain wrote only in its own."""
    head = chain.links[0].shape
    if len(chain.links) == _MOST_LINKS or group.loop is not chain.loop:
        return False
    if len(group.shape) - len(head) not in (0, 1) or not _is_plain(plan, group):
        return False
    axes = chain.axes_in(group.shape)
    reduced = fold_of(group.folds[0]).reduce.axes if group.folds else ()
    if [group.shape[axis] for axis in axes] != [head[axis] for axis in chain.axes]:
        return False
    outermost = [axis for axis in _long_axes(plan, group) if axis >= len(group.shape) - len(head)]
    if outermost[: len(axes)] != axes or set(axes) & set(reduced):
        return False
    views = (plan.layout[x] for link in chain.links for x in link.stored)
    written = {view.base: (view.offset, chain.steps(view)) for view in views}
    reads = [view for x in group.reads if (view := plan.layout[x]).base in written]
    return bool(reads) and all((x.offset, chain.steps(x)) == written[x.base] for x in reads)


def _finished(plan: Plan, chain: RowChain, readers: Counter[Tensor]) -> Group:
    if len(chain.links) == 1:
        return chain.links[0]
    inside = Counter(plan.layout[x].base for link in chain.links for x in link.reads)

    def is_private(x: Tensor) -> bool:
        view, axes = plan.layout[x], chain.axes_in(x.shape)
        by_rows = view.is_dense([*axes, *(axis for axis in view.order if axis not in axes)])
        unshared = x in plan.arena.tensors and view.base is x and readers[x] == inside[x]
        return by_rows and unshared

    chain.nodes = [x for link in chain.links for x in link.nodes]
    chain.stored = [x for link in chain.links for x in link.stored if not is_private(x)]
    return chain


def gather_rows(plan: Plan, machine: Machine) -> Plan:
    """`plan`, with each run of groups that share their rows as one `RowChain`."""
    readers = Counter(plan.layout[x].base for group in plan.groups for x in group.reads)
    runs: list[Group] = []
    for group in plan.groups:
        if runs and isinstance(last := runs[-1], RowChain) and _can_follow(plan, last, group):
            last.links.append(group)
        else:
            runs.append(_started(plan, group, machine) or group)
    if len(runs) == len(plan.groups):
        return plan
    groups = [_finished(plan, x, readers) if isinstance(x, RowChain) else x for x in runs]
    return Plan.of(groups, plan.layout, plan.given, plan.ports, plan.overwrites)
