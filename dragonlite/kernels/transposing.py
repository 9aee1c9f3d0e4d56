"""The loops around a map whose operands lie in two different orders, as in NCHW to NHWC.

A block of each operand that lies across the loops passes through scratch memory, by squares of
vectors. So every load and store is a whole vector.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dragonlite.core.dtypes import BOOL, TRAITS
from dragonlite.core.sizes import Dim, ceil_div, clamp, example, larger, round_up
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place, Span
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.values import Index, Value, least

# A block's elements, which stay in the first-level cache, and its most columns.
_BLOCK, _COLUMNS = 4096, 64
# With fewer elements along either direction, moving them one by one is as fast.
_LEAST = 3


def transposed(k: Kernel, vectors: Sequence[Value]) -> list[Value]:
    """The transpose of a square of vectors. Each round swaps one bit of the row and the lane."""
    rows, lanes = list(vectors), len(vectors)
    bit = lanes
    while bit := bit // 2:
        low = [lanes + i - bit if i & bit else i for i in range(lanes)]
        high = [lanes + i if i & bit else i + bit for i in range(lanes)]
        for i in range(lanes):
            if not i & bit:
                a, b = rows[i], rows[i + bit]
                rows[i], rows[i + bit] = k.shuffle(a, b, low), k.shuffle(a, b, high)
    return rows


@dataclass(frozen=True)
class Crossing:
    """A map seen as matrices, of which the operands in `crossed` are stored transposed.

    Columns run along the innermost axis of the map's loops, and rows along the innermost axis of
    `crossed`. `others` are the remaining loops.
    """

    crossed: list[Tensor]
    rows: Span
    column_axis: int
    width: Dim
    others: Span

    @classmethod
    def of(cls, body: Body) -> Crossing | None:
        """The crossing in this group, or None if a plain map serves it as well."""
        group, layout = body.group, body.layout
        _, axis, width = body.span(body.order).split_last()
        if group.sources or axis < 0 or body.k.processor.lanes == 1:
            return None
        touched = [
            x for x in group.reads + group.stored if x.dtype.itemsize <= 4 and x.dtype != BOOL
        ]
        if not (crossed := [x for x in touched if layout[x].lies_across(axis)]):
            return None
        merged = body.merged_axes(body.order)
        view, free = layout[crossed[0]], [a for run in merged[:-1] for a in run]
        along = [a for a in free if a == view.inner_axis]
        while along and (outer := [a for a in free if view.follows(a, along[0])]):
            along.insert(0, outer[0])
        span = Span(along, [body.shape[a] for a in along])
        if example(span.count) < _LEAST or example(width) * 4 <= max(body.k.processor.lanes, 8):
            return None
        alike = [x for x in crossed if all(layout[x].strides[a] == view.strides[a] for a in along)]
        return cls(alike, span, axis, width, body.span([a for a in free if a not in along]))


@dataclass(frozen=True)
class _Block:
    """Scratch memory for one operand, with a row of `pitch` elements for each row of the block."""

    k: Kernel
    scratch: Pointer
    pitch: Dim
    memory: Pointer
    column_stride: Dim
    rows: Index
    columns: Index

    def _column(self, number: Index) -> Pointer:
        return self.memory + least(number, self.columns - 1) * self.column_stride

    def _short(self, count: Index) -> range:
        """The lanes of one square that are in use, where `count` rows or columns remain."""
        lanes = self.k.processor.lanes
        return range(min(count, lanes) if isinstance(count, int) else lanes)

    def _fetch_next(self, left: Index, i: Value, to_write: bool) -> None:
        """Prefetch the next block, since each column is a stream and hardware follows few."""
        for j in self._short(self.columns):
            (self._column(left + j) + (self.k.first_lane(i) + self.rows)).prefetch(to_write)

    def load(self) -> None:
        k = self.k
        for left in k.loop(0, self.columns, k.processor.lanes):
            for i in k.vectors(self.rows):
                self._fetch_next(left, i, to_write=False)
                square = [self._column(left + j)[i] for j in self._short(self.columns)]
                square += square[-1:] * (k.processor.lanes - len(square))
                corner = self.scratch + (k.first_lane(i) * self.pitch + left)
                for row, vector in zip(self._short(k.active), transposed(k, square), strict=False):
                    (corner + row * self.pitch)[k.across()] = vector

    def store(self) -> None:
        k = self.k
        for left in k.loop(0, self.columns, k.processor.lanes):
            for i in k.vectors(self.rows):
                corner = self.scratch + (k.first_lane(i) * self.pitch + left)
                square = [(corner + row * self.pitch)[k.across()] for row in self._short(k.active)]
                square = transposed(k, square + square[-1:] * (k.processor.lanes - len(square)))
                self._fetch_next(left, i, to_write=True)
                # Spare columns land on the last one, which is written after them.
                for j in reversed(self._short(self.columns)):
                    self._column(left + j)[i] = square[j]


def _piece(number: Index, each: Dim, total: Dim) -> tuple[Index, Index]:
    """The start and the length of piece `number`, where `total` is cut into pieces of `each`."""
    if isinstance(total, int) and isinstance(each, int) and (total <= each or not total % each):
        return number * each, min(each, total)
    return number * each, least(total - number * each, each)


def emit_crossing(body: Body, crossing: Crossing) -> None:
    """Emit the kernel of a map in which each crossed operand is transposed block by block."""
    k, lanes, axis = body.k, body.k.processor.lanes, crossing.column_axis
    height, width, others = crossing.rows.count, crossing.width, crossing.others
    pitch = min(width + -width % lanes, _COLUMNS) if isinstance(width, int) else _COLUMNS
    short = isinstance(height, int) and height <= 64
    most_rows = round_up(_BLOCK // (_COLUMNS if short else pitch), lanes)
    each = clamp(_BLOCK // larger(height * width, 1), 1, _BLOCK)
    band, across, down = k.split_tasks(
        ceil_div(others.count, each), ceil_div(width, pitch), ceil_div(height, most_rows)
    )
    top, rows = _piece(down, most_rows, height)
    left, columns = _piece(across, pitch, width)
    scratch = {x: k.scratch(most_rows * pitch, TRAITS[x.dtype].compute) for x in crossing.crossed}
    stored = body.group.stored

    def block(x: Tensor, operand: Operand, place: Place) -> _Block:
        memory = operand.pointer + (operand.offset(body.index({**place, axis: left})) + top)
        return _Block(k, scratch[x], pitch, memory, operand.strides[axis], rows, columns)

    for number in k.loop(band * each, least((band + 1) * each, others.count)):
        place = others.place(k.value(number))
        blocks = {x: block(x, body.operand(x), place) for x in crossing.crossed}
        for x in blocks:
            if x not in stored:
                blocks[x].load()
        for row in k.loop(rows):
            here = place | crossing.rows.place(k.value(top + row))
            for column in k.vectors(columns):
                at = here | {axis: column + left}
                lines = {x: scratch[x] + row * pitch for x in blocks}
                loaded = {x: line[column] for x, line in lines.items() if x not in stored}
                values = body.evaluate(at, loaded=loaded)
                for x in stored:
                    if x in lines:
                        lines[x][column] = values[x]
                    else:
                        body.operand(x)[body.index(at)] = values[x]
        for x in filter(blocks.__contains__, stored):
            blocks[x].store()
