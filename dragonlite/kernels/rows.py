"""Kernels that walk along one axis and keep their running result in its own memory.

Each element belongs to one task, which works in order. So there are no atomics, and every run
gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dragonlite.core.sizes import Dim, ceil_div, clamp, larger, magnitude, product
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
class HeapTop(RowKernel):
    """The kernel of `TopIndices`. It keeps the best indices so far as a heap, and then sorts it.

    The worst of them is at its root, and most elements are compared only with that.
    """

    op: TopIndices

    def infer(self, x: Tensor) -> Spec:
        return self.op.infer(x)

    def emit(self, body: Body, x: Operand) -> None:
        k, axis, count = body.k, self.op.axis, self.op.count
        others = [other for other in range(len(x.shape)) if other != axis]
        for _, place in _rows(body, others, x.shape[axis]):
            heap = _Heap(self.op, body, x, place)
            for i in k.loop(count):
                heap[i] = k.value(i)
            for done in k.loop(count // 2):
                slot = k.value(count // 2 - 1 - done)
                heap.sink(heap[slot], slot, count)
            worst = k.variable(heap.value(heap[0]))
            for i in map(k.value, k.loop(count, x.shape[axis])):
                with k.when(heap.displaces(heap.value(i), worst.get())):
                    heap.sink(i, k.value(0), count)
                    worst.set(heap.value(heap[0]))
            for done in k.loop(count - 1):
                end = k.value(count - 1 - done)
                last, heap[end] = heap[end], heap[0]
                heap.sink(last, k.value(0), end)


class _Heap:
    """One row of a `HeapTop`'s result, which holds indices into the same row of `x`."""

    def __init__(self, op: TopIndices, body: Body, x: Operand, place: Place):
        self._op, self._body, self._x, self._place = op, body, x, place

    def _at(self, i: Index) -> list[Index]:
        return self._body.index({**self._place, self._op.axis: i})

    def __getitem__(self, slot: Index) -> Value:
        return result_of(self._body)[self._at(slot)]

    def __setitem__(self, slot: Index, i: Value) -> None:
        result_of(self._body)[self._at(slot)] = i

    def value(self, i: Index) -> Value:
        return self._x[self._at(i)]

    def displaces(self, later: Value, earlier: Value) -> Value:
        """Whether the later element ranks above the earlier one. NaN ranks highest."""
        if self._op.last_wins:
            return (later >= earlier) | later.not_equal(later)
        return (later > earlier) | (later.not_equal(later) & earlier.equal(earlier))

    def _ranks_above(self, i: Value, j: Value) -> Value:
        a, b = self.value(i), self.value(j)
        later, earlier = select(i > j, a, b), select(i > j, b, a)
        return self.displaces(later, earlier).equal(i > j)

    def sink(self, i: Value, slot: Value, size: Index) -> None:
        """Put `i` in `slot`, or further down among the first `size` if worse ones lie there."""
        k, count = self._body.k, self._op.count
        hole, child = k.variable(slot), k.variable(2 * slot + 1)
        for _ in k.loop(magnitude(count).bit_length() - 1):
            with k.when((left := child.get()) < size):
                right = least(left + 1, size - 1)
                worse = select(self._ranks_above(self[left], self[right]), right, left)
                child.set(size)
                with k.when(self._ranks_above(i, self[worse])):
                    self[hole.get()] = self[worse]
                    hole.set(worse)
                    child.set(2 * worse + 1)
        self[hole.get()] = i
