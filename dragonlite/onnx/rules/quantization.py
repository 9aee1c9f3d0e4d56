"""Quantised operators, to ONNX and from it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.core.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType
from dragonlite.core.quantization import WEIGHT_ZERO, weight_levels
from dragonlite.errors import ExportError
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives import elementwise as basic
from dragonlite.graph.primitives import quantization
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.views import number_in
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads
from dragonlite.onnx.rules.convolution import read_conv
from dragonlite.onnx.types import dtype_of, held_in
from dragonlite.onnx.writer import Writer, rule
from dragonlite.ops.array import along, arange


@rule(quantization.Quantize, quantization.Dequantize)
def _on_grid(w: Writer, op: quantization.OnGrid, y: Tensor, x: Tensor) -> OnnxValue:
    kind = "QuantizeLinear" if isinstance(op, quantization.Quantize) else "DequantizeLinear"
    grid = w.constant(op.scale, FLOAT32), w.constant(op.zero, UINT8)
    return w.several(kind, [w.written[x].value, *grid], [y.dtype])[0]


@rule(quantization.FakeQuantizeWeights)
def _int8_weights(
    w: Writer, op: quantization.FakeQuantizeWeights, y: Tensor, x: Tensor
) -> OnnxValue:
    """Quantised weights, stored as int8 so that ONNX Runtime does not round them again."""
    if (value := w[x]).array is None:
        message = "its weights are quantised, but are not constant"
        raise ExportError(message, fix="export the graph before it is quantised")
    levels, scales = weight_levels(value.array, op.axis)
    stored = w.constant(levels.astype(INT32) - WEIGHT_ZERO, np.int8, value.name)
    grid = w.constant(np.where(scales > 0, scales, 1).ravel(), FLOAT32)
    zeros = w.constant(np.zeros(scales.size), np.int8)
    return w.several("DequantizeLinear", [stored, grid, zeros], [y.dtype], axis=op.axis)[0]


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, reshaped or repeated so that they broadcast to `x`."""
    if values.size == 1 and not block_size:
        return values.reshape(())
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        return take_unchecked(values, arange(x.shape[axis]) // block_size, axis)
    return along(values, axis, x.ndim)


def _grid(n: Node, scale: Tensor, zero: Tensor | None, levels: DType) -> tuple[float, int] | None:
    """(scale, zero point) for our uint8 kernels, or None unless both are constant scalars."""
    step, origin = n.known.literal(scale), np.zeros(()) if zero is None else n.known.literal(zero)
    if step is None or origin is None or levels.itemsize != 1 or scale.dtype != FLOAT32:
        return None
    if step.size != 1 or origin.size != 1 or not 0 < step.item() < math.inf:
        return None
    return step.item(), int(origin.item()) - int(np.iinfo(levels).min)


@reads("QuantizeLinear")
def _read_quantize(
    n: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    levels = (
        n.type_of(zero) if zero is not None else dtype_of(output_dtype) if output_dtype else UINT8
    )
    held, limits = held_in(levels), np.iinfo(levels)
    if x.dtype == FLOAT32 and (grid := _grid(n, scale, zero, levels)):
        y = quantization.Quantize(*grid)(x)
        return n.marked(y.astype(held) + int(limits.min) if limits.min else y, levels)
    y = ops.round(x / _spread(scale, x, axis, block_size))
    y = y if zero is None else y + _spread(zero, x, axis, block_size)
    return n.marked(ops.clip(y, int(limits.min), int(limits.max)).astype(held), levels)


@reads("DequantizeLinear")
def _read_dequantize(
    n: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    levels, scales = n.type_of(x), _spread(scale, x, axis, block_size)
    zeros = np.zeros(()) if zero is None else n.known.literal(zero)
    lowest, stored = int(np.iinfo(levels).min), n.known.literal(x)
    if (
        stored is not None
        and zeros is not None
        and levels.itemsize == 1
        and (zeros - lowest == WEIGHT_ZERO).all()
    ):
        weights = Tensor.of((stored.astype(INT32) - lowest).astype(UINT8))
        y = quantization.Dequantize(1, WEIGHT_ZERO)(weights) * scales
    elif grid := _grid(n, scale, zero, levels):
        source = x
        while isinstance(source.op, basic.Identity | basic.Cast) or (
            isinstance(source.op, basic.Add) and number_in(source.inputs[1]) == lowest
        ):
            source = source.inputs[0]
        if source.op == quantization.Quantize(*grid):  # as one operator, it has a gradient
            y = quantization.FakeQuantize(*grid)(*source.inputs)
        else:
            y = quantization.Dequantize(*grid)((x - lowest).astype(UINT8))
    else:
        y = (x if zero is None else x.astype(INT32) - _spread(zero, x, axis, block_size)) * scales
    return n.typed(y, dtype_of(output_dtype) if output_dtype else n.type_of(scale))


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """`x` less its zero point, in float64, where sums of such values' products are exact."""
    x = x.astype(FLOAT64)
    return x if zero is None else x - _for_rows(zero, x, axis).astype(FLOAT64)


def _for_rows(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values if values.ndim > 1 else _spread(values, x, axis, 0)


@reads("MatMulInteger")
def _read_integer_product(
    n: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).astype(INT32)


@reads("ConvInteger")
def _read_integer_conv(
    n: Node,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = read_conv(n, _centred(x, x_zero, 1), _centred(w, w_zero, 0), **window)
    return ops.round(sums).astype(INT32)


@reads("QLinearMatMul")
def _read_quantized_product(
    n: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Any:
    sums = _read_integer_product(n, a, b, a_zero, b_zero)
    gain = _for_rows(a_scale, a, -2) * _for_rows(b_scale, b, -1)
    return _read_quantize(n, sums * gain, scale, zero, axis=-2)


@reads("QLinearConv")
def _read_quantized_conv(
    n: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Any:
    sums = _read_integer_conv(n, x, w, x_zero, w_zero, **window)
    sums = sums if bias is None else sums + along(bias, 1, x.ndim)
    return _read_quantize(n, sums * (x_scale * _spread(w_scale, sums, 1, 0)), scale, zero)
