"""Shares one arena between temporaries whose lives do not overlap."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from dragonlite.compiler.fusion import Group, whole_loops
from dragonlite.compiler.layout import Layout
from dragonlite.core.memory import room_for
from dragonlite.core.packing import Packing
from dragonlite.core.sizes import Dim, Sizes, example
from dragonlite.graph.tensor import Tensor


def nbytes(node: Tensor) -> Dim:
    return node.size * node.dtype.itemsize


@dataclass(frozen=True)
class Arena:
    """The temporaries of a plan, and where they lie."""

    tensors: list[Tensor]
    packing: Packing

    def offsets(self, sizes: Sizes) -> list[int]:
        return self.packing.offsets(sizes)


@dataclass(eq=False)
class _Block:
    start: int
    end: int
    #: Its live neighbours.
    below: _Block | None = None
    above: _Block | None = None
    #: The blocks that it must lie above at every size.
    supports: list[_Block] = field(default_factory=list)


class _Heap:
    """A best-fit allocator, run once at the example sizes."""

    def __init__(self) -> None:
        #: The free bytes above each live block that has any. The first block is only a floor.
        self._holes: dict[_Block, float] = {_Block(0, 0): math.inf}

    def take(self, need: int) -> _Block:
        # Of equal holes, the last one made is still in the cache.
        fitting = (block for block in reversed(self._holes) if self._holes[block] >= need)
        below = min(fitting, key=self._holes.__getitem__)
        block = _Block(below.end, below.end + need, below, below.above, [below])
        if below.above:
            below.above.below = block
            below.above.supports.append(block)
        below.above = block
        if rest := self._holes.pop(below) - need:
            self._holes[block] = rest
        return block

    def release(self, block: _Block) -> None:
        below, above = block.below, block.above
        assert below
        below.above = above
        if above:
            above.below = below
        self._holes.pop(block, None)
        self._holes.pop(below, None)
        self._holes[below] = above.start - below.end if above else math.inf


def plan_arena(groups: Sequence[Group], layout: Layout, external: Container[Tensor]) -> Arena:
    """Place every tensor that `groups` store, but for the `external` ones."""
    steps = whole_loops(groups)  # everything that a loop touches lives through all of it
    written = [dict.fromkeys(layout[x].base for g in step for x in g.stored) for step in steps]
    touched = [
        dict.fromkeys(layout[x].base for g in step for x in g.stored + g.reads) for step in steps
    ]
    last_use = {base: number for number, bases in enumerate(touched) for base in bases}

    heap = _Heap()
    blocks: dict[Tensor, _Block] = {}
    for number, bases in enumerate(written):
        for base in bases:
            if base not in external and base not in blocks:
                blocks[base] = heap.take(room_for(example(nbytes(base))))
        for base in touched[number]:
            if base in blocks and last_use[base] == number:
                heap.release(blocks[base])
    placed = dict(sorted(blocks.items(), key=lambda item: item[1].start))
    numbers = {block: number for number, block in enumerate(placed.values())}
    supports = [[numbers[x] for x in block.supports if x in numbers] for block in numbers]
    return Arena(list(placed), Packing(list(map(nbytes, placed)), supports))
