"""The kernel of `TopIndices`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dragonlite.core.dtypes import BOOL, FLOAT32, INT32, INT64
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.ranking import TopIndices
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.language import LocalVariable
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of, rows_of_task
from dragonlite.kernels.values import Index, Value, least, select

_LOW_WORD, _LARGEST_INT32 = 2**32 - 1, 2**31 - 1


def outranks(a: Value, b: Value) -> Value:
    """Whether `a` is strictly the higher. NaN is above every number."""
    return (a > b) | (a.not_equal(a) & b.equal(b))


@dataclass(frozen=True)
class HeapTop(RowKernel):
    """Top-k that keeps the best elements so far as a heap, and then sorts it.

    The worst of them is at the root, and most elements are compared only with that.
    """

    op: TopIndices

    def infer(self, x: Tensor) -> Spec:
        return self.op.infer(x)

    def emit(self, body: Body, x: Operand) -> None:
        k, axis, count = body.k, self.op.axis, self.op.count
        others = [other for other in range(len(x.shape)) if other != axis]
        for _, place in rows_of_task(body, others, x.shape[axis]):
            heap = (_KeyedHeap if x.dtype == FLOAT32 else _Heap)(self.op, body, x, place)
            for i in map(k.value, k.loop(count)):
                heap[i] = heap.entry(i)
            for done in k.loop(count // 2):
                slot = k.value(count // 2 - 1 - done)
                heap.sink(heap[slot], slot, count)
            worst = k.variable(heap.value(heap.index(heap[0])))
            for i in heap.candidates(worst):
                with k.when(heap.displaces(heap.value(i), worst.get())):
                    heap.sink(heap.entry(i), k.value(0), count)
                    worst.set(heap.value(heap.index(heap[0])))
            for done in k.loop(count):
                end = k.value(count - 1 - done)
                last, best = heap[end], heap[0]
                heap.sink(last, k.value(0), end)
                heap[end] = heap.index(best)


class _Heap:
    """One row of a `HeapTop`'s result. Its entries are indices into the same row of `x`."""

    def __init__(self, op: TopIndices, body: Body, x: Operand, place: Place):
        self._op, self._body, self._x, self._place = op, body, x, place

    def _at(self, i: Index) -> list[Index]:
        return self._body.index({**self._place, self._op.axis: i})

    def __getitem__(self, slot: Index) -> Value:
        return result_of(self._body)[self._at(slot)]

    def __setitem__(self, slot: Index, entry: Value) -> None:
        result_of(self._body)[self._at(slot)] = entry

    def entry(self, i: Value) -> Value:
        return i

    def index(self, entry: Value) -> Value:
        return entry

    def value(self, i: Index) -> Value:
        return self._x[self._at(i)]

    def candidates(self, worst: LocalVariable) -> Iterator[Value]:
        """A loop over the later indices, but for whole vectors of elements below the `worst`."""
        k, first, size = self._body.k, self._op.count, self._x.shape[self._op.axis]
        lanes = k.processor.lanes
        if lanes == 1 or self._x.strides[self._op.axis] != 1:
            yield from map(k.value, k.loop(first, size))
            return
        for start in k.loop(first, size, lanes):
            promising = k.variable(k.value(True, BOOL))
            with k.when(k.value(start + lanes) <= size):
                promising.set(k.any(self.displaces(self.value(k.across(start)), worst.get())))
            with k.when(promising.get()):
                yield from map(k.value, k.loop(start, least(start + lanes, size)))

    def displaces(self, later: Value, earlier: Value) -> Value:
        """Whether the later element ranks above the earlier one. NaN ranks highest."""
        if self._op.last_wins:
            return (later >= earlier) | later.not_equal(later)
        return outranks(later, earlier)

    def _ranks_above(self, i: Value, j: Value) -> Value:
        a, b = self.value(i), self.value(j)
        later, earlier = select(i > j, a, b), select(i > j, b, a)
        return self.displaces(later, earlier).equal(i > j)

    def sink(self, entry: Value, slot: Value, size: Index) -> None:
        """Put `entry` in `slot`, or further down among the first `size` if worse ones lie there."""
        k, count = self._body.k, self._op.count
        hole, child = k.variable(slot), k.variable(2 * slot + 1)
        for _ in k.loop(k.bit_length(count) - 1):
            with k.when((left := child.get()) < size):
                right = least(left + 1, size - 1)
                worse = left + self._ranks_above(self[left], self[right]).astype(INT64) * (
                    right - left
                )
                child.set(size)
                with k.when(self._ranks_above(entry, found := self[worse])):
                    self[hole.get()] = found
                    hole.set(worse)
                    child.set(2 * worse + 1)
        self[hole.get()] = entry


class _KeyedHeap(_Heap):
    """A heap of float32. An entry packs the value above the index, so one comparison ranks two."""

    def entry(self, i: Value) -> Value:
        value = self.value(i)
        bits = select(value.equal(0.0), 0.0, value).view(INT32)  # -0 ties with 0
        rising = select(bits < 0, bits ^ _LARGEST_INT32, bits)
        rank = select(value.equal(value), rising, _LARGEST_INT32)
        return rank.astype(INT64) << 32 | self._tie_order(i)

    def index(self, entry: Value) -> Value:
        return self._tie_order(entry & _LOW_WORD)

    def _tie_order(self, i: Value) -> Value:
        return i if self._op.last_wins else i ^ _LOW_WORD

    def _ranks_above(self, i: Value, j: Value) -> Value:
        return i > j
