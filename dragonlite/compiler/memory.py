"""Shares memory between temporaries whose lives do not overlap."""

from __future__ import annotations

import bisect
from collections.abc import Container, Sequence

from dragonlite.compiler.fusion import Group, stages
from dragonlite.compiler.layout import Layout
from dragonlite.graph.sizes import Dim, example
from dragonlite.graph.tensor import Tensor


def nbytes(node: Tensor) -> Dim:
    return node.size * node.dtype.itemsize


def share_slots(
    groups: Sequence[Group], layout: Layout, external: Container[Tensor]
) -> list[list[Tensor]]:
    """Lists of temporaries that take turns in one slot.

    The sharing holds for every size, so binding only has to find each slot's largest member.
    """
    # Everything that a loop touches lives through all of it.
    steps = [
        step
        for loop, run in stages(groups)
        for step in ([run] if loop else [[group] for group in run])
    ]
    written = [dict.fromkeys(layout[x].base for g in step for x in g.stored) for step in steps]
    touched = [
        dict.fromkeys(layout[x].base for g in step for x in g.stored + g.reads) for step in steps
    ]
    last_use = {base: number for number, bases in enumerate(touched) for base in bases}

    slots: list[list[Tensor]] = []
    capacity: list[int] = []
    free: list[int] = []  # by capacity, and then in the order of release
    slot_of: dict[Tensor, int] = {}
    for number, bases in enumerate(written):
        for base in bases:
            if base in external or base in slot_of:
                continue
            need = example(nbytes(base))
            if not free:
                free.append(len(slots))
                slots.append([])
                capacity.append(0)
            # The smallest slot that fits, or else the largest; of equals, the one still in cache.
            fitting = min(bisect.bisect_left(free, need, key=capacity.__getitem__), len(free) - 1)
            end = bisect.bisect_right(free, capacity[free[fitting]], key=capacity.__getitem__)
            slot = free.pop(end - 1)
            slots[slot].append(base)
            capacity[slot] = max(capacity[slot], need)
            slot_of[base] = slot
        for base in touched[number]:
            if base in slot_of and last_use[base] == number:
                bisect.insort(free, slot_of[base], key=capacity.__getitem__)
    return slots
