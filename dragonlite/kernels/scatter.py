"""The kernel of `ScatterAdd`, and the rules that let one launch do the work around it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from dragonlite.compiler.rewrite import rule
from dragonlite.core.dtypes import is_float
from dragonlite.core.sizes import Dim, Shape, ceil_div, clamp, larger, product, smaller
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.elementwise import Add, Multiply
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.primitives.views import Broadcast, Full, Reshape
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of, rows_of_task
from dragonlite.kernels.sources.parts import clamped
from dragonlite.kernels.values import Index, Value, least
from dragonlite.ops.array import full

# Threads that keep a GPU busy, for each share of a reduction.
_THREADS_PER_SHARE = 64
# Every band reads all the indices, so there is a limit to how many pay.
_MAX_BANDS = 128
# On a CPU, testing an index against a band takes as long as moving so many elements.
_TEST_COST = 32
# Tasks that share out a row take at least so many columns, so as not to share cache lines.
_LEAST_COLUMNS = 64
_MOST_TERMS = 4


class _Term(NamedTuple):
    """`values * weights`, each to be added at the place that `indices` give."""

    values: Operand
    weights: Operand
    indices: Sequence[Operand]


class _Loop(NamedTuple):
    axis: int
    start: Index
    trips: Index


def _nest(k: Kernel, loops: Sequence[_Loop], place: Place) -> Iterator[Place]:
    """Nested loops from `place`, of which the innermost takes a vector at a time."""
    if not loops:
        yield place
        return
    (axis, start, count), *inner = loops
    for i in k.loop(count) if inner else k.vectors(count):
        yield from _nest(k, inner, {**place, axis: i + start})


def _whole(axes: Sequence[int], shape: Shape) -> list[_Loop]:
    return [_Loop(axis, 0, shape[axis]) for axis in axes]


def _merged(loops: Sequence[_Loop], shape: Shape, operands: Sequence[Operand]) -> list[_Loop]:
    """`loops`, where one over a whole axis joins the one around it if the operands allow."""
    merged: list[_Loop] = []
    for loop in loops:
        axis, size = loop.axis, shape[loop.axis]
        whole = bool(merged) and not isinstance(loop.trips, Value) and loop.trips == size
        if whole and all(x.strides[merged[-1].axis] == x.strides[axis] * size for x in operands):
            outer = merged.pop()
            loop = _Loop(axis, outer.start * size, outer.trips * size)
        merged.append(loop)
    return merged


@dataclass(frozen=True)
class BandedScatter(RowKernel):
    """A scatter-add of a few terms onto a tensor, at indices along one axis or several.

    Each term is values, weights, and an index for each of `axes`. The last input is the tensor. A
    task copies its own part of that, and then adds the values that fall there. The parts are places
    on the other axes and, where those are too few, *bands* of the outermost indexed axis.
    """

    axes: tuple[int, ...]
    overwrite: bool

    def order(self, ndim: int) -> None:
        return None

    def infer(self, *inputs: Tensor) -> Spec:
        return Spec(inputs[-1].shape, inputs[-1].dtype)

    def emit(self, body: Body, *operands: Operand) -> None:
        k, y, start, each = body.k, result_of(body), operands[-1], 2 + len(self.axes)
        parts = (operands[i : i + each] for i in range(0, len(operands) - 1, each))
        terms = [_Term(values, weights, indices) for values, weights, *indices in parts]
        given, on_cpu = terms[0].values.shape, k.processor.lanes > 1

        order = [axis for axis in body.order if axis in self.axes or y.shape[axis] != 1]
        if not on_cpu:
            order.sort(key=lambda axis: axis in self.axes)
        places = [place for place, axis in enumerate(order) if axis in self.axes]
        outer, (top, *middle) = order[: places[0]], order[places[0] : places[-1] + 1]
        rest = order[places[-1] + 1 :]
        tops = [term.indices[self.axes.index(top)] for term in terms]

        work = sum(product(shape[a] for a in (top, *middle, *rest)) for shape in (given, y.shape))
        wanted: Dim = k.processor.shares * (1 if on_cpu else _THREADS_PER_SHARE)
        wanted = wanted // larger(product(y.shape[axis] for axis in outer), 1)
        # A band is tested once for each index along `top`, and then the inner loops run.
        banded = all(index.strides[axis] == 0 for index in tops for axis in (*middle, *rest))
        banded &= bool(middle or rest or not on_cpu)
        most = smaller(work // larger(given[top] * _TEST_COST, 1), work // k.processor.grain)
        bands = clamp(wanted, 1, most if on_cpu else _MAX_BANDS) if banded else 1
        tall = larger(ceil_div(y.shape[top], bands), 1)
        width = y.shape[rest[0]] if rest and not banded else 1
        wide = ceil_div(_LEAST_COLUMNS, larger(product(y.shape[axis] for axis in rest[1:]), 1))
        wide = larger(ceil_div(width, larger(wanted, 1)), wide)
        counts = ceil_div(y.shape[top], tall), ceil_div(width, wide)

        for (band, piece), place in rows_of_task(body, outer, work, *counts):
            low, high = band * tall, least((band + 1) * tall, y.shape[top])
            columns = _whole(rest, y.shape)
            if width != 1:
                columns[0] = _Loop(rest[0], piece * wide, least(width - piece * wide, wide))
            own = [_Loop(top, low, high - low), *_whole(middle, y.shape), *columns]
            for at in _nest(k, _merged(own, y.shape, [y, start]), place):
                y[body.index(at)] = start[body.index(at)]
            inner = _whole(middle, given) + _merged(columns, y.shape, [y, *operands[:-1]])
            if not banded:
                for at in _nest(k, _whole([top], given) + inner, place):
                    for term in terms:
                        self._add(body, term, at)
                continue
            for i in k.loop(given[top]):
                for term, index in zip(terms, tops, strict=True):
                    chosen = clamped(index[body.index(row := {**place, top: i})], y.shape[top])
                    with k.when((chosen >= low) & (chosen < high)):
                        for at in _nest(k, inner, row):
                            self._add(body, term, at, {top: chosen})

    def _add(self, body: Body, term: _Term, at: Place, known: Place | None = None) -> None:
        """Add the term's values at `at`, which may be a vector. Some indices may be `known`."""
        k, y, source = body.k, result_of(body), body.index(at)
        pairs = zip(self.axes, term.indices, strict=True)
        chosen = {a: clamped(index[source], y.shape[a]) for a, index in pairs} | (known or {})
        offset, value = k.value(y.offset(body.index(at | chosen))), term.values[source]
        if is_float(value.dtype):
            value = value * term.weights[source]

        def add(offset: Value, value: Value) -> None:
            y.pointer[offset] = value if self.overwrite else y.pointer[offset] + value

        if not any(isinstance(i, Value) and i.vector for i in source) or offset.as_ramp():
            add(offset, value)
            return
        # Lanes may clash, so they take turns. Indices that are loaded first wait for no store.
        for lane in range(k.active if isinstance(k.active, int) else k.processor.lanes - 1):
            with nullcontext() if isinstance(k.active, int) else k.when(k.active > lane):
                add(k.lane(offset, lane), k.lane(value, lane))


def _onto_zeros(x: Tensor) -> tuple[BandedScatter, Sequence[Tensor]] | None:
    """The operator and the terms of `x`, if `x` is a scatter-add onto zeros."""
    node = x.inputs[0] if isinstance(x.op, Reshape) and x.inputs[0].shape == x.shape else x
    if not isinstance(node.op, BandedScatter) or node.op.overwrite:
        return None
    *terms, start = node.inputs
    return (node.op, terms) if start.op == Full(0, x.shape, x.dtype) else None


def _weighted(values: Tensor) -> tuple[Tensor, Tensor]:
    """`values` as two factors, so that a product with a small tensor is never stored."""
    if isinstance(values.op, Multiply) and is_float(values.dtype):
        for whole, small in (values.inputs, values.inputs[::-1]):
            if isinstance(small.op, Broadcast):
                return whole, small
    return values, full(1, values.shape, values.dtype)


@rule(ScatterAdd)
def scatter(op: ScatterAdd, values: Tensor, index: Tensor) -> Tensor:
    """Lower a `ScatterAdd`. Two along different axes, as in a padding's gradient, become one."""
    zeros = full(0, op(values, index).shape, values.dtype)
    if not op.overwrite and (inner := _onto_zeros(values)):
        kernel, terms = inner
        apart = all(axis != op.axis and index.shape[axis] == 1 for axis in kernel.axes)
        if apart and len(terms) == 2 + len(kernel.axes):
            return replace(kernel, axes=(*kernel.axes, op.axis)).stored(*terms, index, zeros)
    return BandedScatter((op.axis,), op.overwrite).stored(*_weighted(values), index, zeros)


@rule(Add)
def scatter_onto(op: Add, a: Tensor, b: Tensor) -> Tensor | None:
    """Fold an addition into a scatter: as the tensor that it starts from, or as further terms."""
    first, second = _onto_zeros(a), _onto_zeros(b)
    if first and second and first[0] == second[0] and first[1][0].shape == second[1][0].shape:
        kernel, terms = first[0], [*first[1], *second[1]]
        if len(terms) <= _MOST_TERMS * (2 + len(kernel.axes)):
            return kernel.stored(*terms, full(0, a.shape, a.dtype))
    if second:
        return second[0].stored(*second[1], a)
    return first[0].stored(*first[1], b) if first else None
