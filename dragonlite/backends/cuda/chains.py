"""Which groups can follow each other within one launch.

Blocks cannot wait for each other, so a launch is divided into *rows*, each with threads of its own.
The row of a fold (a reduction) is the terms of one result; that of a map is one element. A *chain*
is a group, its *head*, and later groups that touch the chain's memory only within the same row: a
softmax, a normalisation, a recurrent cell.

A long row is cut into *shares*, each reduced by a block of its own. The last block to finish its
share then runs the rest of the chain for that row.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dragonlite.compiler.fusion import Group
from dragonlite.compiler.plan import Plan
from dragonlite.core.sizes import Dim, example, product
from dragonlite.graph.primitives.views import Pad
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import fold_of

# Every tensor is an argument, and takes registers.
_MOST_TENSORS = 48


def _reduced_axes(group: Group) -> tuple[int, ...]:
    return fold_of(group.folds[0]).reduce.axes if group.folds else ()


def shares_of(group: Group) -> Dim:
    """How many shares each row of the group is cut into."""
    return fold_of(group.folds[0]).parts if group.folds else 1


def row_axes(head: Group, group: Group) -> list[int]:
    """The axes of `group` that would number the rows of the chain that `head` starts."""
    reduced = _reduced_axes(head if group.shape == head.shape and not group.folds else group)
    return [axis for axis, dim in enumerate(group.shape) if dim != 1 and axis not in reduced]


def row_length(head: Group, group: Group) -> Dim:
    """How many elements `group` has in each row of the chain that `head` starts."""
    rows = row_axes(head, group)
    return product(dim for axis, dim in enumerate(group.shape) if axis not in rows)


class _Footprint(NamedTuple):
    """The elements of a tensor that one row touches."""

    offset: Dim
    row_strides: list[Dim]
    #: The size and the stride of each axis within the row.
    within: set[tuple[Dim, Dim]]

    def covers(self, other: _Footprint) -> bool:
        return self[:2] == other[:2] and self.within >= other.within


class ChainRules:
    """The rules for joining the groups of one plan."""

    def __init__(self, plan: Plan):
        self._layout = plan.layout
        #: An output that overwrites an input has that input's number.
        self._given: dict[Tensor, Hashable] = {
            x: plan.overwrites.get(number, number) for number, x in enumerate(plan.given)
        }

    def _memory(self, x: Tensor, group: Group) -> Hashable:
        view = self._layout[x]
        if group.loop and view.slot is not None:
            return view.base, group.loop.led(view.slot)
        return self._given.get(view.base, view.base)

    def memories(self, tensors: Sequence[Tensor], group: Group) -> list[Hashable]:
        """A key for where `group` finds each of `tensors`. Different keys never overlap."""
        return [self._memory(x, group) for x in tensors if self._layout[x].in_memory]

    def accesses(self, groups: Sequence[Group]) -> tuple[set[Hashable], set[Hashable]]:
        """The keys of the memories that `groups` read, and of those that they write."""
        reads = {key for x in groups for key in self.memories(x.reads, x)}
        return reads, {key for x in groups for key in self.memories(x.stored, x)}

    def _footprint(self, x: Tensor, head: Group, group: Group) -> _Footprint | None:
        """What one row of `group` touches of `x`, or None if it may read any element."""
        if any(x in source.inputs for source in group.sources):
            return None
        view, is_result = self._layout[x], x in group.folds
        # A fold's result has an axis of shares before the group's own axes.
        rows = [axis + is_result for axis in row_axes(head, group)]
        within = (axis for axis in view.long_axes if axis not in rows and view.strides[axis] != 0)
        return _Footprint(
            group.loop.led(view.offset) if group.loop else view.offset,
            [view.strides[axis] for axis in rows],
            {(view.shape[axis], view.strides[axis]) for axis in within},
        )

    def _stays_in_row(self, head: Group, writer: Group, other: Group) -> bool:
        """Whether `other` touches what `writer` stores only in the row that stores it."""
        for y, x in itertools.product(writer.stored, other.reads + other.stored):
            if self._memory(x, other) == self._memory(y, writer):
                written, seen = self._footprint(y, head, writer), self._footprint(x, head, other)
                if not (written and seen and written.covers(seen)):
                    return False
        return True

    def _have_room(self, *groups: Group) -> bool:
        touched = {self._layout[x].base for group in groups for x in group.reads + group.stored}
        return len(touched) <= _MOST_TENSORS

    def can_extend(self, chain: Sequence[Group], group: Group) -> bool:
        """Whether the threads of each row of `chain` can go on to run that row of `group`."""
        head = chain[0]
        rows, own = ([x.shape[axis] for axis in row_axes(head, x)] for x in (head, group))
        length, shares = row_length(head, group), shares_of(head)
        if shares != 1:  # only the last block runs the rest, so that must be short
            is_short = length in (1, shares)
        else:
            is_short = example(length) <= example(row_length(head, head))
        return (
            own == rows
            and is_short
            and shares_of(group) == 1
            and all(isinstance(x.op, Pad) for member in (head, group) for x in member.sources)
            and self._have_room(*chain, group)
            and all(
                self._stays_in_row(head, member, group) and self._stays_in_row(head, group, member)
                for member in chain
            )
        )

    def _walk_alike(self, first: Group, fold: Group) -> bool:
        """Whether one nest of loops can serve both groups."""
        return (
            (first.loop, first.shape, first.sources) == (fold.loop, fold.shape, [])
            and first.loop_order(self._layout) == fold.loop_order(self._layout)
            and self._have_room(first, fold)
        )

    def can_fold_while_storing(self, chain: Sequence[Group], fold: Group) -> bool:
        """Whether the chain is one map, and `fold` can take its values from registers."""
        first = chain[0]
        if len(chain) > 1 or first.folds or not (fold.folds and self._walk_alike(first, fold)):
            return False
        loaded = self.memories([x for x in fold.reads if x not in first.nodes], fold)
        # Nothing orders the threads of the joined loop, so neither may store what the other loads.
        reads, writes = self.accesses([first])
        results = self.memories(fold.stored, fold)
        return writes.isdisjoint(loaded) and (reads | writes).isdisjoint(results)

    def can_fold_together(self, chain: Sequence[Group], fold: Group) -> bool:
        """Whether `fold`, which does not depend on the chain, can share its first fold's loads."""
        first = chain[0]
        return (
            bool(first.folds and fold.folds)
            and (_reduced_axes(first), shares_of(first)) == (_reduced_axes(fold), shares_of(fold))
            and not set(first.reads).isdisjoint(fold.reads)
            and self._walk_alike(first, fold)
            and self._have_room(*chain, fold)
        )
