"""The GPU's loops around a fused group: which thread takes which elements.

Neighbouring threads take neighbouring addresses, four elements each where the shape allows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from dragonlite.backends.cuda.alignment import LANES, in_whole_vectors
from dragonlite.backends.cuda.printer import BLOCK_THREADS, WARP_THREADS
from dragonlite.core.dtypes import BOOL
from dragonlite.core.sizes import Dim, ceil_div, example, product, round_up
from dragonlite.graph.op import Contraction
from dragonlite.kernels.body import Body, Place, Span, fold_of
from dragonlite.kernels.language import Kernel, Processor
from dragonlite.kernels.skeletons import COMBINE
from dragonlite.kernels.values import Index, Value, least, most, select

#: For the shared kernels that bring their own loops, and give a thread one element at a time.
SCALAR = Processor(lanes=1, grain=64, shares=1024, is_gpu=True)
VECTOR = replace(SCALAR, lanes=LANES)

#: A smaller tensor leaves threads idle, so each should take only one element.
LEAST_FOR_VECTORS = 1 << 16
# Fewer terms for a thread do not repay the exchanges that combine them.
_LEAST_TERMS = 4
# So many threads side by side read a 32-byte sector of floats, or a cache line of vectors.
_LEAST_ABREAST = 8


def _repays_vectors(body: Body) -> bool:
    return example(product(body.shape)) >= LEAST_FOR_VECTORS


def _vector_at(k: Kernel, span: Span, flat: Index) -> Place:
    place = span.place(k.value(flat))
    return {**place, span.axes[-1]: k.across(place[span.axes[-1]])}


def emit_map(body: Body, anchor_at: Callable[[Body, Place], Value] | None = None) -> None:
    k, span = body.k, body.span(body.order)

    def run(place: Place) -> None:
        body.run(place, anchor_at(body, place) if anchor_at else None)

    whole = in_whole_vectors(span.split_last()[2])
    sums = any(isinstance(x.op, Contraction) for x in body.group.sources)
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
    """The least that reaches `number`, but no more than `limit`."""
    return min(1 << max(number - 1, 0).bit_length(), limit)


class _Team:
    """The threads that share a *row*: the terms of one result of a fold, or one share of them.

    They lie side by side if the terms do. Otherwise neighbouring threads take neighbouring rows.
    """

    def __init__(self, body: Body, alone: bool):
        """Unless `body` is `alone` in its kernel, nothing may depend on its strides."""
        k, fold = body.k, fold_of(body.group.folds[0])
        self._k, self._axes = k, fold.reduce.axes
        long_axes = [axis for axis in body.order if body.shape[axis] != 1]
        kept = [axis for axis in long_axes if axis not in self._axes]
        rows = body.span(kept) if alone else Span(kept, [body.shape[axis] for axis in kept])
        terms = each = product(body.shape[axis] for axis in self._axes)
        if fold.parts != 1:
            each = round_up(ceil_div(terms, fold.parts), LANES)
        along = not kept or kept[-1] != long_axes[-1]
        wide = _repays_vectors(body)
        self._wide_rows = wide and alone and not along and in_whole_vectors(rows.sizes[-1])
        self._wide_terms, self._one_row = wide and along, not kept

        count: Dim = rows.count // LANES if self._wide_rows else rows.count
        abreast = 1 if along else _power_of_two(example(count), _LEAST_ABREAST)
        self.size = _power_of_two(example(each) // _LEAST_TERMS, BLOCK_THREADS // abreast)
        if along and example(count) >= BLOCK_THREADS * WARP_THREADS:
            self.size = min(self.size, WARP_THREADS)  # the rows fill the GPU: spare the barriers
        teams = BLOCK_THREADS // self.size
        self._spacing = 1 if along else teams

        inner = (teams, self.size) if along else (self.size, teams)
        self._part, block, *thread = k.split_tasks(fold.parts, ceil_div(count, teams), *inner)
        slot, self._member = map(k.value, thread if along else reversed(thread))
        # Spare teams have no terms, but must reach every exchange and barrier.
        row = slot + block * teams
        wanted, row = row < count, least(row, count - 1)
        self._place = _vector_at(k, rows, row * LANES) if self._wide_rows else rows.place(row)
        self._leads = wanted & self._member.equal(0)
        self._start = k.value(self._part) * each
        self._stop = select(wanted, least(self._start + each, terms), 0)

    def _walks(self, body: Body) -> Iterator[tuple[Iterator[Place], bool]]:
        """The loops over this thread's terms, and whether each takes them in vectors."""
        k, start, stop = self._k, self._start, self._stop
        span = body.span([axis for axis in body.order if axis in self._axes])
        whole = in_whole_vectors(span.split_last()[2])
        if self._wide_terms and (whole or (self._one_row and len(span.axes) == 1)):
            firsts = k.loop(start + self._member * LANES, stop - (LANES - 1), self.size * LANES)
            yield (self._place | _vector_at(k, span, i) for i in firsts), True
            if whole:
                return
            start = start + most(stop - start, 0) // LANES * LANES
        terms = k.loop(start + self._member, stop, self.size)
        yield (self._place | span.place(k.value(i)) for i in terms), False

    def map(self, body: Body) -> None:
        if all(body.shape[axis] == 1 for axis in self._axes):
            with self._k.when(self._leads):
                body.run(self._place)
            return
        for places, _ in self._walks(body):
            for place in places:
                body.run(place)

    def fold(self, body: Body) -> None:
        k, folds, results = self._k, _Folds(body), []
        for places, wide in self._walks(body):
            totals = folds.over(places, wide or self._wide_rows)
            results += [[k.lane(x, i) for x in totals] for i in range(LANES)] if wide else [totals]
        totals = functools.reduce(folds.combined, results)
        # A butterfly: its order is fixed, so every run gives the same bits.
        for level in range(self.size.bit_length() - 1):
            distance = self._spacing << level
            theirs = [k.here("exchange", (x,), x.dtype, x.vector, distance) for x in totals]
            totals = folds.combined(totals, theirs)
        with k.when(self._leads):
            for node, total in zip(body.group.folds, totals, strict=True):
                body.operand(node)[[self._part, *body.index(self._place)]] = total


class _Folds:
    """The folds of a group, which all walk the same terms."""

    def __init__(self, body: Body):
        self._body, self._nodes = body, body.group.folds
        self._reduce = [fold_of(node).reduce for node in self._nodes]

    def over(self, places: Iterable[Place], vectors: bool) -> list[Value]:
        k, totals = self._body.k, []
        for node, reduce in zip(self._nodes, self._reduce, strict=True):
            neutral = k.value(reduce.neutral(node.dtype), node.dtype)
            totals.append(k.variable(neutral.spread() if vectors else neutral))
        for place in places:
            values = self._body.evaluate(place)
            terms = [values[node.inputs[0]] for node in self._nodes]
            combined = self.combined([total.get() for total in totals], terms)
            for total, value in zip(totals, combined, strict=True):
                total.set(value)
        return [total.get() for total in totals]

    def combined(self, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        return [COMBINE[type(r)](a, b) for r, a, b in zip(self._reduce, left, right, strict=True)]


def emit_rows(bodies: Sequence[Body]) -> None:
    """A fold, and then any groups that need only the same row of what came before."""
    team = _Team(bodies[0], alone=len(bodies) == 1)
    for body in bodies:
        if body is not bodies[0] and team.size > 1:
            body.k.here("barrier", (), BOOL)
        if body.group.folds:
            team.fold(body)
        else:
            team.map(body)
