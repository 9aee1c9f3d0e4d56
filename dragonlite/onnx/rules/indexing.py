"""Gathers, scatters and masks, to ONNX and from it."""

from __future__ import annotations

import operator

import numpy as np

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, INT64, is_float
from dragonlite.core.sizes import Dim, Shape, product, replaced
from dragonlite.errors import BadIndexError
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.op import Op, normalize_axis
from dragonlite.graph.primitives.gather import Gather, ScatterAdd, take_unchecked
from dragonlite.graph.primitives.nonzero import TruePlaces
from dragonlite.graph.primitives.views import Slice
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads
from dragonlite.onnx.types import wide
from dragonlite.onnx.writer import Writer, rule
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.settings import one_of


def _clamped(w: Writer, index: Tensor, size: Dim) -> OnnxValue:
    """`index` limited to an axis of this size, as our gathers and scatters limit it."""
    if (known := w[index].array) is not None and isinstance(size, int):
        return w.constant(known.clip(0, size - 1), index.dtype)
    # Not Clip, whose integer limits OpenCV misreads.
    return w.add("Min", w.add("Max", w[index], 0), w.sizes.scalar(size - 1))


def _spread(w: Writer, places: OnnxValue, index: Tensor, shape: Shape) -> OnnxValue:
    """`places`, the value of `index`, broadcast to `shape`."""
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


@rule(TruePlaces)
def _true_places(w: Writer, op: Op, y: Tensor, mask: Tensor) -> OnnxValue:
    flat = w.add("Reshape", w.cast(w[mask], BOOL), [-1])
    return w.add("Squeeze", w.add("NonZero", flat, dtype=INT64), [0])


def _places(n: Node, indices: Tensor, size: Dim) -> Tensor:
    """`indices` checked against `size`, with the negative ones counted from the end."""
    known = n.known.literal(indices)
    if known is not None and known.dtype != object and isinstance(size, int):
        if known.size and not -size <= known.min() <= known.max() < size:
            raise BadIndexError(f"the indices {known.ravel().tolist()} do not fit {size} entries")
        return n.constant(np.asarray(known % max(size, 1), INT64))
    places = CheckedIndices(size, from_end=True).whole_numbers(indices)
    return ops.where(places < 0, places + size, places)


@reads("Gather")
def _read_gather(n: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, known = normalize_axis(axis, x.ndim), n.known.literal(indices)
    if known is not None and not known.ndim and isinstance(index := known.item(), int):  # a view
        return x[(slice(None),) * axis + (index,)]
    return take_unchecked(x, _places(n, indices, x.shape[axis]), axis)


@reads("GatherElements")
def _read_gather_elements(n: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    rows = Slice((0,) * x.ndim, replaced(indices.shape, axis, x.shape[axis]))(x)
    return Gather(axis)(rows, _places(n, indices, x.shape[axis]))


def _flat_places(n: Node, x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """`x` with the axes that `indices` addresses merged, and the indices into that axis."""
    depth = batch_dims + n.fixed_size(indices.shape[-1])
    places = full(0, indices.shape[:-1], INT64)
    for axis, size in enumerate(x.shape[:depth]):
        own = (
            along(arange(size), axis, places.ndim)
            if axis < batch_dims
            else _places(n, indices[..., axis - batch_dims], size)
        )
        places = places * size + own
    return x.reshape((product(x.shape[:depth]), *x.shape[depth:])), places


@reads("GatherND")
def _read_gather_rows(n: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return take_unchecked(*_flat_places(n, x, indices, batch_dims), 0)


def _scattered(rows: Tensor, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`rows`, with each of `updates` combined with the row at its place."""
    places, updates = (
        places.reshape((places.size,)),
        updates.reshape((places.size, *rows.shape[1:])),
    )
    if reduction == "add":
        return ops.index_add(rows, places, updates)
    if reduction == "mean":
        sums = ops.index_add(rows, places, updates)
        counts = ops.segment_sum(full(1, places.shape, INT64), places, rows.shape[0]) + 1
        counts = along(counts, 0, rows.ndim)
        return sums / counts if is_float(rows.dtype) else sums // counts
    if reduction == "none":
        return ops.put_along_axis(rows, along(places, 0, rows.ndim), updates, 0)
    combiners = {"mul": operator.mul, "max": ops.maximum, "min": ops.minimum}
    combine = combiners[one_of(reduction, "reduction", tuple(combiners))]
    # A segmented prefix scan: once the updates are sorted by place, each is combined with the one
    # 1, 2, 4, ... before it. The last for each place then holds them all, and is the one kept.
    order = ops.argsort(places)
    places, updates = take_unchecked(places, order, 0), take_unchecked(updates, order, 0)
    count = places.shape[0]
    for distance in (
        2**power for power in range((count if isinstance(count, int) else 2**31).bit_length())
    ):
        earlier = arange(count) - distance
        same = (earlier >= 0) & ops.equal(take_unchecked(places, earlier, 0), places)
        updates = ops.where(
            along(same, 0, rows.ndim),
            combine(updates, take_unchecked(updates, earlier, 0)),
            updates,
        )
    return _scattered(rows, places, combine(take_unchecked(rows, places, 0), updates), "none")


@reads("ScatterND")
def _read_scatter_rows(
    n: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    return _scattered(*_flat_places(n, x, indices), updates, reduction).reshape(x.shape)


@reads("ScatterElements", "Scatter")
def _read_scatter_elements(
    n: Node, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    places = full(0, indices.shape, INT64)
    for each, size in enumerate(x.shape):
        chosen = each == normalize_axis(axis, x.ndim)
        places = places * size + (
            _places(n, indices, size)
            if chosen
            else along(arange(indices.shape[each]), each, x.ndim)
        )
    return _scattered(x.reshape((x.size,)), places, updates, reduction).reshape(x.shape)


@reads("TensorScatter")
def _read_cache_update(
    n: Node,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = normalize_axis(axis, cache.ndim)
    offsets = along(arange(cache.shape[axis]), axis, cache.ndim)
    offsets = offsets if starts is None else offsets - along(starts, 0, cache.ndim)
    offsets = offsets % cache.shape[axis] if mode == "circular" else offsets
    return ops.where(
        (offsets >= 0) & (offsets < update.shape[axis]), Gather(axis)(update, offsets), cache
    )


@reads("ReverseSequence")
def _read_reversal(
    n: Node, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    steps = along(arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = along(lengths, batch_axis, x.ndim)
    return Gather(time_axis)(x, ops.where(steps < ends, ends - 1 - steps, steps))


@reads("OneHot")
def _read_one_hot(
    n: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    count, axis = n.dims(depth.astype(INT64))[0], normalize_axis(axis, indices.ndim + 1)
    places = ops.expand_dims(indices.astype(INT64), axis)
    places = ops.where(places < 0, places + count, places)
    return ops.where(
        ops.equal(places, along(arange(count), axis, places.ndim)), values[1], values[0]
    )


@reads("NonZero")
def _read_nonzero(n: Node, x: Tensor) -> Tensor:
    return ops.nonzero(x).T


@reads("Compress")
def _read_compress(n: Node, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return ops.take(x.ravel() if axis is None else x, TruePlaces()(condition), axis or 0)
