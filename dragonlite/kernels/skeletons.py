"""The loops around a group that has no anchor: a map, or a fold."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from dragonlite.core.sizes import Dim, ceil_div, clamp, example, larger
from dragonlite.graph.primitives.reduce import Max, Prod, Sum
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place, Span, fold_of
from dragonlite.kernels.elementwise import maximum
from dragonlite.kernels.language import Kernel, in_active_lanes
from dragonlite.kernels.values import Index, Value, least, most, select

COMBINE: dict[type, Callable[[Value, Value], Value]] = {
    Sum: operator.add,
    Prod: operator.mul,
    Max: maximum,
}

# A source does several loads for each element, so fewer elements make a task.
_SOURCE_COST = 4
# A long chain needs fewer too. This many operations take about as long as moving one element.
_FREE_OPERATIONS = 3
# A fold down columns takes this many rows at a time, so that it reads memory almost in order.
_BLOCK_TERMS = 16
# How many elements ahead a map prefetches.
_AHEAD = 512
# In a fold's loops, the axis that counts the shares of a result.
_PART = -2


def _walk(k: Kernel, span: Span, start: Index, stop: Index) -> Iterator[Place]:
    """A loop over iterations `start` to `stop` of `span`. It divides once for each inner loop."""
    outer, axis, size = span.split_last()
    if not outer.axes:
        for i in k.loop(start, stop):
            yield {axis: i}
        return
    for run in k.loop(start // size, (stop + size - 1) // size):
        place, first = outer.place(k.value(run)), run * size
        for i in k.loop(most(start - first, 0), least(stop - first, size)):
            yield {**place, axis: i}


def _share(task: Index, each: Dim, total: Dim) -> tuple[Index, Index]:
    """The start and length of a task's share, where each has `each` of `total`."""
    if isinstance(task, int):
        return 0, total
    return task * each, least(total - task * each, each)


def _spread(
    k: Kernel, span: Span, grain: Dim, *leading: Dim
) -> tuple[list[Index], Callable[[], Iterator[Place]]]:
    """Share out `span`, about `grain` elements to a task, with vectors along its last loop.

    There is one such set of tasks for each index into `leading`. Returns this task's index, and
    the loops over its share.
    """
    lanes = k.processor.lanes
    if lanes == 1:
        *index, flat = k.split_tasks(*leading, span.count)
        return index, lambda: iter([span.place(k.value(flat))])
    outer, axis, width = span.split_last()
    columns_each = larger(grain // lanes, 1) * lanes
    rows_each = larger(grain // larger(width, lanes), 1)
    # Rows of a known, modest length stay whole: their tails are then known too.
    whole_rows = isinstance(width, int) and outer.axes and width <= k.processor.grain
    pieces = 1 if whole_rows else ceil_div(width, columns_each)
    *index, band, piece = k.split_tasks(*leading, ceil_div(outer.count, rows_each), pieces)
    first_row, rows = _share(0 if outer.count == 1 else band, rows_each, outer.count)
    first_column, columns = _share(piece, columns_each, width)

    def places() -> Iterator[Place]:
        for place in _walk(k, outer, first_row, first_row + rows):
            if axis < 0:
                yield place
                continue
            for column in k.vectors(columns):
                yield {**place, axis: column + first_column}

    return index, places


def _source_cost(node: Tensor) -> int:
    """The steps that one element of a source takes, from its flops or its input's size."""
    assert node.op
    steps = max(example(node.op.flops(node)), example(node.inputs[0].size))
    return max(steps // max(example(node.size), 1) // 2, _SOURCE_COST)


def _short_and_long(body: Body) -> tuple[int, int] | None:
    """The innermost axis and a long axis to vectorise along, if the innermost is too short."""
    runs, lanes = body.merged_axes(body.order), body.k.processor.lanes
    if body.group.sources or not runs or len(runs[-1]) > 1:
        return None
    (short,), views = runs[-1], (body.layout[x] for x in body.group.reads)
    long = next((view.inner_axis for view in views if view.lies_across(short)), None)
    if long is None or not example(body.shape[short]) * 4 <= lanes <= example(body.shape[long]):
        return None
    return short, long


def emit_map(body: Body) -> None:
    """Emit the kernel of a group that computes each element of its results on its own."""
    k, group, order = body.k, body.group, list(body.order)
    cost = (len(group.nodes) + len(group.stored)) // _FREE_OPERATIONS
    grain = max(k.processor.grain // max(cost, *map(_source_cost, group.sources), 1), 1)
    if (axes := _short_and_long(body)) is None:
        for place in _spread(k, body.span(order), grain)[1]():
            if body.streams and not group.sources:
                body.prefetch(place, _AHEAD)
            body.run(place)
        return
    short, long = axes
    span = body.span([*(axis for axis in order if axis not in axes), long])
    for place in _spread(k, span, grain // _SOURCE_COST)[1]():
        for i in k.loop(body.shape[short]):
            body.run({**place, short: i})


class _Folding:
    """The loops over the terms of a group of reductions, with the elementwise work before them.

    If the innermost axis is reduced, vectors run along it, and their lanes are combined at the end.
    Otherwise each lane has a result of its own.
    """

    def __init__(self, body: Body):
        self._body, fold = body, fold_of(body.group.folds[0])
        axes, self.parts = fold.reduce.axes, fold.parts
        self.kept = kept = body.span([axis for axis in body.order if axis not in axes])
        self.reduced = reduced = body.span([axis for axis in body.order if axis in axes])
        #: The terms in each part.
        self.each = ceil_div(reduced.count, self.parts)
        innermost = [axis for axis in body.order if body.shape[axis] != 1][-1:]
        lanes = body.k.processor.lanes
        terms, results = (example(x.split_last()[2]) for x in (reduced, kept))
        # Along a short axis most lanes would be idle. Loading a long one's singly is faster.
        if set(innermost) & set(kept.axes):
            self.along_rows = 4 * example(kept.count) <= lanes <= terms
        else:
            self.along_rows = lanes > 1 and not 2 * example(reduced.count) <= lanes <= results
        # Several accumulators in rotation hide the latency of adding, without unrolling.
        lone = self.along_rows and terms >= 16 * lanes and len(body.group.folds) == 1
        self._totals = 3 if lone else 1
        # With few terms, the hardware prefetcher follows each of them without our help.
        many = example(reduced.count) > _BLOCK_TERMS
        self._fetches = body.streams and not self.along_rows and results >= 4 * lanes and many

    def share(self, part: Index, place: Place) -> None:
        """Reduce all the terms of this `part` into its result at `place`."""
        start, count = _share(part, self.each, self.reduced.count)
        self.terms(part, place, start, start + count, None)

    def terms(
        self, part: Index, place: Place, start: Index, stop: Index, fresh: Value | None
    ) -> None:
        """Reduce terms `start` to `stop` into the result at `place` of this `part`.

        Where `fresh` is given and false, they are combined with the result that is stored there.
        """
        body, k, folds = self._body, self._body.k, self._body.group.folds
        reducers = [fold_of(node).reduce for node in folds]
        neutrals = [
            k.value(r.neutral(n.dtype), n.dtype) for r, n in zip(reducers, folds, strict=True)
        ]
        wide, index = k.processor.lanes > 1, [part, *body.index(place)]
        rings = [
            [k.variable(neutral.spread() if wide else neutral) for _ in range(self._totals)]
            for neutral in neutrals
        ]
        walk = _walk_in_vectors if self.along_rows else _walk
        for inner in walk(k, self.reduced, start, stop):
            values = body.evaluate({**place, **inner})
            if self._fetches:
                axis = self.reduced.axes[-1]
                body.prefetch({**place, **inner, axis: inner[axis] + _BLOCK_TERMS})
            for node, reducer, ring, neutral in zip(folds, reducers, rings, neutrals, strict=True):
                value = values[node.inputs[0]]
                value = in_active_lanes(k, value, neutral) if self.along_rows else value
                oldest, *others = (total.get() for total in ring)
                turned = [*others, COMBINE[type(reducer)](oldest, value)]
                for total, new in zip(ring, turned, strict=True):
                    total.set(new)
        for node, reducer, ring in zip(folds, reducers, rings, strict=True):
            combine = COMBINE[type(reducer)]
            result = functools.reduce(combine, (total.get() for total in ring))
            if self.along_rows:
                result = across_lanes(k, result, combine)
            elif fresh is not None:
                result = select(fresh, result, combine(body.operand(node)[index], result))
            body.operand(node)[index] = result


def emit_fold(body: Body) -> None:
    """Emit the kernel of a group of reductions.

    A long reduction down columns goes through memory in blocks of rows, and adds each block to the
    stored result.
    """
    k, fold = body.k, _Folding(body)
    kept, parts, each = fold.kept, fold.parts, fold.each
    grain = clamp(k.processor.grain // larger(each, 1), 1, k.processor.grain)
    if fold.along_rows:
        # A row's shares follow each other, as its terms do in memory.
        shares = kept if parts == 1 else Span([*kept.axes, _PART], [*kept.sizes, parts])
        (band,) = k.split_tasks(ceil_div(shares.count, grain))
        first, rows = _share(band, grain, shares.count)
        for place in _walk(k, shares, first, first + rows):
            fold.share(place.get(_PART, 0), place)
        return
    least_columns = k.processor.lanes * (4 if parts == 1 else 32)
    (part,), places = _spread(k, kept, larger(grain, least_columns), parts)
    if k.processor.lanes == 1 or (isinstance(each, int) and each <= 2 * _BLOCK_TERMS):
        for place in places():
            fold.share(part, place)
        return
    start, count = _share(part, each, fold.reduced.count)
    for top in k.loop(start, start + most(count, 1), _BLOCK_TERMS):
        for place in places():
            stop = least(top + _BLOCK_TERMS, start + count)
            fold.terms(part, place, top, stop, k.value(top).equal(start))


def emit_rows(body: Body, axes: Sequence[int], start: Index, stop: Index) -> None:
    """Emit a map or a fold for iterations `start` to `stop` of `axes`, which are not reduced."""
    k, rows = body.k, body.span(axes)
    fold = _Folding(body) if body.group.folds else None
    reduced = fold_of(body.group.folds[0]).reduce.axes if fold else ()
    rest = body.span([axis for axis in body.order if axis not in (*axes, *reduced)])
    walk = _walk if fold and fold.along_rows else _walk_in_vectors
    if rest.axes:
        each = _walk(k, rows, start, stop)
        places = ({**row, **inner} for row in each for inner in walk(k, rest, 0, rest.count))
    else:
        places = (row for row in walk(k, rows, start, stop))
    for place in places:
        if fold:
            for part in k.loop(fold.parts):
                fold.share(part, place)
            continue
        if body.streams:
            body.prefetch(place, _AHEAD)
        body.run(place)


def _walk_in_vectors(k: Kernel, span: Span, start: Index, stop: Index) -> Iterator[Place]:
    """`_walk` with vectors along the innermost loop."""
    outer, axis, size = span.split_last()
    if not outer.axes:
        for i in k.vectors(most(stop - start, 0)):
            yield {axis: i + start}
        return
    for run in k.loop(start // size, (most(stop, 0) + size - 1) // size):
        place, first = outer.place(k.value(run)), most(start - run * size, 0)
        for i in k.vectors(most(least(stop - run * size, size) - first, 0)):
            yield {**place, axis: i + first}


def across_lanes(k: Kernel, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """The lanes of `vector` combined into one scalar, in a butterfly."""
    lanes = distance = k.processor.lanes
    while (distance := distance // 2) > 0:
        vector = combine(vector, k.shuffle(vector, vector, [i ^ distance for i in range(lanes)]))
    return k.lane(vector, 0)
