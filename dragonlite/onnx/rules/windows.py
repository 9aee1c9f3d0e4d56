"""The ONNX rules for convolution and pooling."""

from __future__ import annotations

from typing import Any

import numpy as np

from dragonlite.core.dtypes import INT32, INT64
from dragonlite.core.sizes import Shape, constant_shape, product
from dragonlite.errors import ExportError
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad
from dragonlite.graph.primitives.pooling import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolGrad,
    MaxPoolIndex,
    PoolPass,
)
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.rules.arrays import sliced
from dragonlite.onnx.writer import Writer, is_fixed, rule


def _sliding(window: Window) -> dict[str, Any]:
    if not is_fixed(window.kernel + window.stride + window.pad):
        message = "its window depends on the image's size, and ONNX's windows are fixed"
        raise ExportError(message, fix="export it for one size, with fixed_size=True")
    return {"kernel_shape": window.kernel, "strides": window.stride}


@rule(Conv)
def _conv(w: Writer, op: Conv, y: Tensor, x: Tensor, filters: Tensor) -> OnnxValue:
    window = op.window
    settings: dict[str, Any] = _sliding(window) | {"dilations": window.dilation, "group": op.groups}
    return w.add("Conv", w[x], w[filters], pads=window.pad * 2, **settings)


def _transposed(
    w: Writer,
    x: OnnxValue,
    filters: OnnxValue,
    window: Window,
    groups: int,
    before: Shape,
    after: Shape,
) -> OnnxValue:
    """A transposed convolution from images of spatial size `before` to those of size `after`."""
    settings: dict[str, Any] = _sliding(window) | {"dilations": window.dilation, "group": groups}
    spare = tuple(
        after[i] + 2 * window.pad[i] - (before[i] - 1) * window.stride[i] - window.span(i)
        for i in range(window.rank)
    )
    if is_fixed(spare) and min(constant_shape(spare)) >= 0:
        settings |= {"output_padding": spare} if any(spare) else {}
        return w.add("ConvTranspose", x, filters, pads=window.pad * 2, **settings)
    most = tuple(stride - 1 for stride in window.stride)
    whole = w.add("ConvTranspose", x, filters, output_padding=most, **settings)
    return sliced(w, whole, dict(enumerate(zip(window.pad, after, strict=True), 2)))


@rule(ConvDataGrad)
def _conv_transpose(
    w: Writer, op: ConvDataGrad, y: Tensor, x: Tensor, filters: Tensor
) -> OnnxValue:
    return _transposed(w, w[x], w[filters], op.window, op.groups, x.shape[2:], op.size)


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
    settings, pad = _sliding(op.window), op.window.pad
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
    settings, pad, more, images = _sliding(op.window), op.window.pad, _overhang(op), w[x]
    # Caffe counts the padding, but not the overhang. OpenCV ignores `count_include_pad`.
    if any(pad):
        images = w.add("Pad", images, [0, 0, *pad] * 2)
    return w.add("AveragePool", images, pads=(0,) * len(more) + more, **settings)


@rule(AvgPoolGrad)
def _avg_pool_grad(w: Writer, op: AvgPoolGrad, y: Tensor, dy: Tensor) -> OnnxValue:
    window, shares = op.window, w[dy]
    kernel = _sliding(window)["kernel_shape"]
    for i, (size, out) in enumerate(zip(op.size, op.out, strict=True)):
        reach = size + 2 * window.pad[i]
        ends = w.sizes.scalar(reach), w.sizes.scalar(reach - out * window.stride[i])
        lengths = w.add("Min", w.add("Range", *ends, -window.stride[i]), kernel[i])
        lengths = w.add("Reshape", lengths, [-1] + [1] * (window.rank - 1 - i))
        shares = w.add("Div", shares, w.cast(lengths, y.dtype))
    planes = w.reshape(shares, (product(dy.shape[:2]), 1, *op.out))
    ones = w.constant(np.ones((1, 1, *kernel)), y.dtype)
    return w.reshape(_transposed(w, planes, ones, window, 1, op.out, op.size), y.shape)
