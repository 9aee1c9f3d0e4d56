"""Products of 64 x 64 tiles by a block of threads, through its shared memory.

The threads form a square of 16 x 16, and each holds 4 x 4 elements of a tile in registers. So it
makes 16 multiplications for every two vectors that it loads.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from dragonlite.backends.cuda.alignment import LANES
from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.core.dtypes import FLOAT32
from dragonlite.kernels.language import Kernel, LocalVariable, Pointer
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.teams import across_threads
from dragonlite.kernels.values import Index, Value, fma, ramp, unravel

SIDE = 64
_THREADS_ACROSS = SIDE // LANES
# How many terms of each product are in shared memory at a time.
_DEPTH = 16
# From one line of shared memory to the next. The spare vector spreads a column over the banks.
_PITCH = SIDE + LANES

#: A thread's 4 x 4 elements of a tile, row by row.
Fragment: TypeAlias = list[list[Value]]
Sums: TypeAlias = list[list[LocalVariable]]


class Submatrix(NamedTuple):
    """One matrix of a stack, from a row and a column on. Beyond its edges it holds zeros."""

    stack: Operand
    matrix: Sequence[Index]
    top: Index
    left: Index

    def load(self, k: Kernel, down: Index, across: Index) -> Value:
        row, column = k.value(self.top + down), k.value(self.left + across)
        element = k.variable(k.value(0, FLOAT32))
        with k.when((row < self.stack.shape[-2]) & (column < self.stack.shape[-1])):
            element.set(self.stack[[*self.matrix, row, column]])
        return element.get()


class Tiles:
    """The products of one block. All its threads must call each method together."""

    def __init__(self, k: Kernel, thread: Value):
        self._k, self._thread = k, thread
        self._top, self._left = (x * LANES for x in unravel(thread, [_THREADS_ACROSS] * 2))
        #: Where this thread's elements lie in a tile.
        self.rows, self.columns = ([x + i for i in range(LANES)] for x in (self._top, self._left))
        # The two factors, with a line for each term.
        self._first, self._second = k.shared(SIDE * _PITCH), k.shared(_DEPTH * _PITCH)

    def zeros(self) -> Sums:
        k = self._k
        return [[k.variable(k.value(0, FLOAT32)) for _ in self.columns] for _ in self.rows]

    def along_rows(
        self, values: Sequence[Value], combine: Callable[[Value, Value], Value]
    ) -> list[Value]:
        """`values`, one for each of the thread's rows, combined over all threads of each row."""
        return across_threads(
            self._k, values, lambda a, b: list(map(combine, a, b)), _THREADS_ACROSS
        )

    def _places(self, height: int, width: int) -> Iterator[tuple[Value, Value]]:
        """This thread's share of a box, in which neighbouring threads take neighbouring columns."""
        row, column = unravel(self._thread, [height, width])
        return ((row + more, column) for more in range(0, height, BLOCK_THREADS // width))

    def _multiply(self, sums: Sums, first: Pointer) -> None:
        """Add the terms that are in shared memory, once all threads have stored theirs."""
        k = self._k
        k.barrier()
        for term in k.loop(_DEPTH):
            down = first[ramp(k, self._top + term * _PITCH, 1)]
            across = self._second[ramp(k, self._left + term * _PITCH, 1)]
            for i, j in itertools.product(range(LANES), repeat=2):
                sums[i][j].set(fma(k.lane(down, i), k.lane(across, j), sums[i][j].get()))
        k.barrier()

    def row_products(self, a: Submatrix, b: Submatrix) -> Fragment:
        """The tile a @ b.T, over the whole width of both."""
        k, sums = self._k, self.zeros()
        for start in k.loop(0, a.stack.shape[-1], _DEPTH):
            for row, term in self._places(SIDE, _DEPTH):
                self._first[term * _PITCH + row] = a.load(k, row, term + start)
                self._second[term * _PITCH + row] = b.load(k, row, term + start)
            self._multiply(sums, self._first)
        return [[total.get() for total in line] for line in sums]

    def add_product(self, sums: Sums, a: Fragment, b: Submatrix) -> None:
        """Add the tile a @ b to `sums`."""
        k = self._k
        for column, values in zip(self.columns, zip(*a, strict=True), strict=True):
            vector = k.pure("pack", values, FLOAT32, True)
            self._first[ramp(k, column * _PITCH + self._top, 1)] = vector
        for start in k.loop(0, SIDE, _DEPTH):
            for term, column in self._places(_DEPTH, SIDE):
                self._second[term * _PITCH + column] = b.load(k, term + start, column)
            self._multiply(sums, self._first + start * _PITCH)
