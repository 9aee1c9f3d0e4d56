"""The instructions that tracing a kernel records, and that the back ends print."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dragonlite.core.dtypes import DType


@dataclass(eq=False, slots=True)
class Instruction:
    """One operation. A pointer has the dtype of its elements; a statement has any.

    Values: constant, parameter, task, scratch, index (of a loop); add, sub, mul, div, quot, rem,
    neg, and, or, xor, shl, shr, lt, le, eq, ne, select, fma, call, cast, bitcast; offset, load;
    variable, get. For vectors: splat, ramp, mask, pack, lane, any, shuffle, gather, intrinsic.
    Statements: store, scatter, prefetch, set, loop, when.
    Between the threads of a GPU's block: shared, exchange, and the statement barrier.
    Between its blocks: arrive.
    """

    op: str
    args: tuple[Instruction, ...]
    dtype: DType
    block: Block
    vector: bool = False
    pointer: bool = False
    #: A constant's value, a function's name, a lane, a shuffle's pattern or a body.
    detail: Any = None


class Intrinsic(NamedTuple):
    """An LLVM intrinsic whose last two arguments are registers full of `element`s."""

    name: str
    element: str


@dataclass(eq=False, slots=True)
class Block:
    """The body of a kernel, a loop or a `when`. `depth` counts the blocks around it."""

    depth: int
    instructions: list[Instruction] = field(default_factory=list)


_STATEMENTS = frozenset({"store", "scatter", "prefetch", "set", "loop", "when", "barrier"})


def _flattened(block: Block) -> Iterator[Instruction]:
    for instruction in block.instructions:
        yield instruction
        if isinstance(instruction.detail, Block):
            yield from _flattened(instruction.detail)


def live_instructions(root: Block) -> set[Instruction]:
    """The statements, and the instructions that they depend on. The rest is dead code."""
    live: set[Instruction] = set()
    for instruction in reversed(list(_flattened(root))):
        if instruction.op in _STATEMENTS or instruction in live:
            live.add(instruction)
            live.update(instruction.args)
    return live
