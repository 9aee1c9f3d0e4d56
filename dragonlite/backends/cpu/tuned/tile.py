"""The micro-kernel under every product: a few rows by a few vectors, held in registers.

Each step broadcasts one number for each row and loads one line of a *panel*, a packed block of
the other factor that is as wide as the tile. In a narrow precision those numbers are words of
several terms, and only the instruction differs (`dots.py`).
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from dragonlite.backends.cpu.dots import FMA, Dot
from dragonlite.backends.cpu.machine import Machine
from dragonlite.compiler.lowered import arranged
from dragonlite.core.sizes import Dim, Size, ceil_div, example, round_up
from dragonlite.graph.primitives.views import Pad
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.language import Kernel, LocalVariable, Pointer
from dragonlite.kernels.values import Index, Value, least, select

#: Floats in a cache line.
LINE = 16
# Each row needs a general register for its pointer.
_LEAST_ROWS, _MAX_ROWS = 4, 8
_MAX_VECTORS = 4
# Two FMA units with a latency of four need eight independent sums, and one to spare.
_SUMS_IN_FLIGHT = 9
# A last panel that is not full costs padding, and loops of unknown length.
_RAGGED = 1.1

Sums = list[list[Value]]
#: From a step of a tile to an address to prefetch, if there is one.
Ahead = Callable[[Index, Index], Pointer | None]


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    dot: Dot

    @classmethod
    def choose(
        cls,
        machine: Machine,
        columns: Dim,
        rows: Dim | None = None,
        panels: int = 1,
        dot: Dot = FMA,
        trims: bool = False,
    ) -> Tile:
        """The tile that covers the result in the fewest cycles, with so many panels if it can.

        A kernel that `trims` runs a last panel that is not full on a `narrower` tile.
        """
        widest = min(max(math.ceil(example(columns) / machine.lanes) // panels, 1), _MAX_VECTORS)
        tiles = [
            cls(height, vectors, machine.lanes, dot)
            for vectors in range(1, 1 + (widest if panels > 1 else _MAX_VECTORS))
            for height in range(_MAX_ROWS, 0, -dot.side)
            if (height + dot.side) * vectors + dot.adds_apart < machine.registers
        ]
        height = example(math.lcm(*range(1, _MAX_ROWS + 1)) if rows is None else rows)
        if isinstance(rows, Size):  # the first size seen is a hint, and later ones may be larger
            tiles = [tile for tile in tiles if tile.rows >= _LEAST_ROWS]
        sizes = max(height, 1), max(example(columns), 1)
        return min(tiles, key=lambda tile: tile.cycles(*sizes, trims))

    def cycles(self, rows: int, columns: int, trims: bool = False) -> float:
        """The estimated cycles for one step of the sum, over a result of this size.

        Loads overlap with arithmetic, but not perfectly.
        """
        if trims and (rest := columns % self.width):
            last = self.narrower(rest)
            return self.cycles(rows, columns - rest, trims) + last.cycles(rows, last.width, trims)
        products, loads = self.rows * self.vectors, self.rows + self.vectors
        each = max(products, loads, _SUMS_IN_FLIGHT) / 2 + loads / 16
        each *= _RAGGED if columns > self.width and columns % self.width else 1
        return math.ceil(rows / self.rows) * math.ceil(columns / self.width) * each

    def narrower(self, columns: int) -> Tile:
        """This tile with only the vectors that `columns` columns need."""
        return replace(self, vectors=math.ceil(columns / self.lanes))

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def panels(self, columns: Dim) -> Dim:
        return ceil_div(columns, self.width)

    def columns_in(self, panel: Index, columns: Dim) -> Index:
        if round_up(columns, self.width) == columns:
            return self.width
        return least(columns - panel * self.width, self.width)

    def multiply(
        self,
        k: Kernel,
        rows: Sequence[Pointer],
        panel: Pointer,
        steps: Iterable[tuple[Index, Index]],
        start: Pointer | None = None,
        ahead: Sequence[Ahead] = (),
        pitch: int | None = None,
    ) -> Sums:
        """The sums over `steps` (offset in each row, line of the panel), plus those at `start`.

        Each step also asks for a cache line from each of `ahead`, for later work to find.
        The panel's lines are `pitch` apart, if that is not the tile's width.
        """
        zero = k.value(0, self.dot.total).spread()
        sums = [[k.variable(zero) for _ in range(self.vectors)] for _ in range(self.rows)]
        side = self.dot.side
        for offset, number in steps:
            line = self.line(k, panel + number * (pitch or self.width), 0)
            for fetch in ahead:
                if address := fetch(offset, number):
                    address.prefetch()
            for top in range(0, self.rows, side):
                factors = [row[offset] for row in rows[top : top + side]]
                self._accumulate(k, factors, line, sums[top : top + side])
        found = [[total.get() for total in totals] for totals in sums]
        if side == 2:
            found = _rows_of_squares(k, found)
        # Added last, so that each term is rounded to a small sum, and a long one does not drift.
        if start:
            for i, line in enumerate(found):
                line[:] = map(operator.add, line, self.line(k, start, i))
        return found

    def _accumulate(
        self, k: Kernel, factors: list[Value], line: list[Value], sums: list[list[LocalVariable]]
    ) -> None:
        """One step for as many rows as the dot takes at once."""
        factor, parts = factors[0], [line]
        if self.dot.side == 2:
            # The two rows' sums hold the squares for the left and the right half of each vector.
            factor = k.pure("pack", tuple(factors), self.dot.word, True)
            parts.append([k.shuffle(vector, vector, (2, 3, 2, 3)) for vector in line])
        for vectors, totals in zip(parts, sums, strict=True):
            for vector, total in zip(vectors, totals, strict=True):
                total.set(self.dot(total.get(), factor, vector))

    def line(self, k: Kernel, block: Pointer, number: Index) -> list[Value]:
        start = block + number * self.width
        return [start[k.across(j * self.lanes)] for j in range(self.vectors)]

    def cleared_from(self, k: Kernel, column: Index, sums: Sums) -> Sums:
        """`sums` with zeros from this column on."""
        kept = [k.across(first) < column for first in range(0, self.width, self.lanes)]
        return [[select(*pair, 0) for pair in zip(kept, line, strict=True)] for line in sums]

    def clear(self, k: Kernel, block: Pointer) -> None:
        zero = k.value(0, self.dot.total).spread()
        self.store(k, block, [[zero] * self.vectors] * self.rows)

    def store(self, k: Kernel, block: Pointer, sums: Sums) -> None:
        for i, totals in enumerate(sums):
            for j, total in enumerate(totals):
                block[k.across(i * self.width + j * self.lanes)] = total

    def finish(
        self,
        k: Kernel,
        block: Pointer,
        rows: Index,
        columns: Index,
        use: Callable[[Index, Value, Value], None],
    ) -> None:
        """`use(row, column, value)` on stored sums. A loop over rows keeps the code short."""
        whole = isinstance(columns, int) and columns == self.width
        for row in k.loop(rows):
            unrolled = map(k.across, range(0, self.width, self.lanes))
            for column in unrolled if whole else k.vectors(columns):
                use(row, column, (block + row * self.width)[column])

    def packed(self, x: Tensor, axis: int, order: Sequence[int]) -> Tensor:
        """`x` in panels, with zeros to fill the last.

        `axis` becomes two, the panel and the column in it. Those and the others come in `order`.
        """
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        columns = round_up(x.shape[axis], self.width)
        if columns != x.shape[axis]:
            flat = x.reshape((*before, x.shape[axis], -1))
            x = Pad((0,) * flat.ndim, (*before, columns, flat.shape[-1]))(flat)
        return arranged(
            x.reshape((*before, columns // self.width, self.width, *after)).transpose(order)
        )


def _rows_of_squares(k: Kernel, squares: Sums) -> Sums:
    """Sums from the 2 by 2 squares that a matrix instruction gives, rearranged into rows."""
    return [
        [k.shuffle(a, b, lanes) for a, b in zip(left, right, strict=True)]
        for left, right in zip(squares[::2], squares[1::2], strict=True)
        for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def fetching(start: Pointer, pitch: Dim | None = None) -> Ahead:
    """Prefetches from `start` on: a vector further at each step, or `pitch` elements."""
    return lambda _, number: start + number * (pitch or start.kernel.processor.lanes)


def fetching_rows(start: Pointer) -> Ahead:
    """Prefetches of what a tile's row would read if it began at `start`."""
    return lambda offset, _: start + offset


def sparingly(fetch: Ahead, steps: int) -> Ahead:
    """`fetch` once in `steps` unrolled steps, where the others would ask for the same line."""
    turns = itertools.cycle(range(steps))
    return lambda offset, number: None if next(turns) else fetch(offset, number)


def steps_of(k: Kernel, count: Index, unrolled: int = 2) -> Iterable[Index]:
    """A tile's innermost loop. Unrolling hides the counting, and short loops vanish."""
    return range(count) if isinstance(count, int) and count <= 7 else k.unrolled(count, unrolled)
