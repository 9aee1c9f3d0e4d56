"""Top-k of long rows, and scatters of many values, with a thread for each element of the result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dragonlite.compiler.rewrite import rule
from dragonlite.core.dtypes import BOOL, INT64
from dragonlite.core.sizes import Dim, ceil_div, example, product, smaller
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.gather import Gather, ScatterAdd, take_unchecked
from dragonlite.graph.primitives.ranking import TopIndices
from dragonlite.graph.primitives.reduce import Max
from dragonlite.graph.primitives.views import Pad, narrow
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.ranking import HeapTop, outranks
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, least, most, select
from dragonlite.ops.arithmetic import maximum, minimum, where
from dragonlite.ops.array import arange

#: A thread takes a row, or all the indices, by itself up to this length.
LONGEST_SERIAL = 512
_RUN = 32


def _first_where(
    k: Kernel, low: Index, high: Index, span: Dim, holds: Callable[[Value], Value]
) -> Value:
    """A binary search of at most `span` places, for a condition that stays true once it is."""
    start, stop = k.variable(k.value(low)), k.variable(k.value(high))
    for _ in k.loop(k.bit_length(span)):
        with k.when((first := start.get()) < (last := stop.get())):
            found = holds(middle := (first + last) >> 1)
            start.set(select(found, first, middle + 1))
            stop.set(select(found, middle, last))
    return start.get()


@dataclass(frozen=True)
class MergeRuns(Tiled):
    """The best `count` of each pair of runs.

    Its inputs are rows of values, and (rows, runs, length) indices into those, best first.
    """

    count: Dim

    def infer(self, x: Tensor, runs: Tensor) -> Spec:
        return Spec((runs.shape[0], runs.shape[1] // 2, self.count), INT64)

    def emit(self, body: Body, x: Operand, runs: Operand) -> None:
        k, length = body.k, runs.shape[2]
        row, pair, rank = map(k.value, k.split_tasks(*body.shape))

        def entry(side: int, place: Value) -> Value:
            return runs[[row, pair * 2 + side, least(place, length - 1)]]

        def second_wins(taken: Value) -> Value:
            """Whether the first run gives no more than `taken` of the best `rank` + 1."""
            earlier, later = x[[row, entry(0, taken)]], x[[row, entry(1, rank - taken)]]
            return outranks(later, earlier)

        taken = _first_where(
            k, most(rank + 1 - length, 0), least(rank + 1, length), length, second_wins
        )
        # The result is the worse of the last that each run has given.
        first, second = entry(0, most(taken - 1, 0)), entry(1, k.value(most(rank - taken, 0)))
        above = outranks(x[[row, second]], x[[row, first]])
        from_first = (taken > 0) & ((taken > rank) | above)
        body.run({0: row, 1: pair, 2: rank}, select(from_first, first, second))


@rule(TopIndices)
def merged_top(op: TopIndices, x: Tensor) -> Tensor | None:
    """Short runs are ranked by a thread each, and are then merged in pairs."""
    size = x.shape[op.axis]
    if example(size) <= LONGEST_SERIAL or x.dtype == BOOL:
        return None
    turned = x.swapaxes(op.axis, -1)
    rows = turned.reshape((product(turned.shape[:-1]), size))
    rows = take_unchecked(rows, size - 1 - arange(size), 1) if op.last_wins else rows
    levels = ((example(size) - 1) // _RUN).bit_length()
    length = ceil_div(size, 1 << levels)
    # The padding comes last, so it loses every tie.
    padded = Pad((0, 0), (rows.shape[0], length * 2**levels))(rows)
    padded = where(arange(padded.shape[1]) < size, padded, Max(()).neutral(x.dtype))
    short = padded.reshape((rows.shape[0], 1 << levels, length))
    runs = HeapTop(TopIndices(2, smaller(op.count, length), False)).stored(short)
    runs = runs + arange(1 << levels)[:, None] * length
    for _ in range(levels):
        runs = MergeRuns(smaller(op.count, 2 * runs.shape[2]))(padded, runs)
    best = narrow(runs, 2, 0, op.count).reshape((*turned.shape[:-1], op.count))
    return (size - 1 - best if op.last_wins else best).swapaxes(op.axis, -1)


@dataclass(frozen=True)
class AddSorted(Tiled):
    """`ScatterAdd`, from its values, its indices in rising order, and where each of those was."""

    op: ScatterAdd

    def infer(self, values: Tensor, indices: Tensor, sources: Tensor) -> Spec:
        return self.op.infer(values, indices)

    def emit(self, body: Body, values: Operand, indices: Operand, sources: Operand) -> None:
        k, axis, count = body.k, self.op.axis, indices.shape[self.op.axis]
        place = dict(enumerate(k.split_tasks(*body.shape)))

        def at(i: Index) -> list[Index]:
            return body.index({**place, axis: i})

        start = _first_where(k, 0, count, count, lambda i: indices[at(i)] >= place[axis])
        stop = _first_where(k, start, count, count, lambda i: indices[at(i)] > place[axis])
        total = k.variable(k.value(0, values.dtype))
        for i in k.loop(start, stop):
            term = values[at(sources[at(i)])]
            total.set(term if self.op.overwrite else total.get() + term)
        body.run(place, total.get())


@rule(ScatterAdd)
def sorted_scatter(op: ScatterAdd, values: Tensor, index: Tensor) -> Tensor | None:
    """Equal indices keep their order, so the sums have the bits of a serial loop."""
    count = index.shape[op.axis]
    if example(count) <= LONGEST_SERIAL or values.dtype == BOOL:
        return None
    inside = maximum(minimum(index, op.size - 1), 0)
    sources = TopIndices(op.axis, count, False)(-inside)
    return AddSorted(op)(values, Gather(op.axis)(inside, sources), sources)
