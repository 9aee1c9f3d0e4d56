"""Attention and its gradients, a tile of scores at a time, so that none is stored.

A block of threads owns 64 rows of the result: queries, or keys for the gradients of keys and
values. It goes through the other side in tiles of 64. For each, it computes a tile of weights, and
adds their product with that side's rows to its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.backends.cuda.tiles import SIDE, Fragment, Submatrix, Sums, Tiles
from dragonlite.compiler.lowered import arranged
from dragonlite.compiler.rewrite import Rule
from dragonlite.core.dtypes import FLOAT32, UINT32, DType
from dragonlite.core.sizes import Dim, ceil_div, example
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.elementwise import Cast
from dragonlite.graph.primitives.views import Reshape, number_in
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.attention_inputs import AttentionInputs
from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.elementwise import random_uniform
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, fma, least, select
from dragonlite.ops.attention import Attention, AttentionGrad, AttentionPass, Operands

_LOWEST = float(np.finfo(FLOAT32).min)
# With no more queries, most of a tile would be idle, and the scores are few enough to store.
_FEW_QUERIES = 8
# The widths that cuDNN's attention takes on every GPU that has it.
_CUDNN_WIDTHS = range(8, 129, 8)


class _Pair(NamedTuple):
    """One element of a tile of scores."""

    #: Its place in the thread's part.
    row: int
    column: int
    #: Beyond the end, these are the last query and the last key.
    query: Value
    key: Value
    #: Whether it lies before the end of the side that the block walks along.
    exists: Value


class _Walk:
    """One block's loop over the tiles of scores in its rows, with what all passes do to a tile."""

    def __init__(
        self, body: Body, op: AttentionPass, x: AttentionInputs, by_query: bool, width: Dim
    ):
        """The result's rows are queries if `by_query`, and a block takes 64 of its `width`."""
        self._k, self._op, self._x, self._by_query = body.k, op, x, by_query
        self._own_count, self._other_count = (x.q.shape[2], x.k.shape[2])[:: 1 if by_query else -1]
        counts = *x.q.shape[:2], ceil_div(self._own_count, SIDE), ceil_div(width, SIDE)
        *self.head, own, panel, thread = map(
            body.k.value, body.k.split_tasks(*counts, BLOCK_THREADS)
        )
        self.tiles = Tiles(body.k, thread)
        self._first, self._left, self._width = own * SIDE, panel * SIDE, width
        #: The rows of the result that this thread has a part of.
        self.rows = [self._first + row for row in self.tiles.rows]

    def others(self) -> Iterator[Index]:
        """A loop over the first row of each tile of the other side that has any weight."""
        count, causal = self._other_count, self._op.causal
        start = self._first if causal and not self._by_query else 0
        stop = least(self._first + SIDE, count) if causal and self._by_query else count
        return self._k.loop(start, stop, SIDE)

    def pairs(self, other: Index) -> Iterator[_Pair]:
        """The thread's elements of the tile that starts at row `other` of the other side."""
        for (i, row), (j, column) in product(enumerate(self.rows), enumerate(self.tiles.columns)):
            own = least(row, self._own_count - 1)
            theirs = least(column + other, self._other_count - 1)
            query, key = (own, theirs) if self._by_query else (theirs, own)
            yield _Pair(i, j, query, key, column + other < self._other_count)

    def products(self, of_queries: Operand, of_keys: Operand, other: Index) -> Fragment:
        """The thread's part of the tile of products between rows of these two."""
        own, theirs = (of_queries, of_keys) if self._by_query else (of_keys, of_queries)
        return self.tiles.row_products(
            Submatrix(own, self.head, self._first, 0), Submatrix(theirs, self.head, other, 0)
        )

    def score(self, dot: Value, query: Value, key: Value) -> Value:
        x, at = self._x, [*self.head, query, key]
        score = select(x.keep[at], dot * x.scale[0, 0, 0, 0] + x.bias[at], self._op.fill)
        return select(key <= query, score, -math.inf) if self._op.causal else score

    def dropped(self, weight: Value, query: Value, key: Value) -> Value:
        """`weight`, after the dropout that `ops.random.drop` would draw for the whole matrix."""
        if not (ratio := self._op.dropout):
            return weight
        x, (batch, head) = self._x, self.head
        place = ((batch * x.q.shape[1] + head) * x.q.shape[2] + query) * x.k.shape[2] + key
        stays = random_uniform(x.stream[[0]], x.stream[[1]], place.astype(UINT32)) >= ratio
        return weight * select(stays, self._k.value(1 / (1 - ratio), FLOAT32), 0.0)

    def add_weighted(self, sums: Sums, weights: Fragment, x: Operand, other: Index) -> None:
        self.tiles.add_product(sums, weights, Submatrix(x, self.head, other, self._left))

    def store(self, body: Body, sums: Sums, gains: Sequence[Value]) -> None:
        """Hand the thread's part of the result to `body`, each row times its gain."""
        for row, line, gain in zip(self.rows, sums, gains, strict=True):
            for column, total in zip(self.tiles.columns, line, strict=True):
                with self._k.when((row < self._own_count) & (self._left + column < self._width)):
                    place: Place = dict(enumerate([*self.head, row, self._left + column]))
                    body.run(place, total.get() * gain)


class _Softmax:
    """Online softmax: for each of a thread's queries, a running maximum and a partial total."""

    def __init__(self, k: Kernel, op: AttentionPass, walk: _Walk, x: AttentionInputs):
        self._k, self._op, self._walk, self._x = k, op, walk, x
        self.highest = [k.variable(k.value(_LOWEST, FLOAT32)) for _ in walk.rows]
        self._totals = [k.variable(k.value(0, FLOAT32)) for _ in walk.rows]

    def take(self, keys: Index) -> tuple[Fragment, list[Value]]:
        """The weights of a tile of keys, and for each query the decay of its earlier weights."""
        walk = self._walk
        scores = walk.products(self._x.q, self._x.k, keys)
        for i, j, query, key, exists in walk.pairs(keys):
            scores[i][j] = select(exists, walk.score(scores[i][j], query, key), -math.inf)
        before = [top.get() for top in self.highest]
        own = [reduce(_higher, line, top) for line, top in zip(scores, before, strict=True)]
        tops = walk.tiles.along_rows(own, _higher)
        weights = [
            [(x - top).call("exp") for x in line] for line, top in zip(scores, tops, strict=True)
        ]
        decays = [(old - top).call("exp") for old, top in zip(before, tops, strict=True)]
        for i, total in enumerate(self._totals):
            total.set(fma(total.get(), decays[i], reduce(operator.add, weights[i])))
            self.highest[i].set(tops[i])
        return weights, decays

    def inverse_totals(self) -> list[Value]:
        totals = self._walk.tiles.along_rows([x.get() for x in self._totals], operator.add)
        if_blind = 0.0 if self._op.zeros_if_blind else math.nan
        return [select(total.equal(0.0), if_blind, 1.0 / total) for total in totals]


def _higher(top: Value, score: Value) -> Value:
    """The higher of the two. A NaN score is passed over here, and spreads through its weight."""
    return select(score > top, score, top)


@dataclass(frozen=True)
class TiledAttention(Tiled):
    """The forward pass. Its result has the dtype of the values."""

    op: Attention
    #: Whether the operands are laid out for cuDNN, so that this kernel is only the fallback.
    suits_cudnn: bool = False

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Spec:
        return Spec((*q.shape[:3], v.shape[3]), v.dtype)

    def emit(self, body: Body, *operands: Operand) -> None:
        x = AttentionInputs(*operands)
        walk = _Walk(body, self.op, x, True, x.v.shape[3])
        softmax, sums = _Softmax(body.k, self.op, walk, x), walk.tiles.zeros()
        for keys in walk.others():
            weights, decays = softmax.take(keys)
            for i, j, query, key, _ in walk.pairs(keys):
                weights[i][j] = walk.dropped(weights[i][j], query, key)
                sums[i][j].set(sums[i][j].get() * decays[i])
            walk.add_weighted(sums, weights, x.v, keys)
        walk.store(body, sums, softmax.inverse_totals())


@dataclass(frozen=True)
class AttentionStatistics(Tiled):
    """For each query, its highest score and the inverse of the sum of its weights below that."""

    op: Attention

    def infer(self, q: Tensor, *others: Tensor) -> Spec:
        return Spec((*q.shape[:3], 2), FLOAT32)

    def emit(self, body: Body, *operands: Operand) -> None:
        k, x = body.k, AttentionInputs(*operands)
        walk = _Walk(body, self.op, x, True, 2)
        softmax, found = _Softmax(k, self.op, walk, x), walk.tiles.zeros()
        for keys in walk.others():
            softmax.take(keys)
        for line, top, inverse in zip(
            found, softmax.highest, softmax.inverse_totals(), strict=True
        ):
            line[0].set(top.get())
            line[1].set(inverse)
        walk.store(body, found, [k.value(1, FLOAT32)] * len(found))


@dataclass(frozen=True)
class TiledAttentionGrad(Tiled):
    """The gradient of the queries, the keys or the values.

    After the `Operands` come the result's gradient, the `AttentionStatistics`, and for each query
    the mean of its weights' gradients under those weights.
    """

    op: AttentionGrad

    def infer(self, *inputs: Tensor) -> Spec:
        return Spec(inputs[self.op.operand].shape, FLOAT32)

    def emit(self, body: Body, *operands: Operand) -> None:
        x, (dy, statistics, means), number = (
            AttentionInputs(*operands[:-3]),
            operands[-3:],
            self.op.operand,
        )
        walk = _Walk(body, self.op, x, number == 0, body.shape[3])
        # With a mask's addresses beside two tiles and the sums, fewer registers would spill.
        body.k.needs_all_registers = any(step != 0 for step in x.bias.strides + x.keep.strides)
        sums, of_values = walk.tiles.zeros(), number == 2
        for other in walk.others():
            tile = walk.products(x.q, x.k, other)
            dweights = None if of_values else walk.products(dy, x.v, other)
            for i, j, query, key, exists in walk.pairs(other):
                top, inverse = (statistics[[*walk.head, query, n]] for n in range(2))
                weight = (walk.score(tile[i][j], query, key) - top).call("exp") * inverse
                if dweights is None:
                    factor = walk.dropped(weight, query, key)
                else:
                    centred = (
                        walk.dropped(dweights[i][j], query, key) - means[[*walk.head, query, 0]]
                    )
                    factor = select(x.keep[[*walk.head, query, key]], weight * centred, 0.0)
                tile[i][j] = select(exists, factor, 0.0)
            walk.add_weighted(sums, tile, (x.k, x.q, dy)[number], other)
        gain = body.k.value(1, FLOAT32) if of_values else x.scale[0, 0, 0, 0]
        walk.store(body, sums, [gain] * len(sums))


def _is_tiled(q: Tensor) -> bool:
    return q.dtype == FLOAT32 and example(q.shape[2]) > _FEW_QUERIES


def _forward(halves: Mapping[str, DType], op: Attention, *inputs: Tensor) -> Tensor | None:
    x = Operands(*inputs)
    if not _is_tiled(x.q):
        return None
    is_plain = not (op.causal or op.dropout) and (number_in(x.bias), number_in(x.keep)) == (0, True)
    half = halves.get(op.precision or "")
    widths = x.q.shape[3], x.v.shape[3]
    widths_fit = all(isinstance(width, int) and width in _CUDNN_WIDTHS for width in widths)
    if half is None or not (is_plain and widths_fit):
        return TiledAttention(op)(*x)
    rounded = [arranged(Cast(half)(each)) for each in (x.q * x.scale, x.k, x.v)]
    y = TiledAttention(op, suits_cudnn=True)(*rounded, *Operands.plain(*x[:3])[3:])
    # The view keeps later operators out of the kernel, since cuDNN could not apply them.
    return Reshape(y.shape)(y).astype(FLOAT32)


def _gradient(op: AttentionGrad, *inputs: Tensor) -> Tensor | None:
    *operands, dy = inputs
    if op.operand > 2 or not _is_tiled(operands[0]):
        return None
    means = (dy * op.forward(*operands)).sum(3, keepdims=True)
    return TiledAttentionGrad(op)(*inputs, AttentionStatistics(op.forward)(*operands), means)


def attention_rules(halves: Mapping[str, DType]) -> list[Rule]:
    return [Rule(Attention, partial(_forward, halves)), Rule(AttentionGrad, _gradient)]
