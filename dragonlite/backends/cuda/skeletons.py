"""The GPU's loops around a fused group: which thread takes which elements.

Neighbouring threads take neighbouring addresses, four elements each where the shape allows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from dragonlite.backends.cuda.alignment import LANES, in_whole_vectors
from dragonlite.backends.cuda.buffers import COUNTERS
from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.backends.cuda.chains import row_axes, row_length, shares_of
from dragonlite.backends.cuda.printer import WARP_THREADS
from dragonlite.core.dtypes import BOOL, UINT32
from dragonlite.core.sizes import Dim, ceil_div, example, product, round_up
from dragonlite.graph.op import Contraction
from dragonlite.graph.primitives.pooling import PoolPass
from dragonlite.kernels.body import Body, Place, Span, fold_of
from dragonlite.kernels.language import Address, Kernel, Processor
from dragonlite.kernels.skeletons import COMBINE
from dragonlite.kernels.teams import across_threads
from dragonlite.kernels.values import Index, Value, least, most, select

#: For the shared kernels that bring their own loops, and give a thread one element at a time.
SCALAR = Processor(lanes=1, grain=64, shares=1024, is_gpu=True, block=BLOCK_THREADS)
VECTOR = replace(SCALAR, lanes=LANES)

#: A smaller tensor leaves threads idle, so each should take only one element.
LEAST_FOR_VECTORS = 1 << 16
# Fewer terms for a thread do not repay the exchanges that combine them.
_LEAST_TERMS = 4
# So many threads side by side read a 32-byte sector of floats, or a cache line of vectors.
_LEAST_ABREAST = 8
# About half of what an A100 or an H100 holds at once.
_WARPS_TO_FILL_A_GPU = 4096


def _repays_vectors(body: Body) -> bool:
    return example(product(body.shape)) >= LEAST_FOR_VECTORS


def _vector_at(k: Kernel, span: Span, flat: Index) -> Place:
    place = span.place(k.value(flat))
    return {**place, span.axes[-1]: k.across(place[span.axes[-1]])}


def emit_map(body: Body, anchor_at: Callable[[Place], Value] | None = None) -> None:
    """A group with no fold. `anchor_at` loads what a library has left for the group's anchor."""
    k, span = body.k, body.span(body.order)

    def run(place: Place) -> None:
        body.run(place, anchor_at(place) if anchor_at else None)

    whole = in_whole_vectors(span.split_last()[2])
    # Windows are walked in vectors only along the channels, and plain products never.
    scalar = Contraction if span.axes[-1:] == [1] else Contraction | PoolPass
    sums = any(isinstance(x.op, scalar) for x in body.group.sources)
    # Ragged rows would start off the boundaries that wide accesses need.
    if sums or not _repays_vectors(body) or not (whole or len(span.axes) == 1):
        run(span.place(k.value(k.split_tasks(span.count)[0])))
        return
    first = k.value(k.split_tasks(ceil_div(span.count, LANES))[0]) * LANES
    if whole:
        run(_vector_at(k, span, first))
        return
    with k.when(first + LANES <= span.count):
        run(_vector_at(k, span, first))
    with k.when(first + LANES > span.count):
        for i in k.loop(first, span.count):
            run(span.place(k.value(i)))


def _power_of_two(number: int, limit: int) -> int:
    """The least power of two that reaches `number`, but no more than `limit`."""
    return min(1 << max(number - 1, 0).bit_length(), limit)


class _Team:
    """The threads that share one row of a chain, or one share of that row.

    They lie side by side if the terms do. Otherwise neighbouring threads take neighbouring rows.
    """

    def __init__(self, body: Body, alone: bool):
        """`body` is the chain's head.

        Its row axes are merged only if it is `alone`, since later groups may have other strides.
        """
        k, head = body.k, body.group
        self._k, self._head, self._shares = k, head, shares_of(head)
        long_axes = [axis for axis in body.order if body.shape[axis] != 1]
        kept = [axis for axis in long_axes if axis in row_axes(head, head)]
        # Whether the terms of one row lie side by side in memory.
        along = not kept or kept[-1] != long_axes[-1]
        if along and head.reads:  # the rows of one block then find the largest operand in its cache
            largest = max((body.layout[x] for x in head.reads), key=lambda x: example(x.base.size))
            kept.sort(key=lambda axis: largest.strides[axis] == 0)
        rows = body.span(kept) if alone else Span(kept, [body.shape[axis] for axis in kept])
        self._each = row_length(head, head)
        if self._shares != 1:
            self._each = round_up(ceil_div(self._each, self._shares), LANES)
        wide = _repays_vectors(body)
        self._wide_rows = wide and not along and in_whole_vectors(rows.sizes[-1])
        self._wide_terms, self._one_row = wide and along, not kept

        count: Dim = rows.count // LANES if self._wide_rows else rows.count
        abreast = 1 if along else _power_of_two(example(count), _LEAST_ABREAST)
        self.size = _power_of_two(example(self._each) // _LEAST_TERMS, BLOCK_THREADS // abreast)
        if along and example(count * self._shares) >= _WARPS_TO_FILL_A_GPU:
            self.size = min(self.size, WARP_THREADS)  # a warp needs no barrier to combine its sums
        teams = BLOCK_THREADS // self.size
        self._spacing = 1 if along else teams

        inner = (teams, self.size) if along else (self.size, teams)
        self._blocks = ceil_div(count, teams)
        self._share, self._block, *thread = k.split_tasks(self._shares, self._blocks, *inner)
        slot, self._member = map(k.value, thread if along else reversed(thread))
        # Spare teams have no terms, but must reach every exchange and barrier.
        row = slot + self._block * teams
        self._wanted, row = row < count, least(row, count - 1)
        self._row = _vector_at(k, rows, row * LANES) if self._wide_rows else rows.place(row)
        self._leads = self._wanted & self._member.equal(0)

    def _row_in(self, body: Body) -> Place:
        """The team's row, on the axes of a body of the chain."""
        pairs = zip(row_axes(self._head, self._head), row_axes(self._head, body.group), strict=True)
        return {own: self._row[axis] for axis, own in pairs if axis in self._row}

    def _walks(self, body: Body) -> Iterator[tuple[Iterator[Place], bool]]:
        """The loops over this thread's terms, and whether each takes them in vectors."""
        k, row, rows = self._k, self._row_in(body), row_axes(self._head, body.group)
        span = body.span([axis for axis in body.order if axis not in rows])
        start, stop = k.value(0), k.value(span.count)
        if shares_of(body.group) != 1:
            start = k.value(self._share) * self._each
            stop = least(start + self._each, stop)
        stop = select(self._wanted, stop, 0)
        whole = in_whole_vectors(span.split_last()[2])
        if self._wide_terms and (whole or (self._one_row and len(span.axes) == 1)):
            firsts = k.loop(start + self._member * LANES, stop - (LANES - 1), self.size * LANES)
            yield (row | _vector_at(k, span, i) for i in firsts), True
            if whole:
                return
            start = start + most(stop - start, 0) // LANES * LANES
        terms = k.loop(start + self._member, stop, self.size)
        yield (row | span.place(k.value(i)) for i in terms), False

    def run(self, body: Body) -> None:
        """Compute and store the team's row of one group of the chain."""
        if body.group.folds:
            self._fold(body)
        elif row_length(self._head, body.group) == 1:
            with self._k.when(self._leads):
                body.run(self._row_in(body))
        else:
            for places, _ in self._walks(body):
                for place in places:
                    body.run(place)

    def _fold(self, body: Body) -> None:
        k, folds, results = self._k, _Folds(body), []
        for places, wide in self._walks(body):
            totals = folds.over(places, wide or self._wide_rows)
            results += [[k.lane(x, i) for x in totals] for i in range(LANES)] if wide else [totals]
        totals = functools.reduce(folds.combined, results)
        totals = across_threads(k, totals, folds.combined, self.size, self._spacing)
        share = self._share if shares_of(body.group) != 1 else 0
        with k.when(self._leads):
            for node, total in zip(body.group.folds, totals, strict=True):
                body.operand(node)[[share, *body.index(self._row_in(body))]] = total

    def is_last_of_shares(self, counters: Counters) -> Value:
        """Whether this block is the last to have stored its share of its rows."""
        k = self._k
        counter = k.pointer(counters.take(self._blocks)) + self._block
        return k.here("arrive", (counter.address, k.value(self._shares)), BOOL)


class Counters:
    """Allots each chain of a launch the atomic counters that tell which block finishes last."""

    def __init__(self) -> None:
        self._end: Dim = 0

    def take(self, count: Dim) -> Address:
        start, self._end = self._end, self._end + count * UINT32.itemsize
        return Address(COUNTERS, start, self._end, UINT32)


class _Folds:
    """The folds of a group, which all walk the same terms."""

    def __init__(self, body: Body):
        self._body, self._nodes = body, body.group.folds
        self._reduce = [fold_of(node).reduce for node in self._nodes]

    def over(self, places: Iterable[Place], vectors: bool) -> list[Value]:
        """The totals over `places`, where the group's other results are stored on the way."""
        body, totals = self._body, []
        for node, reduce in zip(self._nodes, self._reduce, strict=True):
            neutral = body.k.value(reduce.neutral(node.dtype), node.dtype)
            totals.append(body.k.variable(neutral.spread() if vectors else neutral))
        for place in places:
            values = body.evaluate(place)
            for node in (x for x in body.group.stored if x not in self._nodes):
                body.operand(node)[body.index(place)] = values[node]
            terms = [values[node.inputs[0]] for node in self._nodes]
            combined = self.combined([total.get() for total in totals], terms)
            for total, value in zip(totals, combined, strict=True):
                total.set(value)
        return [total.get() for total in totals]

    def combined(self, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        return [COMBINE[type(r)](a, b) for r, a, b in zip(self._reduce, left, right, strict=True)]


def emit_chain(bodies: Sequence[Body], counters: Counters) -> None:
    """The groups of a chain in turn, each row by one team."""
    head, *rest = bodies
    k, team = head.k, _Team(head, alone=not rest)
    team.run(head)
    is_cut = bool(rest) and shares_of(head.group) != 1
    with k.when(team.is_last_of_shares(counters)) if is_cut else nullcontext():
        for body in rest:
            if team.size > 1:
                k.barrier()
            team.run(body)
