"""Rewrites that keep a quantised graph in 8 bits, from one product or convolution to the next.

Levels pass through views, pooling and Concat. A contraction takes the levels themselves, and its
scales join the BatchNorm, the bias and the next `Quantize` in one multiplication and one addition.
"""

from __future__ import annotations

from dataclasses import replace

from dragonlite.compiler.channelwise import constant_operand
from dragonlite.compiler.rewrite import Rule, rule
from dragonlite.core.quantization import WEIGHT_ZERO
from dragonlite.core.sizes import replaced
from dragonlite.graph.op import INTEGER_PRECISION, Contraction, Op
from dragonlite.graph.primitives.activation import Relu
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.convolution import Conv
from dragonlite.graph.primitives.elementwise import Add, Multiply
from dragonlite.graph.primitives.matmul import MatMul
from dragonlite.graph.primitives.pooling import AvgPool, MaxPool
from dragonlite.graph.primitives.quantization import Dequantize, Quantize
from dragonlite.graph.primitives.views import Broadcast, Full, Reshape, Slice, Transpose
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full

#: Operators that only move or pick elements, and so work on levels as they do on values.
_SELECTIONS = (Reshape, Transpose, Slice, MaxPool)


def _select_levels(op: Op, x: Tensor) -> Tensor | None:
    return x.op(op(x.inputs[0])) if isinstance(x.op, Dequantize) else None


@rule(AvgPool)
def average_levels(op: AvgPool, x: Tensor) -> Tensor | None:
    """Average the levels, and scale afterwards. Padding is level 0, so that must stand for 0."""
    if not isinstance(x.op, Dequantize) or x.op.zero:
        return None
    return op(x.inputs[0]) * x.op.scale


@rule(Quantize)
def skip_requantizing(op: Quantize, x: Tensor) -> Tensor | None:
    return x.inputs[0] if x.op == Dequantize(op.scale, op.zero) else None


@rule(Quantize)
def quantize_before_selecting(op: Quantize, x: Tensor) -> Tensor | None:
    """Quantise before moving or picking elements, so that a quarter of the bytes are stored."""
    return x.op(*map(op, x.inputs)) if isinstance(x.op, (*_SELECTIONS, Concat)) else None


def _scaled_for_free(x: Tensor, gain: float, sums: int = 1) -> Tensor | None:
    """`x * gain`, if constants in `x` can take the gain. It looks into at most so many `sums`."""
    if isinstance(x.op, Dequantize):
        return replace(x.op, scale=x.op.scale * gain)(*x.inputs)
    if isinstance(x.op, Relu):
        inner = _scaled_for_free(x.inputs[0], gain, sums)
        return None if inner is None else x.op(inner)
    if not isinstance(x.op, Add | Multiply):
        return None
    first, second = x.inputs
    if (constant := constant_operand(second)) is not None:
        inner = first if isinstance(x.op, Multiply) else _scaled_for_free(first, gain, sums)
        return None if inner is None else x.op(inner, constant * gain)
    if isinstance(x.op, Multiply) or not sums:
        return None
    a, b = (_scaled_for_free(term, gain, sums - 1) for term in x.inputs)
    return None if a is None or b is None else a + b


@rule(Quantize)
def fold_scale(op: Quantize, x: Tensor) -> Tensor | None:
    scaled = None if op.scale == 1 else _scaled_for_free(x, 1 / op.scale)
    return None if scaled is None else Quantize(1, op.zero)(scaled)


@rule(Quantize)
def saturate_for_relu(op: Quantize, x: Tensor) -> Tensor | None:
    return op(x.inputs[0]) if x.op == Relu(0) and not op.zero else None


def _levels_and_scales(w: Tensor) -> tuple[Tensor, Tensor] | None:
    """The two factors of `w`, if it is quantised weights as `FakeQuantizeWeights` expands them."""
    if not (isinstance(w.op, Multiply) and w.inputs[0].op == Dequantize(1, WEIGHT_ZERO)):
        return None
    levels, scales = w.inputs
    return levels, scales.inputs[0] if isinstance(scales.op, Broadcast) else scales


@rule(Transpose)
def transpose_weight_levels(op: Transpose, w: Tensor) -> Tensor | None:
    """Transpose the levels and the scales of imported weights, so their product stays in sight."""
    factors = _levels_and_scales(w)
    return None if factors is None else op(factors[0]) * op(factors[1])


def _contract_levels(op: Contraction, x: Tensor, w: Tensor) -> Tensor | None:
    """Multiply the levels of `x` and `w` as integers, and apply both scales to the sums."""
    if not isinstance(x.op, Dequantize) or (factors := _levels_and_scales(w)) is None:
        return None
    levels, scales = factors
    ones, axis = (1,) * w.ndim, 0 if isinstance(op, Conv) else 1
    if isinstance(scales.op, Full):
        scales = full(scales.op.value, ones, scales.dtype)
    if scales.shape not in (ones, replaced(ones, axis, w.shape[axis])):
        return None
    sums = replace(op, precision=INTEGER_PRECISION)(Dequantize(1, x.op.zero)(*x.inputs), levels)
    return sums * (scales.reshape(replaced(ones, 1, scales.size)) * x.op.scale)


INTEGER_RULES = (
    *(Rule(kind, _select_levels) for kind in _SELECTIONS),
    average_levels,
    skip_requantizing,
    quantize_before_selecting,
    fold_scale,
    saturate_for_relu,
    transpose_weight_levels,
    Rule(Conv, _contract_levels),
    Rule(MatMul, _contract_levels),
)
