"""The kernels of non-maximum suppression."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dragonlite.core.dtypes import BOOL, FLOAT32
from dragonlite.core.sizes import smaller
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.elementwise import Compare
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Processor, in_active_lanes
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of
from dragonlite.kernels.skeletons import across_lanes
from dragonlite.kernels.teams import across_threads
from dragonlite.kernels.values import Index, Value, least, select


def _shared(low: Value, high: Value, other_low: Value, other_high: Value) -> Value:
    """The length that two intervals have in common."""
    length = select(high < other_high, high, other_high) - select(low > other_low, low, other_low)
    return select(length > 0, length, 0.0)


def _box_at(boxes: Operand, group: Index, place: Index) -> list[Value]:
    """The four sides of a box, and its area."""
    left, top, right, bottom = (boxes[[group, place, side]] for side in range(4))
    return [left, top, right, bottom, (right - left) * (bottom - top)]


def _overlap(box: Sequence[Value], other: Sequence[Value]) -> Value:
    """The intersection of two boxes over their union."""
    width = _shared(box[0], box[2], other[0], other[2])
    shared = width * _shared(box[1], box[3], other[1], other[3])
    return shared / (box[4] + other[4] - shared)


def _tightened(bound: Value, op: Survivors) -> Value:
    return select(bound > 0.5, bound * op.eta, bound)


@dataclass(frozen=True)
class GreedySuppression(RowKernel):
    """On a CPU, a task takes one group, and compares each box with vectors of survivors."""

    op: Survivors

    def infer(self, boxes: Tensor, scores: Tensor) -> Spec:
        return self.op.infer(boxes, scores)

    def emit(self, body: Body, boxes: Operand, scores: Operand) -> None:
        k, op, mask = body.k, self.op, result_of(body)
        (group,) = k.split_tasks(scores.shape[0])
        kept, bound = k.variable(k.value(0)), k.variable(k.value(op.max_overlap, FLOAT32))
        survivors = [k.scratch(op.limit) for _ in range(5)]
        for place in k.loop(scores.shape[1]):
            mask[[group, place]] = k.value(False, BOOL)
            with k.when((scores[[group, place]] > -math.inf) & ((count := kept.get()) < op.limit)):
                box, most, none = _box_at(boxes, group, place), bound.get(), k.value(0.0, FLOAT32)
                clashes = k.variable(none.spread() if k.processor.lanes > 1 else none)
                for i in k.vectors(count):
                    overlap = _overlap(box, [column[i] for column in survivors])
                    clash = select(overlap > most, none + 1, none)
                    clashes.set(clashes.get() + in_active_lanes(k, clash, 0.0))
                with k.when(across_lanes(k, clashes.get(), operator.add) < 1):
                    for column, value in zip(survivors, box, strict=True):
                        column[count] = value
                    mask[[group, place]] = k.value(True, BOOL)
                    kept.set(count + 1)
                    bound.set(_tightened(most, op))


@dataclass(frozen=True)
class SuppressionInRounds(RowKernel):
    """On a GPU, a block takes one group of boxes.

    Each round finds the next survivor, and the threads then compare all later boxes with it.
    The result is each box's largest overlap with an earlier survivor, or NaN if it is one itself.
    """

    op: Survivors

    def infer(self, boxes: Tensor, scores: Tensor) -> Spec:
        return Spec(scores.shape, FLOAT32)

    def emit(self, body: Body, boxes: Operand, scores: Operand) -> None:
        k, op, largest, count = body.k, self.op, result_of(body), scores.shape[1]
        group, thread = k.split_tasks(scores.shape[0], k.processor.block)
        bound, survivor = k.variable(k.value(op.max_overlap, FLOAT32)), k.variable(k.value(count))

        def own_places() -> Iterator[Value]:
            return map(k.value, k.loop(thread, count, k.processor.block))

        def offer(place: Value, overlap: Value) -> None:
            largest[[group, place]] = overlap
            is_free = (overlap <= bound.get()) & (overlap < math.inf)
            survivor.set(select(is_free, least(survivor.get(), place), survivor.get()))

        for place in own_places():
            is_in = scores[[group, place]] > -math.inf
            offer(place, select(is_in, k.value(-math.inf, FLOAT32), math.inf))
        for _ in k.loop(smaller(op.limit, count)):
            (first,) = across_threads(
                k, [survivor.get()], lambda a, b: [least(a[0], b[0])], k.processor.block
            )
            survivor.set(count)
            with k.when(first < count):
                box = _box_at(boxes, group, first)
                bound.set(_tightened(bound.get(), op))
                for place in own_places():
                    with k.when(place.equal(first)):
                        largest[[group, place]] = k.value(math.nan, FLOAT32)
                    with k.when(place > first):
                        old = largest[[group, place]]
                        new = _overlap(_box_at(boxes, group, place), box)
                        offer(place, select(new > old, new, old))


def suppress(op: Survivors, boxes: Tensor, scores: Tensor, processor: Processor) -> Tensor:
    if not processor.is_gpu:
        return GreedySuppression(op).stored(boxes, scores)
    overlaps = SuppressionInRounds(op).stored(boxes, scores)
    return Compare("not_equal")(overlaps, overlaps)
