"""Products with a few rows or columns. They read the large factor once, in place and in order."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from dragonlite.backends.cpu.dots import FMA
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.factors import dot_for
from dragonlite.backends.cpu.tuned.sums import runs_of_sum, summed_parts
from dragonlite.compiler.constants import is_constant
from dragonlite.compiler.lowered import InMemory, Reused, arranged
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Dim, ceil_div, example, larger, product, round_up
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.primitives.views import Transpose
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.lowering import MOST_TERMS
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.skeletons import across_lanes
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, fma, least, select

# So few rows do not repay transposing the other factor, or packing it.
_FEW_TO_TRANSPOSE, _FEW_TO_PACK = 12, 4
# The rows of the large factor that are read side by side, and the most columns of them in a task.
_STREAMS, _COLUMNS = 8, 2048


@dataclass(frozen=True)
class _InParts(Tiled):
    """A product that may split its depth into `parts`, whose sums are stacked on a first axis."""

    parts: Dim

    def _spec(self, *shape: Dim) -> Spec:
        return Spec(shape if self.parts == 1 else (self.parts, *shape), FLOAT32)

    def _share(self, part: Index, depth: Dim) -> tuple[Index, Index]:
        """The start and the length of a part's terms."""
        if self.parts == 1:
            return 0, depth
        each = ceil_div(depth, self.parts)
        start = least(part * each, depth)
        return start, least(depth - start, each)

    def _place(self, part: Index, *index: Index) -> Place:
        return dict(enumerate(index if self.parts == 1 else (part, *index)))

    def summed(self, a: Tensor, b: Tensor) -> Tensor:
        return self(a, b) if self.parts == 1 else summed_parts(self(a, b))


@dataclass(frozen=True)
class DotProducts(_InParts):
    """a @ b.T with vectors along the depth."""

    #: The rows of `a` and of `b` in a tile.
    tall: int
    wide: int

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return self._spec(a.shape[0], b.shape[0])

    def emit(self, body: Body, a: Operand, b: Operand) -> None:
        k, tall, wide, (height, width) = body.k, self.tall, self.wide, body.shape[-2:]
        each = math.lcm(wide, k.processor.lanes)
        part, panel = k.split_tasks(self.parts, ceil_div(width, each))
        first, block = panel * each, k.scratch(tall * each)
        columns, (origin, depth) = least(width - first, each), self._share(part, b.shape[1])
        for top in k.loop(0, height, tall):
            rows = [least(top + i, height - 1) for i in range(tall)]
            for left in k.loop(0, columns, wide):
                others = [least(first + left + j, width - 1) for j in range(wide)]
                for start, count in runs_of_sum(k, depth, k.processor.lanes):
                    zero = k.value(0, FLOAT32).spread()
                    sums = [[k.variable(zero) for _ in others] for _ in rows]
                    for step in k.vectors(count):
                        line = [b[other, step + (origin + start)] for other in others]
                        for row, totals in zip(rows, sums, strict=True):
                            factor = a[row, step + (origin + start)]
                            for vector, total in zip(line, totals, strict=True):
                                total.set(fma(vector, factor, total.get()))
                    for i, totals in enumerate(sums):
                        for j, total in enumerate(totals):
                            place = left + (i * each + j)
                            found = across_lanes(k, total.get(), operator.add)
                            if isinstance(start, Value):
                                found = found + select(start > 0, block[place], 0)
                            block[place] = found
            for down in k.loop(least(height - top, tall)):
                for column in k.vectors(columns):
                    at = self._place(part, top + down, column + first)
                    body.run(at, (block + down * each)[column])


@dataclass(frozen=True)
class CombinedRows(_InParts):
    """a @ b, for stacks too, as sums of the rows of `b`, several of which it reads side by side."""

    #: The rows of `a` that are taken at once.
    tall: int
    tasks: int

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return self._spec(*a.shape[:-1], b.shape[-1])

    def emit(self, body: Body, a: Operand, b: Operand) -> None:
        k, stack, (height, width) = body.k, a.shape[:-2], body.shape[-2:]
        pieces = ceil_div(self.tasks, larger(self.parts * product(stack), 1))
        pieces = larger(pieces, ceil_div(width, _COLUMNS))
        each = round_up(larger(ceil_div(width, pieces), 1), 4 * k.processor.lanes)
        part, *item, piece = k.split_tasks(self.parts, *stack, ceil_div(width, each))
        first, sums = piece * each, k.scratch(self.tall * each)
        columns, (origin, depth) = least(width - first, each), self._share(part, b.shape[-2])
        for top in k.loop(0, height, self.tall):
            lines = {least(top + i, height - 1): sums + i * each for i in range(self.tall)}
            for i in k.vectors(self.tall * each):
                sums[i] = 0.0
            for terms in _in_streams(k, origin, depth):
                factors = [[a[*item, row, term] for term in terms] for row in lines]
                for column in k.vectors(columns):
                    vectors = [b[*item, term, column + first] for term in terms]
                    for line, (factor, *later) in zip(lines.values(), factors, strict=True):
                        total = vectors[0] * factor
                        for vector, factor in zip(vectors[1:], later, strict=True):
                            total = fma(vector, factor, total)
                        line[column] = line[column] + total
            for down in k.loop(least(height - top, self.tall)):
                for column in k.vectors(columns):
                    place = self._place(part, *item, top + down, column + first)
                    body.run(place, (sums + down * each)[column])


def _in_streams(k: Kernel, start: Index, count: Index) -> Iterator[list[Index]]:
    """Loops over `count` indices from `start`: several at a time, and then the rest."""
    whole = start + count // _STREAMS * _STREAMS
    for first in k.loop(start, whole, _STREAMS):
        yield [first + i for i in range(_STREAMS)]
    for last in k.loop(whole, start + count):
        yield [last]


def _turned(x: Tensor) -> Tensor:
    return x.inputs[0] if isinstance(x.op, Transpose) else x.T


def _few_rows(machine: Machine, a: Tensor, b: Tensor) -> Tensor | None:
    rows, (depth, columns) = max(example(a.shape[-2]), 1), map(example, b.shape[-2:])
    # Few columns leave threads idle, unless they share out the depth.
    narrow = example(b.size) // max(depth, 1) < machine.tasks * 16 * machine.lanes
    shares = machine.tasks if narrow and example(b.size) >= 16 * machine.processor.grain else 1
    if b.ndim == 2 and isinstance(b.op, Transpose):
        small = max(rows, columns) <= 3 * _FEW_TO_TRANSPOSE and shares > 1
        if depth < 8 * machine.lanes or not (rows <= _FEW_TO_TRANSPOSE or small):
            return None
        side = 4 if machine.registers > 16 else 3
        tall, parts = min(rows, side), shares if columns < machine.tasks * machine.lanes else 1
        products = DotProducts(parts, tall, min(side if tall == side else 8 // tall, columns or 1))
        return products.summed(arranged(a), arranged(b.inputs[0]))
    packed = isinstance(b.op, Transpose | Reused) or is_constant(b)
    if packed or rows > _FEW_TO_PACK or depth < _STREAMS or depth * columns < 64 * machine.lanes:
        return None
    runs = shares if depth <= MOST_TERMS else larger(b.shape[-2] // MOST_TERMS, shares)
    kernel = CombinedRows(runs, min(rows, machine.registers // 16 + 1), machine.tasks)
    return kernel.summed(InMemory()(a), InMemory()(b))


def lower(machine: Machine, op: MatrixProduct, a: Tensor, b: Tensor) -> Tensor | None:
    if a.dtype != FLOAT32 or dot_for(machine, op) != FMA:
        return None
    if (y := _few_rows(machine, a, b)) is not None:
        return y
    if a.ndim == 2 and example(b.shape[1]) <= _FEW_TO_PACK:
        y = _few_rows(machine, _turned(b), _turned(a))
    return None if y is None else y.T
