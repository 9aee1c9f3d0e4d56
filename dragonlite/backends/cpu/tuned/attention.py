"""Attention and its gradients, a block of scores at a time.

A task takes a *block* of queries, one for each lane of a tile's width, through a *run* of keys at
a time. A key's scores are then whole vectors, so a softmax needs no sums across lanes, and the keys
and values are read where they lie.

The masks come as (batch, heads, keys, queries), padded to whole blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.sums import fill_with_zeros, summed_parts
from dragonlite.backends.cpu.tuned.tile import Sums, Tile, steps_of
from dragonlite.compiler.lowered import InMemory, arranged
from dragonlite.core.dtypes import BOOL, FLOAT32, INT32, UINT32
from dragonlite.core.sizes import Dim, Shape, ceil_div, example, product, round_up
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.views import Full, Pad, narrow
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.attention_inputs import AttentionInputs
from dragonlite.kernels.body import Body
from dragonlite.kernels.elementwise import random_uniform
from dragonlite.kernels.functions import exp_below_zero
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of
from dragonlite.kernels.transposing import transposed
from dragonlite.kernels.values import Index, Value, fma, least, select
from dragonlite.ops.attention import Attention, AttentionGrad, AttentionPass, Operands

# The keys in a run. Their scores stay in the first-level cache.
_RUN = 96
_LOWEST = float(np.finfo(FLOAT32).min)
# A score this far below the highest has a weight of exactly 0.
_NEGLIGIBLE = 100.0


@dataclass(frozen=True)
class _TiledPass(RowKernel):
    """The base of the attention kernels.

    The result is a vector that packs several tensors, each as (batch, length, heads, width).
    """

    op: Attention
    tile: Tile
    biased: bool
    masked: bool

    @property
    def spare_lines(self) -> int:
        """How far a last vector and a last tile may reach beyond the end of a table."""
        return self.tile.lanes + self.tile.rows


class _Block:
    """A block of the queries of one head, and the steps that both passes take with it.

    A *table* is scratch memory with a line of the tile's width for each key, or for each column.
    """

    def __init__(
        self, k: Kernel, kernel: _TiledPass, x: AttentionInputs, head: list[Index], number: Index
    ):
        self._k, self._kernel, self._x, self._head = k, kernel, x, head
        self._op, self._tile = kernel.op, kernel.tile
        self.first = number * self._tile.width
        self.count = least(x.q.shape[2] - self.first, self._tile.width)
        self._lefts = range(0, self._tile.width, self._tile.lanes)
        self.queries = self.table_of(x.q, x.scale[0, 0, 0, 0])

    def table(self, lines: Dim) -> Pointer:
        return self._k.scratch((lines + self._kernel.spare_lines) * self._tile.width)

    def line(self, table: Pointer, number: Index = 0) -> list[Value]:
        return self._tile.line(self._k, table, number)

    def store(self, table: Pointer, number: Index, line: Sequence[Value]) -> None:
        self._tile.store(self._k, table + number * self._tile.width, [list(line)])

    def table_of(self, x: Operand, gain: Value | None = None) -> Pointer:
        """A table of the block's rows of `x`, transposed. Spare lanes repeat the last row."""
        k, tile, table = self._k, self._tile, self.table(x.shape[3])
        for left in k.loop(0, tile.width, tile.lanes):
            rows = [self.first + least(left + j, self.count - 1) for j in range(tile.lanes)]
            for column in k.vectors(x.shape[3]):
                square = [x[[*self._head, row, column]].spread() for row in rows]
                corner = table + (k.first_lane(column) * tile.width + left)
                for i, vector in enumerate(transposed(k, square)):
                    corner[k.across(i * tile.width)] = vector if gain is None else vector * gain
        return table

    def write(self, table: Pointer, gains: Pointer, target: Pointer, width: Dim) -> None:
        """Store a table, times a line of `gains`, as the block's rows of a tensor of this width."""
        k, tile, (_, heads, length, _) = self._k, self._tile, self._x.q.shape
        target += ((self._head[0] * length + self.first) * heads + self._head[1]) * width
        for left in k.loop(0, self.count, tile.lanes):
            gain = gains[k.across(left)]
            for column in k.vectors(width):
                corner = table + (k.first_lane(column) * tile.width + left)
                square = [corner[k.across(i * tile.width)] * gain for i in range(tile.lanes)]
                # Spare lanes land on the last row, which is written after them.
                for j, vector in reversed(list(enumerate(transposed(k, square)))):
                    (target + least(left + j, self.count - 1) * (heads * width))[column] = vector

    def runs(self, maxima: Pointer) -> Iterator[tuple[Index, Index]]:
        """A loop over the first key and the count of each run that has any weight."""
        k, keys = self._k, self._x.k.shape[2]
        stop = least(self.first + self.count, keys) if self._op.causal else keys
        for first in k.loop(0, stop, _RUN):
            count = least(stop - first, _RUN)
            with self._unless_masked(first, count, maxima):
                yield first, count

    def _unless_masked(
        self, first: Index, count: Index, maxima: Pointer
    ) -> AbstractContextManager[None]:
        """A branch that skips a run of keys if the mask gives all of them a weight of 0."""
        k, fill = self._k, self._op.fill
        if not self._kernel.masked or not fill < -_NEGLIGIBLE:
            return nullcontext()
        matters = k.variable(k.value(False, BOOL).spread())
        for top in self.line(maxima) if fill > -math.inf else ():
            matters.set(matters.get() | (top - fill < _NEGLIGIBLE))
        for key in k.loop(first, first + count):
            for left in self._lefts:
                matters.set(matters.get() | self.mask(self._x.keep, key, left))
        return k.when(k.any(matters.get()))

    def mask(self, x: Operand, key: Index, left: int) -> Value:
        return x[[*self._head, key, self._k.across(self.first + left)]]

    def products(
        self, x: Operand, first: Index, count: Index, factor: Pointer, to: Pointer
    ) -> None:
        """Fill the table `to` with the product of each of a run's rows of `x` and each query's."""
        k, tile = self._k, self._tile
        start = x.pointer + x.offset([*self._head, first, 0])
        for top in k.loop(0, count, tile.rows):
            rows = [start + least(top + i, count - 1) * x.strides[2] for i in range(tile.rows)]
            steps = ((i * x.strides[3], i) for i in steps_of(k, x.shape[3]))
            tile.store(k, to + top * tile.width, tile.multiply(k, rows, factor, steps))

    def sums(
        self, x: Operand, first: Index, count: Index, weights: Pointer, onto: Pointer
    ) -> Iterator[tuple[Pointer, Sums]]:
        """A loop over the tiles of the weighted sum of a run's rows of `x`, and their places."""
        k, tile, width = self._k, self._tile, x.shape[3]
        start = x.pointer + x.offset([*self._head, first, 0])
        for top in k.loop(0, width, tile.rows):
            rows = [start + least(top + i, width - 1) * x.strides[3] for i in range(tile.rows)]
            steps = ((i * x.strides[2], i) for i in steps_of(k, count))
            yield onto + top * tile.width, tile.multiply(k, rows, weights, steps)

    def clear(self, table: Pointer, first: Index, stop: Index) -> None:
        for number in self._k.loop(first, stop):
            self.store(table, number, [self._k.value(0, FLOAT32).spread()] * self._tile.vectors)

    def scores(self, products: Sequence[Value], key: Index) -> list[Value]:
        """One key's line of products, with the masks applied."""
        k, x, line = self._k, self._x, []
        for left, score in zip(self._lefts, products, strict=True):
            if self._kernel.biased:
                score = score + self.mask(x.bias, key, left)
            if self._kernel.masked:
                score = select(self.mask(x.keep, key, left), score, self._op.fill)
            if self._op.causal:
                ahead = k.value(key - self.first).astype(INT32)
                score = select(k.across(left).astype(INT32) >= ahead, score, -math.inf)
            line.append(score)
        return line

    def dropout_gains(self, key: Index) -> list[Value] | None:
        """Dropout's factors for one key's line of weights, or None with no dropout.

        They equal those that `ops.random.drop` would draw for the whole matrix of weights.
        """
        if not (ratio := self._op.dropout):
            return None
        k, x, (batch, head) = self._k, self._x, self._head
        (_, heads, length, _), keys = x.q.shape, x.k.shape[2]
        start = k.value(((batch * heads + head) * length + self.first) * keys + key).astype(UINT32)
        places = ((k.across(left) * keys).astype(UINT32) + start for left in self._lefts)
        stream, gain = (x.stream[[0]], x.stream[[1]]), k.value(1 / (1 - ratio), FLOAT32)
        return [select(random_uniform(*stream, place) >= ratio, gain, 0.0) for place in places]


def _times(line: Sequence[Value], gains: Sequence[Value] | None) -> list[Value]:
    return list(line) if gains is None else [a * b for a, b in zip(line, gains, strict=True)]


class TiledAttention(_TiledPass):
    """The forward kernel, with an online softmax as in FlashAttention.

    It gives the result, and for each block the highest scores and the reciprocals of the sums. It
    keeps the highest score so far, and scales down what it has summed whenever that rises.
    """

    def shapes(self, q: Shape, v: Shape) -> list[Shape]:
        blocks = ceil_div(q[2], self.tile.width)
        return [(q[0], q[2], q[1], v[3]), (*q[:2], blocks, 2 * self.tile.width)]

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Spec:
        return Spec((sum(map(product, self.shapes(q.shape, v.shape))),), FLOAT32)

    def emit(self, body: Body, *operands: Operand) -> None:
        k, tile, x = body.k, self.tile, AttentionInputs(*operands)
        result, statistics = self.shapes(x.q.shape, x.v.shape)
        *head, number = k.split_tasks(*statistics[:3])
        block = _Block(k, self, x, head, number)
        weights, found, maxima, totals = map(block.table, (_RUN, x.v.shape[3], 1, 1))
        block.store(maxima, 0, [k.value(_LOWEST, FLOAT32).spread()] * tile.vectors)
        block.clear(totals, 0, 1)
        block.clear(found, 0, round_up(x.v.shape[3], tile.lanes) + tile.rows)

        for first, count in block.runs(maxima):
            block.products(x.k, first, count, block.queries, weights)
            before = block.line(maxima)
            highest = list(map(k.variable, before))
            for i in k.loop(count):
                line = block.scores(block.line(weights, i), first + i)
                if self.biased or self.masked or self.op.causal:
                    block.store(weights, i, line)
                for top, score in zip(highest, line, strict=True):
                    top.set(select(score > top.get(), score, top.get()))
            now = [top.get() for top in highest]
            rescales = [exp_below_zero(old - new) for old, new in zip(before, now, strict=True)]
            sums = [k.variable(k.value(0, FLOAT32).spread()) for _ in now]
            for i in k.loop(count):
                line = [
                    exp_below_zero(a - b) for a, b in zip(block.line(weights, i), now, strict=True)
                ]
                for total, weight in zip(sums, line, strict=True):
                    total.set(total.get() + weight)
                block.store(weights, i, _times(line, block.dropout_gains(first + i)))
            block.store(maxima, 0, now)
            block.store(maxima, 1, rescales)
            block.store(
                totals, 0, list(map(fma, block.line(totals), rescales, (s.get() for s in sums)))
            )
            for place, lines in block.sums(x.v, first, count, weights, found):
                for i, line in enumerate(lines):
                    rescaled = map(fma, block.line(place, i), block.line(maxima, 1), line)
                    block.store(place, i, list(rescaled))

        if_all_masked = 0.0 if self.op.zeros_if_blind else math.nan
        inverse_sums = [
            select(total.equal(0.0), if_all_masked, 1.0 / total) for total in block.line(totals)
        ]
        y = result_of(body).pointer
        kept = y + (product(result) + k.task * statistics[3])
        block.store(kept, 0, block.line(maxima))
        block.store(kept, 1, inverse_sums)
        block.write(found, kept + tile.width, y, x.v.shape[3])


@dataclass(frozen=True)
class TiledAttentionGrad(_TiledPass):
    """The backward kernel: dq, and then dk and dv in `parts` that are to be summed.

    A task takes every `parts`th block of one head, and sums its keys' gradients in scratch memory.
    """

    #: The tile for dk and dv, whose rows are keys and whose columns are the width.
    key_tile: Tile
    parts: int

    @property
    def spare_lines(self) -> int:
        return max(super().spare_lines, self.key_tile.rows)

    def shapes(self, q: Shape, k: Shape, v: Shape) -> list[Shape]:
        by_length = [(x[0], x[2], x[1], x[3]) for x in (q, k, v)]
        return [by_length[0], *((self.parts, *shape) for shape in by_length[1:])]

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Spec:
        return Spec((sum(map(product, self.shapes(q.shape, k.shape, v.shape))),), FLOAT32)

    def emit(self, body: Body, *operands: Operand) -> None:
        k, tile, x = body.k, self.tile, AttentionInputs(*operands[:-3])
        y, statistics, dy = operands[-3:]
        *head, part = k.split_tasks(*x.q.shape[:2], self.parts)
        result, scale = result_of(body).pointer, x.scale[0, 0, 0, 0]
        dk, dv = (_KeyGradient(k, self.key_tile, tile.width, each) for each in (x.k, x.v))

        for number in k.loop(part, statistics.shape[2], self.parts):
            block = _Block(k, self, x, head, number)
            maxima = statistics.pointer + statistics.offset([*head, number, 0])
            dy_table, y_table = block.table_of(dy), block.table_of(y)
            weights, dscores, dq, means = map(block.table, (_RUN, _RUN, x.q.shape[3], 2))
            # Softmax's gradient needs each query's sum of weight * dweight, which is y . dy.
            sums = [k.variable(k.value(0, FLOAT32).spread()) for _ in range(tile.vectors)]
            for i in k.loop(y.shape[3]):
                for total, a, b in zip(
                    sums, block.line(dy_table, i), block.line(y_table, i), strict=True
                ):
                    total.set(fma(a, b, total.get()))
            block.store(means, 0, [total.get() for total in sums])
            block.store(means, 1, [scale.spread()] * tile.vectors)
            block.clear(dq, 0, round_up(x.q.shape[3], tile.lanes) + tile.rows)
            dk.take(x.q, head, block, scale)
            dv.take(dy, head, block, None)

            for first, count in block.runs(maxima):
                block.products(x.k, first, count, block.queries, weights)
                block.products(x.v, first, count, dy_table, dscores)
                self._to_gradients(k, x, block, (first, count), (weights, dscores), maxima, means)
                for place, lines in block.sums(x.k, first, count, dscores, dq):
                    for i, line in enumerate(lines):
                        block.store(place, i, list(map(Value.__add__, block.line(place, i), line)))
                dk.add(dscores, first, count, block.count)
                dv.add(weights, first, count, block.count)
            block.write(dq, means + tile.width, result, x.q.shape[3])

        start, *sizes = map(product, self.shapes(x.q.shape, x.k.shape, x.v.shape))
        dk.write(result + start, part, head)
        dv.write(result + (start + sizes[0]), part, head)

    def _to_gradients(
        self,
        k: Kernel,
        x: AttentionInputs,
        block: _Block,
        run: tuple[Index, Index],
        tables: tuple[Pointer, Pointer],
        statistics: Pointer,
        means: Pointer,
    ) -> None:
        """Turn a run's products into its weights, and the weights' gradients into the scores'."""
        (first, count), (weights, dscores) = run, tables
        maxima, inverse_sums, centres = (
            block.line(statistics),
            block.line(statistics, 1),
            block.line(means),
        )
        for i in k.loop(count):
            scores, gains = (
                block.scores(block.line(weights, i), first + i),
                block.dropout_gains(first + i),
            )
            line = _times(
                [exp_below_zero(a - b) for a, b in zip(scores, maxima, strict=True)], inverse_sums
            )
            dweights = _times(block.line(dscores, i), gains)
            gradients = _times(line, [a - b for a, b in zip(dweights, centres, strict=True)])
            if self.masked and self.op.fill > -math.inf:
                lefts = range(0, self.tile.width, self.tile.lanes)
                kept = (block.mask(x.keep, first + i, left) for left in lefts)
                gradients = [select(*pair, 0.0) for pair in zip(kept, gradients, strict=True)]
            block.store(weights, i, _times(line, gains))
            block.store(dscores, i, gradients)
        for table in tables:  # the last tile of keys may reach beyond the run
            block.clear(table, count, count + self.key_tile.rows)


class _KeyGradient:
    """The gradient of one head's keys or values, as (panel, key, column) in scratch memory."""

    def __init__(self, k: Kernel, tile: Tile, queries: int, like: Operand):
        self._k, self._tile, self._queries, self._shape = k, tile, queries, like.shape
        self._panels, self._tall = tile.panels(like.shape[3]), like.shape[2] + tile.rows
        self._sums = k.scratch(self._panels * self._tall * tile.width)
        self._factor = k.scratch(self._panels * queries * tile.width)
        fill_with_zeros(k, self._sums, self._panels * self._tall * tile.width)

    def _columns(self, panel: Index) -> Iterator[Value]:
        return self._k.vectors(self._tile.columns_in(panel, self._shape[3]))

    def take(self, x: Operand, head: list[Index], block: _Block, gain: Value | None) -> None:
        """Copy the block's rows of the other factor."""
        k, width = self._k, self._tile.width
        for panel in k.loop(self._panels):
            for row in k.loop(block.count):
                line = self._factor + (panel * self._queries + row) * width
                for column in self._columns(panel):
                    value = x[[*head, block.first + row, column + panel * width]]
                    line[column] = value if gain is None else value * gain

    def add(self, table: Pointer, first: Index, count: Index, queries: Index) -> None:
        k, tile = self._k, self._tile
        for panel in k.loop(self._panels):
            lines = self._factor + panel * (self._queries * tile.width)
            for top in k.loop(0, count, tile.rows):
                rows = [table + (top + i) * self._queries for i in range(tile.rows)]
                sums = self._sums + (panel * self._tall + first + top) * tile.width
                steps = ((i, i) for i in steps_of(k, queries))
                tile.store(k, sums, tile.multiply(k, rows, lines, steps, sums))

    def write(self, target: Pointer, part: Index, head: list[Index]) -> None:
        k, (batch, heads, keys, width), each = self._k, self._shape, self._tile.width
        target += ((part * batch + head[0]) * keys * heads + head[1]) * width
        for key in k.loop(keys):
            for panel in k.loop(self._panels):
                line = self._sums + (panel * self._tall + key) * each
                for column in self._columns(panel):
                    (target + (key * (heads * width) + panel * each))[column] = line[column]


def _kernel(
    machine: Machine, op: AttentionPass, x: Operands
) -> tuple[TiledAttention, list[Tensor]] | None:
    """The forward kernel and its inputs, or None to expand attention into plain products.

    With only a few queries, those waste fewer lanes.
    """
    if x.q.dtype != FLOAT32 or 2 * example(x.q.shape[2]) < machine.lanes:
        return None
    tile = Tile.choose(machine, x.q.shape[2], round_up(example(x.v.shape[3]), 24))

    def by_key(mask: Tensor) -> Tensor:
        turned = mask.transpose((0, 1, 3, 2))
        if mask.shape[2] == 1:
            return turned
        return arranged(
            Pad((0,) * 4, (*turned.shape[:3], round_up(mask.shape[2], tile.width)))(turned)
        )

    biased = not (isinstance(x.bias.op, Full) and x.bias.op.value == 0)
    masked = not (isinstance(x.keep.op, Full) and x.keep.op.value)
    inputs = [*map(InMemory(), x[:3]), x.scale, by_key(x.bias), by_key(x.keep), x.stream]
    return TiledAttention(op.forward, tile, biased, masked), inputs


def _parts(packed: Tensor, shapes: Sequence[Shape]) -> Iterator[Tensor]:
    start: Dim = 0
    for shape in shapes:
        yield narrow(packed, 0, start, product(shape)).reshape(shape)
        start += product(shape)


def _forward(kernel: TiledAttention, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    y, statistics = _parts(kernel(*inputs), kernel.shapes(inputs[0].shape, inputs[2].shape))
    return y.transpose((0, 2, 1, 3)), statistics


def lower(machine: Machine, op: Attention, *inputs: Tensor) -> Tensor | None:
    found = _kernel(machine, op, Operands(*inputs))
    return found and _forward(*found)[0]


def lower_grad(machine: Machine, op: AttentionGrad, *inputs: Tensor) -> Tensor | None:
    """Lower one of attention's three gradients. Equal nodes merge, so one kernel gives them all."""
    x = Operands(*inputs[:-1])
    if op.operand > 2 or not (found := _kernel(machine, op, x)):
        return None
    forward, operands = found
    heads, blocks = example(product(x.q.shape[:2])), forward.tile.panels(example(x.q.shape[2]))
    even = machine.threads // math.gcd(machine.threads, heads)
    parts = 1 if heads >= 4 * machine.threads else min(even, example(blocks))
    settings = forward.op, forward.tile, forward.biased, forward.masked
    kernel = TiledAttentionGrad(*settings, Tile.choose(machine, x.q.shape[3]), parts)
    packed = kernel(*operands, *_forward(forward, operands), inputs[-1])
    gradient = list(_parts(packed, kernel.shapes(x.q.shape, x.k.shape, x.v.shape)))[op.operand]
    return (summed_parts(gradient) if op.operand else gradient).transpose((0, 2, 1, 3))
