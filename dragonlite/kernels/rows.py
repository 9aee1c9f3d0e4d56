"""Kernels that walk along one axis and keep their running result in its own memory.

Each element belongs to one task, which works in order. So there are no atomics, and every run
gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dragonlite.core.sizes import Dim, ceil_div, clamp, larger, product
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.primitives.ranking import TopIndices
from dragonlite.graph.primitives.views import Reshape
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place, Span
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.sources.parts import clamped
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, least, select

# Threads that keep a GPU busy, for each share of a reduction.
_THREADS_PER_SHARE = 64
# Every band of a scatter reads all the indices, so there is a limit to how many pay.
_MAX_BANDS = 128


class RowKernel(Tiled):
    """An anchor that reads back and changes its own result, so nothing can be fused after it."""

    def stored(self, *inputs: Tensor) -> Tensor:
        """This anchor's result behind a view, which keeps it in memory and bars an epilogue."""
        y = self(*inputs)
        return Reshape(y.shape)(y)


def result_of(body: Body) -> Operand:
    """The anchor's own result, as an operand."""
    assert body.group.anchor is not None
    return body.operand(body.group.anchor)


def _rows(
    body: Body, axes: Sequence[int], cost: Dim, bands: Dim = 1
) -> Iterator[tuple[Index, Place]]:
    """A loop over this task's share of the indices on `axes`, each with the task's band.

    Every index is visited once for each of `bands`, and takes about `cost` steps.
    """
    k = body.k
    span = Span(list(axes), [body.shape[axis] for axis in axes])
    each = larger(k.processor.grain // larger(cost, 1), 1)
    band, share = k.split_tasks(bands, ceil_div(span.count, each))
    for row in k.loop(share * each, least((share + 1) * each, span.count)):
        yield band, span.place(k.value(row))


@dataclass(frozen=True)
class BandedScatter(RowKernel):
    """The kernel of `ScatterAdd`.

    A task clears one band of the result, and then adds the values whose index falls in that band.
    """

    op: ScatterAdd

    def infer(self, values: Tensor, index: Tensor) -> Spec:
        return self.op.infer(values, index)

    def emit(self, body: Body, values: Operand, index: Operand) -> None:
        k, y, axis, size = body.k, result_of(body), self.op.axis, self.op.size
        others = [other for other in range(len(y.shape)) if other != axis]
        wanted, last = k.processor.shares, len(y.shape) - 1
        in_vectors = k.processor.lanes > 1 and axis != last and index.shape[last] == 1
        if in_vectors:
            others.remove(last)
        elif k.processor.lanes == 1:
            wanted *= _THREADS_PER_SHARE
        else:
            wanted = 1  # reading an index again would cost as much as adding its value

        def columns(place: Place, row: Index) -> Iterator[list[Index]]:
            if not in_vectors:
                yield body.index({**place, axis: row})
                return
            for column in k.vectors(y.shape[last]):
                yield body.index({**place, axis: row, last: column})

        places = larger(product(y.shape[other] for other in others), 1)
        each = larger(ceil_div(size, clamp(wanted // places, 1, _MAX_BANDS)), 1)
        cost = (each + values.shape[axis]) * (y.shape[last] if in_vectors else 1)
        for band, place in _rows(body, others, cost, ceil_div(size, each)):
            first, stop = band * each, least((band + 1) * each, size)
            for row in k.loop(first, stop):
                for target in columns(place, row):
                    y[target] = k.value(0, y.dtype)
            for i in k.loop(values.shape[axis]):
                chosen = clamped(index[body.index({**place, axis: i})], size)
                with k.when((chosen >= first) & (chosen < stop)):
                    for target in columns(place, chosen):
                        value = values[[*target[:axis], i, *target[axis + 1 :]]]
                        y[target] = value if self.op.overwrite else y[target] + value


@dataclass(frozen=True)
class InsertionTop(RowKernel):
    """The kernel of `TopIndices`, an insertion sort of the best indices so far.

    Most elements are compared only with the worst of those.
    """

    op: TopIndices

    def infer(self, x: Tensor) -> Spec:
        return self.op.infer(x)

    def _displaces(self, later: Value, earlier: Value) -> Value:
        """Whether the later element ranks above the earlier one. NaN ranks highest."""
        if self.op.last_wins:
            return (later >= earlier) | later.not_equal(later)
        return (later > earlier) | (later.not_equal(later) & earlier.equal(earlier))

    def emit(self, body: Body, x: Operand) -> None:
        k, best, axis, count = body.k, result_of(body), self.op.axis, self.op.count
        others = [other for other in range(len(x.shape)) if other != axis]
        for _, place in _rows(body, others, x.shape[axis]):

            def at(i: Index, place: Place = place) -> list[Index]:
                return body.index({**place, axis: i})

            worst = k.variable(x[at(0)])
            for i in map(k.value, k.loop(x.shape[axis])):
                value = x[at(i)]
                with k.when((i < count) | self._displaces(value, worst.get())):
                    carried = k.variable(i)
                    for slot in k.loop(least(i, count)):
                        held = best[at(slot)]
                        moves = self._displaces(value, x[at(held)])
                        best[at(slot)] = select(moves, carried.get(), held)
                        carried.set(select(moves, held, carried.get()))
                    with k.when(i < count):
                        best[at(i)] = carried.get()
                    worst.set(x[at(best[at(least(i, count - 1))])])
