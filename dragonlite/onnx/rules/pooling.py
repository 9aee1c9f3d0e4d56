"""Pooling, to ONNX and from it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.core.dtypes import INT32, INT64
from dragonlite.core.sizes import ceil_div, constant_shape, product, smaller
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.pooling import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolGrad,
    MaxPoolIndex,
    PoolPass,
)
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads, unsupported
from dragonlite.onnx.rules.arrays import padded, sliced
from dragonlite.onnx.rules.convolution import read_window, sliding, transposed
from dragonlite.onnx.sizes import is_fixed
from dragonlite.onnx.writer import Writer, rule
from dragonlite.ops.activation import floating
from dragonlite.ops.array import arange, full
from dragonlite.ops.pool import Geometry, averaged, max_pool_with_index


def _overhang(op: PoolPass) -> tuple[int, ...]:
    """Further padding after each axis, with which rounding down gives Caffe's windows.

    Runtimes disagree on what ONNX's `ceil_mode` means.
    """
    more = []
    settings = map(constant_shape, (op.window.kernel, op.window.stride, op.window.pad))
    for size, out, kernel, stride, pad in zip(op.size, op.out, *settings, strict=True):
        rounded_down = out == (size + 2 * pad - kernel) // stride + 1
        more.append(0 if rounded_down else min(stride - 1, kernel - 1 - pad))
    return tuple(more)


def _is_global(op: PoolPass) -> bool:
    return op.window.kernel == op.size and not any(op.window.pad) and set(op.out) == {1}


def _max_settings(op: PoolPass) -> dict[str, Any]:
    settings, pad = sliding(op.window), op.window.pad
    return settings | {"pads": (*pad, *(a + b for a, b in zip(pad, _overhang(op), strict=True)))}


@rule(MaxPool)
def _max_pool(w: Writer, op: MaxPool, y: Tensor, x: Tensor) -> OnnxValue:
    if _is_global(op):
        return w.add("GlobalMaxPool", w[x])
    return w.add("MaxPool", w[x], **_max_settings(op))


@rule(MaxPoolIndex)
def _max_pool_index(w: Writer, op: MaxPoolIndex, y: Tensor, x: Tensor) -> OnnxValue:
    if _is_global(op):
        planes = w.add("Reshape", w[x], [0, 0, -1])
        return w.cast(w.reshape(w.add("ArgMax", planes, dtype=INT64, axis=2), y.shape), INT32)
    places = w.several("MaxPool", [w[x]], [x.dtype, INT64], **_max_settings(op))[1]
    return w.cast(w.add("Mod", places, w.sizes.scalar(product(op.size))), INT32)


@rule(MaxPoolGrad)
def _max_pool_grad(w: Writer, op: MaxPoolGrad, y: Tensor, dy: Tensor, index: Tensor) -> OnnxValue:
    flat, pixels = (*dy.shape[:2], product(op.out)), product(op.size)
    zeros = w.add("Expand", w.constant(0, y.dtype), w.sizes.vector((*flat[:2], pixels + 1)))
    places = w.reshape(w.cast(w[index], INT64), flat)  # -1 is the spare place at the end
    sums = w.add("ScatterElements", zeros, places, w.reshape(w[dy], flat), axis=2, reduction="add")
    return w.reshape(sliced(w, sums, {2: (0, pixels)}), y.shape)


@rule(AvgPool)
def _avg_pool(w: Writer, op: AvgPool, y: Tensor, x: Tensor) -> OnnxValue:
    settings, pad, more, images = sliding(op.window), op.window.pad, _overhang(op), w[x]
    # Caffe counts the padding, but not the overhang. OpenCV ignores `count_include_pad`.
    if any(pad):
        images = w.add("Pad", images, [0, 0, *pad] * 2)
    return w.add("AveragePool", images, pads=(0,) * len(more) + more, **settings)


@rule(AvgPoolGrad)
def _avg_pool_grad(w: Writer, op: AvgPoolGrad, y: Tensor, dy: Tensor) -> OnnxValue:
    window, shares = op.window, w[dy]
    kernel = sliding(window)["kernel_shape"]
    for i, (size, out) in enumerate(zip(op.size, op.out, strict=True)):
        reach = size + 2 * window.pad[i]
        ends = w.sizes.scalar(reach), w.sizes.scalar(reach - out * window.stride[i])
        lengths = w.add("Min", w.add("Range", *ends, -window.stride[i]), kernel[i])
        lengths = w.add("Reshape", lengths, [-1] + [1] * (window.rank - 1 - i))
        shares = w.add("Div", shares, w.cast(lengths, y.dtype))
    planes = w.reshape(shares, (product(dy.shape[:2]), 1, *op.out))
    ones = w.constant(np.ones((1, 1, *kernel)), y.dtype)
    return w.reshape(transposed(w, planes, ones, window, 1, op.out, op.size), y.shape)


class _Pooling:
    """The windows of an ONNX pooling."""

    def __init__(self, x: Tensor, ceil_mode: int = 0, **settings: Any):
        self.window, self.pads = read_window(x.shape[2:], **settings)
        counts = []
        for axis, (size, (before, after)) in enumerate(zip(x.shape[2:], self.pads, strict=True)):
            slack, step = size + before + after - self.window.span(axis), self.window.stride[axis]
            counts.append(
                smaller(ceil_div(slack, step) + 1, ceil_div(size + before, step))
                if ceil_mode
                else slack // step + 1
            )
        self.out = tuple(counts)
        #: Whether our pooling kernels take these windows.
        self.is_plain = set(self.window.dilation) == {1} and all(
            is_fixed(pair) and max(constant_shape(pair)) < kernel
            for pair, kernel in zip(self.pads, constant_shape(self.window.kernel), strict=True)
        )

    def geometry(self, x: Tensor) -> Geometry:
        return (
            replace(self.window, pad=tuple(before for before, _ in self.pads)),
            x.shape[2:],
            self.out,
        )

    def taps(self, x: Tensor, padding: float = 0, overhang: float = 0) -> Tensor:
        """The elements in each window of `x`, along a new axis 2.

        `padding` fills the stated pads, and `overhang` what `ceil_mode` adds beyond them.
        """
        window, x = self.window, padded(x, self.pads, value=padding)
        reach = [(out - 1) * window.stride[i] + window.span(i) for i, out in enumerate(self.out)]
        x = padded(
            x,
            [(0, end - size) for end, size in zip(reach, x.shape[2:], strict=True)],
            value=overhang,
        )
        seen = ops.im2col(
            x, constant_shape(window.kernel), constant_shape(window.stride), 0, window.dilation
        )
        return seen.reshape((*x.shape[:2], product(window.kernel), *self.out))


@reads("MaxPool")
def _read_max_pool(n: Node, x: Tensor, *, storage_order: int = 0, **settings: Any) -> list[Tensor]:
    pool, x = _Pooling(x, **settings), floating(x)
    if pool.is_plain and n.count == 1:
        return [max_pool_with_index(x, pool.geometry(x))[0]]
    seen, numbers = pool.taps(x, -math.inf, -math.inf), arange(x.size)
    if storage_order:
        numbers = numbers.reshape((*x.shape[:2], *x.shape[:1:-1])).transpose(
            (0, 1, *range(x.ndim - 1, 1, -1))
        )
    best = ops.argmax(seen, 2, True)
    return [ops.squeeze(Gather(2)(y, best), 2) for y in (seen, pool.taps(numbers.reshape(x.shape)))]


@reads("AveragePool")
def _read_average_pool(
    n: Node, x: Tensor, *, count_include_pad: int = 0, **settings: Any
) -> Tensor:
    pool, ones = _Pooling(x, **settings), full(1, (1, 1, *x.shape[2:]), x.dtype)
    if pool.is_plain and all(
        before == after and (count_include_pad or before == 0) for before, after in pool.pads
    ):
        return averaged(x, pool.geometry(x))
    if pool.is_plain and not count_include_pad:
        return averaged(x, pool.geometry(x)) / averaged(ones, pool.geometry(x))
    if count_include_pad and settings.get("ceil_mode") and set(pool.window.dilation) != {1}:
        # Its definition and ONNX's own test disagree on whether the overhang counts.
        raise unsupported("a dilated mean that rounds up and counts its padding")
    return pool.taps(x).sum(2) / pool.taps(ones, count_include_pad).sum(2)


@reads("LpPool")
def _read_norm_pool(n: Node, x: Tensor, *, p: float = 2, **settings: Any) -> Tensor:
    return _Pooling(x, **settings).taps(abs(x) ** p).sum(2) ** (1 / p)


@reads("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _read_global_pool(n: Node, x: Tensor, *, p: float = 2) -> Tensor:
    axes = range(2, x.ndim)
    if n.kind == "GlobalLpPool":
        return (abs(x) ** p).sum(axes, keepdims=True) ** (1 / p)
    return (
        ops.max_pool(x, None) if n.kind == "GlobalMaxPool" and axes else x.mean(axes, keepdims=True)
    )


@reads("MaxUnpool")
def _read_unpool(
    n: Node, x: Tensor, places: Tensor, shape: Tensor | None = None, **settings: Any
) -> Tensor:
    window, pads = read_window(x.shape[2:], **settings)
    size = [
        (x.shape[2 + i] - 1) * window.stride[i] + window.kernel[i] - before - after
        for i, (before, after) in enumerate(pads)
    ]
    whole = (*x.shape[:2], *size) if shape is None else n.dims(shape)
    return ops.put_along_axis(
        full(0, (product(whole),), x.dtype), places.ravel(), x.ravel()
    ).reshape(whole)
