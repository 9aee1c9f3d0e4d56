"""A plan as one table of launches, which the pool runs in one native call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dragonlite.backends.cpu.run.code import Code
from dragonlite.backends.cpu.run.pool import Pool, pool
from dragonlite.base.turns import Turn
from dragonlite.core.memory import Array, Memory, Unchanging
from dragonlite.core.packing import Packing
from dragonlite.core.ports import Ports
from dragonlite.core.sizes import Dim, Sizes

if TYPE_CHECKING:
    from dragonlite.compiler.plan import Plan

WORD = 8
LAUNCH_WORDS = 3  # %Launch in pool.ll

# What a word of the table can be relative to, besides the plan's buffers. As indices, these are
# the last three of a list of addresses.
NOTHING, TABLE, CODE = -1, -2, -3


class Stretch(NamedTuple):
    """The table's words for launches that repeat together: a loop's body, or plain code once.

    A launch has a *head* (the kernel's address, where its arguments are, and its number of tasks)
    and *arguments*. Each word is `a + step * b + address of c`, where a and b are formulas of the
    sizes, held by their numbers, and c is a buffer. Both arrays have the rows a, b and c.
    """

    repeats: Dim
    heads: Array
    arguments: Array


class Table(NamedTuple):
    """A plan's launches for any sizes."""

    formulas: list[Dim]
    stretches: list[Stretch]
    #: How many of the buffers the caller gives. The others are in the arena.
    given: int
    arena: Packing
    #: The bytes that kernels need for each thread.
    scratch: list[Dim]


class CpuProgram(NamedTuple):
    table: Table
    code: Code
    ports: Ports
    threads: int
    plan: Plan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuProgram, self[:-1]

    def bind(self, sizes: Sizes) -> BoundProgram:
        return BoundProgram(self, sizes)


def _unrolled(words: Array, values: Array, repeats: int) -> Array:
    """`words` evaluated for each repeat, as two rows: each word's value, and its base's number."""
    numbers = values[words[0]] + np.arange(repeats)[:, None] * values[words[1]]
    return np.stack([numbers.ravel(), np.tile(words[2], repeats)])


class BoundProgram:
    """A program for fixed sizes: a table of all launches' heads, unrolled, then their arguments.

    The caller's buffers and the arena can move between runs. So each word is kept as an offset and
    the number of its base, and the table is filled again whenever a base has moved.
    """

    def __init__(self, program: CpuProgram, sizes: Sizes):
        self._threads, self._code, table = program.threads, program.code, program.table
        values = np.array([sizes(formula) for formula in table.formulas], np.int64)
        heads = [_unrolled(s.heads, values, sizes(s.repeats)) for s in table.stretches]
        arguments = [_unrolled(s.arguments, values, sizes(s.repeats)) for s in table.stretches]
        start = sum(words.shape[1] for words in heads)
        self._count = start // LAUNCH_WORDS
        for head, words in zip(heads, arguments, strict=True):
            head[0, 1::LAUNCH_WORDS] += WORD * start  # where this stage's arguments begin
            start += words.shape[1]
        numbers, buffers = np.hstack([np.empty((2, 0), np.int64), *heads, *arguments])
        #: Whether any launch has tasks for several threads.
        self.is_shared = bool((numbers[2 : LAUNCH_WORDS * self._count : LAUNCH_WORDS] > 1).any())
        self._table = np.empty_like(numbers)
        self._heads: Array = self._table[: LAUNCH_WORDS * self._count]
        self._table_address = self._table.ctypes.data

        # The bases are the caller's buffers, then the arena, then address 0.
        *slots, self.arena_bytes = table.arena.offsets(sizes)
        given, fixed = table.given, [self._code.address, self._table_address, 0]
        self._offsets = numbers + np.array([*[0] * given, *slots, *fixed])[buffers]
        bases = [*range(given), *[given] * len(slots), *[given + 1] * len(fixed)]
        self._bases = np.array(bases)[buffers]
        self.scratch_stride = max(map(sizes, table.scratch), default=0)
        #: The bases that the table was last filled for.
        self._filled: tuple[list[int], list[int], int] | None = None
        self._turn = Turn()

    def __call__(
        self, inputs: Sequence[Memory], outputs: Sequence[Memory], taken: Unchanging
    ) -> None:
        workers = pool(self._threads)
        with self._turn.lock, workers.turn:
            held = workers.arena(self.arena_bytes + self._threads * self.scratch_stride, self)
            arena = held.host_address(True)
            self.fill(inputs, outputs, taken, arena)
            self._launch(workers, 0, self._count, arena)

    def fill(
        self, inputs: Sequence[Memory], outputs: Sequence[Memory], taken: Unchanging, arena: int
    ) -> Array:
        """Point the table at these buffers, and give the heads of its launches."""
        addresses = [memory.host_address(False) for memory in inputs]
        for memory in outputs:
            addresses.append(memory.host_address(True))
        bases = addresses, taken.host_addresses, arena
        if bases != self._filled:
            self._filled = None  # in case of Ctrl-C
            moved = np.array([*addresses, *taken.host_addresses, arena, 0])
            np.add(self._offsets, moved[self._bases], out=self._table)
            self._filled = bases
        return self._heads

    def _launch(self, workers: Pool, first: int, count: int, arena: int) -> None:
        table = self._table_address + first * LAUNCH_WORDS * WORD
        workers.run(table, count, arena + self.arena_bytes, self.scratch_stride, self.is_shared)
