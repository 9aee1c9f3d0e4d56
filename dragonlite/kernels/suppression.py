"""The kernel of non-maximum suppression."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from dragonlite.core.dtypes import BOOL, FLOAT32
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import in_active_lanes
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of
from dragonlite.kernels.skeletons import across_lanes
from dragonlite.kernels.values import Index, Value, select


def _shared(low: Value, high: Value, other_low: Value, other_high: Value) -> Value:
    """The length that two intervals have in common."""
    length = select(high < other_high, high, other_high) - select(low > other_low, low, other_low)
    return select(length > 0, length, 0.0)


@dataclass(frozen=True)
class GreedySuppression(RowKernel):
    """A task takes one group. It compares each box with a vector of the survivors at a time."""

    op: Survivors

    def infer(self, boxes: Tensor, scores: Tensor) -> Spec:
        return self.op.infer(boxes, scores)

    def emit(self, body: Body, boxes: Operand, scores: Operand) -> None:
        k, op, mask = body.k, self.op, result_of(body)
        (group,) = k.split_tasks(scores.shape[0])
        kept, bound = k.variable(k.value(0)), k.variable(k.value(op.max_overlap, FLOAT32))
        table = [] if k.processor.is_gpu else [k.scratch(op.limit) for _ in range(5)]

        def box_at(place: Index) -> list[Value]:
            left, top, right, bottom = (boxes[[group, place, side]] for side in range(4))
            return [left, top, right, bottom, (right - left) * (bottom - top)]

        def survivors(place: Index, count: Value) -> Iterator[list[Value]]:
            if table:
                for i in k.vectors(count):
                    yield [column[i] for column in table]
            else:  # a GPU's thread has no memory of its own to list them in
                for earlier in k.loop(place):
                    with k.when(mask[[group, earlier]]):
                        yield box_at(earlier)

        for place in k.loop(scores.shape[1]):
            mask[[group, place]] = k.value(False, BOOL)
            with k.when((scores[[group, place]] > -math.inf) & ((count := kept.get()) < op.limit)):
                left, top, right, bottom, area = box = box_at(place)
                most, none = bound.get(), k.value(0.0, FLOAT32)
                clashes = k.variable(none.spread() if k.processor.lanes > 1 else none)
                for lefts, tops, rights, bottoms, areas in survivors(place, count):
                    shared = _shared(left, right, lefts, rights) * _shared(
                        top, bottom, tops, bottoms
                    )
                    clash = select(shared / (area + areas - shared) > most, none + 1, none)
                    clashes.set(clashes.get() + in_active_lanes(k, clash, 0.0))
                with k.when(across_lanes(k, clashes.get(), operator.add) < 1):
                    for column, value in zip(table, box, strict=False):
                        column[count] = value
                    mask[[group, place]] = k.value(True, BOOL)
                    kept.set(count + 1)
                    bound.set(select(most > 0.5, most * op.eta, most))
