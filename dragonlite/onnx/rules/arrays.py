"""Constants, shapes and views, to ONNX and from it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Size, ceil_div, clamp, larger, product
from dragonlite.errors import ArgumentError
from dragonlite.graph.op import Op, normalize_axis
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import common_shape
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.views import (
    Arange,
    Broadcast,
    Full,
    Pad,
    Reshape,
    Slice,
    Transpose,
    narrow,
)
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.specialization import StandIn
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads, unsupported
from dragonlite.onnx.sizes import never_negative
from dragonlite.onnx.types import dtype_of, held_in, wide
from dragonlite.onnx.writer import Writer, Written, rule
from dragonlite.ops.array import arange, full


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


@reads("Constant")
def _read_constant(n: Node, **value: Any) -> Tensor:
    ((name, given),) = value.items()
    dtypes = {
        "value": None,
        "value_float": FLOAT32,
        "value_floats": FLOAT32,
        "value_int": INT64,
        "value_ints": INT64,
    }
    if name not in dtypes:
        raise unsupported(f"a constant's {name}")
    return n.constant(np.asarray(given, dtypes[name]))


@reads("ConstantOfShape")
def _read_fill(n: Node, shape: Tensor, *, value: Array | None = None) -> Tensor:
    value = np.zeros(1, FLOAT32) if value is None else value
    held = held_in(value.dtype)
    return n.marked(full(value.astype(held).item(), tuple(n.dims(shape)), held), value.dtype)


@reads("Range")
def _read_range(
    n: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    if not (step := n.number(delta)):
        raise ArgumentError("the step of a range is 0")
    span = n.dims(limit - start)[0]
    if isinstance(span, Size) and step == int(step):
        count = (
            span
            if step == 1 and never_negative(span)
            else larger(ceil_div(span * int(np.sign(step)), abs(int(step))), 0)
        )
    else:
        count = max(math.ceil(n.number(limit - start) / step), 0)
    return arange(count).astype(start.dtype) * delta.reshape(()) + start.reshape(())


@reads("EyeLike")
def _read_eye(n: Node, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return n.typed(ops.eye(x.shape[0], x.shape[1], k), dtype_of(dtype) if dtype else n.type_of(x))


@reads("Shape")
def _read_shape(n: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    n.known.axis_lengths.update(x.shape)
    return ops.shape(x)[start:end]


@reads("Size")
def _read_size(n: Node, x: Tensor) -> Tensor:
    return full(x.size, (), INT64)


@reads("Reshape")
def _read_reshape(n: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    dims = n.dims(shape)
    return x.reshape(
        [
            x.shape[i] if dim == 0 and not allowzero and i < x.ndim else dim
            for i, dim in enumerate(dims)
        ]
    )


@reads("Flatten")
def _read_flatten(n: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


@reads("Squeeze")
def _read_squeeze(n: Node, x: Tensor, axes: Tensor | Sequence[int] | None = None) -> Tensor:
    if axes is None:  # which sizes are 1 decides the rank
        axes = np.flatnonzero(n.numbers(ops.equal(ops.shape(x), 1))).tolist()
    return ops.squeeze(x, n.numbers(axes))


@reads("Unsqueeze")
def _read_unsqueeze(n: Node, x: Tensor, axes: Tensor | Sequence[int]) -> Tensor:
    places, dims = n.numbers(axes), list(x.shape)
    for axis in sorted(normalize_axis(axis, x.ndim + len(places)) for axis in places):
        dims.insert(axis, 1)
    return x.reshape(dims)


@reads("Transpose")
def _read_transpose(n: Node, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(perm)


@reads("Expand")
def _read_expand(n: Node, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(common_shape([x.shape, tuple(n.dims(shape))]))


@reads("Tile")
def _read_tile(n: Node, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(n.dims(repeats), x.shape, strict=False))
    spaced = x.reshape([dim for size in x.shape for dim in (1, size)])
    return spaced.broadcast_to(list(itertools.chain(*pairs))).reshape(list(map(product, pairs)))


@reads("Concat")
def _read_concat(n: Node, *parts: Tensor, axis: int) -> Tensor:
    return ops.concat(parts, axis)


def _parts(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    *starts, total = itertools.accumulate(sizes, initial=0)
    require_equal(
        total, x.shape[axis], "parts of {} do not make up shape {}", tuple(sizes), x.shape
    )
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


@reads("Split")
def _read_split(
    n: Node,
    x: Tensor,
    split: Tensor | Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int = 0,
) -> list[Tensor]:
    axis, count = normalize_axis(axis, x.ndim), num_outputs or n.count
    if split is not None:
        return _parts(x, axis, n.dims(split))
    each, total = ceil_div(x.shape[axis], count), x.shape[axis]
    if isinstance(each, int):
        return _parts(x, axis, [clamp(total - each * i, 0, each) for i in range(count)])
    return _parts(x, axis, [*[each] * (count - 1), total - each * (count - 1)])


@reads("Slice")
def _read_slice(
    n: Node,
    x: Tensor,
    starts: Tensor | Sequence[int],
    ends: Tensor | Sequence[int],
    axes: Tensor | Sequence[int] | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = n.dims(starts), n.dims(ends)
    strides = [1] * len(firsts) if steps is None else n.numbers(steps)
    index = [slice(None)] * x.ndim
    chosen = range(len(firsts)) if axes is None else n.numbers(axes)
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=False):
        axis = normalize_axis(axis, x.ndim)
        if isinstance(last, Size) and never_negative(last) and first == 0 and step == 1:
            # As in position_table[:length]. Clamping would give the result a size that the
            # compiler cannot tell is `length`, so the axis is required to be long enough instead.
            require_at_least(
                x.shape[axis], last, "an axis of {} has no {} entries", x.shape[axis], last
            )
            x = narrow(x, axis, 0, last)
        else:
            if step < 0 and isinstance(first, int) and first < -1:
                # Before the axis, ONNX starts at its first element; NumPy would take nothing.
                first = larger(first + x.shape[axis], 0)
            to_the_end = isinstance(last, int) and step > 0 and last >= 2**31 - 1
            index[axis] = slice(first, None if to_the_end else last, step)
    return x[tuple(index)]


def padded(
    x: Tensor, margins: Sequence[tuple[Dim, Dim]], mode: str = "constant", value: float = 0
) -> Tensor:
    """`x` with its last axes padded by `margins`. A negative margin cuts elements off."""
    pairs: list[tuple[Dim, Dim]] = [(0, 0)] * (x.ndim - len(margins)) + list(margins)
    cuts = [[0 if never_negative(dim) else larger(-dim, 0) for dim in pair] for pair in pairs]
    pairs = [
        (before + first, after + last)
        for (before, after), (first, last) in zip(pairs, cuts, strict=True)
    ]
    if mode == "constant" and any(dim != 0 for pair in pairs for dim in pair):
        x = ops.pad(x, pairs, mode, value)
    for axis, (first, last) in enumerate(cuts):
        require_at_least(x.shape[axis], first + last, "it cuts more than all of shape {}", x.shape)
        x = narrow(x, axis, first, x.shape[axis] - first - last)
    if mode != "wrap":
        return x if mode == "constant" else ops.pad(x, pairs, mode)
    for axis, (before, after) in enumerate(pairs):
        x = take_unchecked(
            x, (arange(before + x.shape[axis] + after) - before) % x.shape[axis], axis
        )
    return x


@reads("Pad")
def _read_pad(
    n: Node,
    x: Tensor,
    pads: Tensor | Sequence[int],
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    amounts = n.dims(pads)
    margins: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for i, axis in enumerate(range(x.ndim) if axes is None else n.numbers(axes)):
        margins[normalize_axis(axis, x.ndim)] = amounts[i], amounts[i + len(amounts) // 2]
    return padded(x, margins, mode, 0 if value is None else n.number(value))


@reads("Trilu")
def _read_triangle(n: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    above = arange(x.shape[-1]) - arange(x.shape[-2])[:, None] - (0 if k is None else k.reshape(()))
    return ops.where(above >= 0 if upper else above <= 0, x, full(0, (), x.dtype))


@reads("DepthToSpace")
def _read_depth_to_space(n: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return ops.pixel_shuffle(
        ops.channel_shuffle(x, blocksize**2) if mode == "DCR" else x, blocksize
    )


@reads("SpaceToDepth")
def _read_space_to_depth(n: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels), (height, width) = x.shape[:2], (size // blocksize for size in x.shape[2:])
    blocks = x.reshape((batch, channels, height, blocksize, width, blocksize))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape((batch, channels * blocksize**2, height, width))
