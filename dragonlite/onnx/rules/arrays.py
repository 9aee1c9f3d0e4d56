"""The ONNX rules for views, indexing, reductions and products."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import BOOL, INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, Size, replaced
from dragonlite.graph.op import Op, Spec
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.gather import Gather, ScatterAdd
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.primitives.nonzero import TruePlaces
from dragonlite.graph.primitives.ranking import TopIndices
from dragonlite.graph.primitives.reduce import Max, Reduce, Sum
from dragonlite.graph.primitives.views import (
    Arange,
    Broadcast,
    Full,
    Pad,
    Reshape,
    Slice,
    Transpose,
)
from dragonlite.graph.specialization import StandIn
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.rules.elementwise import wide
from dragonlite.onnx.writer import Writer, Written, rule
from dragonlite.ops.activation import LogSoftmax, Softmax


@dataclass(frozen=True)
class Mean(Op):
    """A sum over its count of terms. As one node, it needs no arithmetic on shapes."""

    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        return Sum(self.axes).infer(x)

    def reference(self, x: Array) -> Array:
        return np.asarray(x.mean(self.axes, keepdims=True))


@rule(Full)
def _full(w: Writer, op: Full, y: Tensor) -> Written:
    if isinstance(op.value, Size):
        value = w.cast(w.sizes.scalar(op.value), y.dtype)
    else:
        value = w.constant(Full(op.value, (), y.dtype).reference(), y.dtype)
    return Written(value, frozenset(range(y.ndim)))


@rule(Broadcast)
def _broadcast(w: Writer, op: Op, y: Tensor, x: Tensor) -> Written:
    value, short = w.written[x]
    grown = {axis for axis, dim in enumerate(x.shape) if dim == 1 != y.shape[axis]}
    return Written(value, short | grown)


@rule(Arange)
def _arange(w: Writer, op: Arange, y: Tensor) -> OnnxValue:
    return w.add("Range", 0, w.sizes.scalar(op.count), 1)


@rule(StandIn)
def _stand_in(w: Writer, op: Op, y: Tensor, x: Tensor) -> OnnxValue:
    return w[x]


@rule(Reshape)
def _reshape(w: Writer, op: Op, y: Tensor, x: Tensor) -> OnnxValue:
    # A 0 copies the input's size, which spares most nets any arithmetic on shapes.
    same = dict(enumerate(x.shape))
    dims = [0 if isinstance(d, Size) and same.get(i) is d else d for i, d in enumerate(y.shape)]
    if 0 not in y.shape and not any(isinstance(dim, Size) for dim in dims):
        return w.add("Reshape", w[x], dims)
    return w.reshape(w[x], y.shape)


@rule(Transpose)
def _transpose(w: Writer, op: Transpose, y: Tensor, x: Tensor) -> OnnxValue:
    return w.add("Transpose", w[x], perm=op.axes) if y.ndim > 1 else w[x]


def sliced(w: Writer, x: OnnxValue, cuts: dict[int, tuple[Dim, Dim]]) -> OnnxValue:
    """A slice of `x`. `cuts` has a start and a length for some of its axes."""
    if not cuts:
        return x
    starts = w.sizes.vector([start for start, _ in cuts.values()])
    ends = w.sizes.vector([start + count for start, count in cuts.values()])
    return w.add("Slice", x, starts, ends, list(cuts))


@rule(Slice)
def _slice(w: Writer, op: Slice, y: Tensor, x: Tensor) -> OnnxValue:
    boxes = enumerate(zip(op.starts, y.shape, strict=True))
    return sliced(w, w[x], {axis: cut for axis, cut in boxes if cut != (0, x.shape[axis])})


@rule(Pad)
def _pad(w: Writer, op: Pad, y: Tensor, x: Tensor) -> OnnxValue:
    after = [new - start - old for new, start, old in zip(y.shape, op.starts, x.shape, strict=True)]
    margins = w.sizes.vector([*op.starts, *after])
    return w.cast(w.add("Pad", w.cast(w[x], wide(x.dtype)), margins), y.dtype) if y.ndim else w[x]


@rule(Concat)
def _concat(w: Writer, op: Concat, y: Tensor, *parts: Tensor) -> OnnxValue:
    return w.add("Concat", *(w[x] for x in parts), axis=op.axis)


def _reduced(w: Writer, kind: str, x: OnnxValue, axes: tuple[int, ...]) -> OnnxValue:
    """Two axes at a time, from the last: OpenCV's result for three is wrong."""
    for stop in range(len(axes), 0, -2):
        x = w.add(kind, x, list(axes[max(stop - 2, 0) : stop]))
    return x


@rule(Sum, Max)
def _reduce(w: Writer, op: Reduce, y: Tensor, x: Tensor) -> OnnxValue:
    if not op.axes:
        return w[x]
    kind = f"Reduce{type(op).__name__}"
    return w.cast(_reduced(w, kind, w.cast(w[x], wide(x.dtype)), op.axes), y.dtype)


@rule(Mean)
def _mean(w: Writer, op: Mean, y: Tensor, x: Tensor) -> OnnxValue:
    if x.ndim == 4 and op.axes == (2, 3):
        return w.add("GlobalAveragePool", w[x])
    return _reduced(w, "ReduceMean", w[x], op.axes)


@rule(Softmax, LogSoftmax)
def _softmax(w: Writer, op: Softmax | LogSoftmax, y: Tensor, x: Tensor) -> OnnxValue:
    return w.add(type(op).__name__, w[x], axis=op.axis)


@rule(MatrixProduct)
def _matmul(w: Writer, op: Op, y: Tensor, *factors: Tensor) -> OnnxValue:
    return w.cast(w.add("MatMul", *(w.cast(w[x], wide(x.dtype)) for x in factors)), y.dtype)


def _clamped(w: Writer, index: Tensor, size: Dim) -> OnnxValue:
    if (known := w[index].array) is not None and isinstance(size, int):
        return w.constant(known.clip(0, size - 1), index.dtype)
    # Not Clip, whose integer limits OpenCV misreads.
    return w.add("Min", w.add("Max", w[index], 0), w.sizes.scalar(size - 1))


def _spread(w: Writer, places: OnnxValue, index: Tensor, shape: Shape) -> OnnxValue:
    dims = [new if old == 1 else 1 for old, new in zip(index.shape, shape, strict=True)]
    return w.add("Expand", places, w.sizes.vector(dims)) if set(dims) != {1} else places


def _flat(w: Writer, x: OnnxValue) -> OnnxValue:
    return w.add("Reshape", x, [-1]) if x.array is None else w.constant(x.array.ravel(), x.dtype)


@rule(Gather)
def _gather(w: Writer, op: Gather, y: Tensor, x: Tensor, index: Tensor) -> OnnxValue:
    places = _clamped(w, index, x.shape[op.axis])
    if set(replaced(index.shape, op.axis, 1)) == {1}:
        return w.add("Gather", w[x], _flat(w, places), axis=op.axis)
    return w.add("GatherElements", w[x], _spread(w, places, index, y.shape), axis=op.axis)


@rule(ScatterAdd)
def _scatter(w: Writer, op: ScatterAdd, y: Tensor, values: Tensor, index: Tensor) -> OnnxValue:
    places = _spread(w, _clamped(w, index, op.size), index, values.shape)
    given, shape = w.cast(w[values], wide(y.dtype)), w.sizes.vector(y.shape)
    if not op.overwrite:
        zeros = w.add("Expand", w.constant(0, given.dtype), shape)
        sums = w.add("ScatterElements", zeros, places, given, axis=op.axis, reduction="add")
        return w.cast(sums, y.dtype)
    # ONNX leaves open which of several values stays, so find the last one for each place.
    turns = w.add("Range", 0, w.sizes.scalar(values.shape[op.axis]), 1)
    turns = w.add("Reshape", turns, list(replaced((1,) * y.ndim, op.axis, -1)))
    turns = w.add("Expand", turns, w.add("Shape", places))
    nobody = w.add("Expand", w.constant(-1), shape)
    last = w.add("ScatterElements", nobody, places, turns, axis=op.axis, reduction="max")
    found = w.add("GatherElements", given, last, axis=op.axis)
    return w.cast(w.where(w.test("LessOrEqual", 0, last), found, 0), y.dtype)


@rule(TopIndices)
def _top_indices(w: Writer, op: TopIndices, y: Tensor, x: Tensor) -> OnnxValue:
    values = w.cast(w[x], wide(x.dtype))
    if op.last_wins:  # in ONNX the first does
        values = w.add("Slice", values, [-1], [-(2**63)], [op.axis], [-1])
    inputs = values, w.sizes.size(op.count)
    places = w.several("TopK", inputs, [values.dtype, INT64], axis=op.axis)[1]
    return w.add("Sub", w.sizes.scalar(x.shape[op.axis] - 1), places) if op.last_wins else places


@rule(TruePlaces)
def _true_places(w: Writer, op: Op, y: Tensor, mask: Tensor) -> OnnxValue:
    flat = w.add("Reshape", w.cast(w[mask], BOOL), [-1])
    return w.add("Squeeze", w.add("NonZero", flat, dtype=INT64), [0])
