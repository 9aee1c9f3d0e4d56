"""Rewrites that move arithmetic from whole tensors to the small ones that are broadcast over them.

They fold BatchNorm and Scale into one scaling and one shift, and let their gradients share sums.
"""

from __future__ import annotations

import functools
import operator

from dragonlite.compiler.constants import is_constant
from dragonlite.compiler.rewrite import rule
from dragonlite.core.dtypes import is_float
from dragonlite.core.sizes import product
from dragonlite.graph.primitives.elementwise import Add, Multiply, Subtract
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.primitives.views import Broadcast
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import where
from dragonlite.ops.array import full

# How far into a product `factor_out_of_sum` looks.
_DEPTH = 3


def constant_operand(x: Tensor) -> Tensor | None:
    """The constant tensor that `x` broadcasts, if `x` is such a broadcast of floats."""
    small = x.inputs[0] if isinstance(x.op, Broadcast) and is_float(x.dtype) else None
    return small if small is not None and is_constant(small) else None


def _inner(x: Tensor, kind: type, outer: Tensor) -> Tensor | None:
    """The constant c, if `x` is `kind` of a tensor and c, and c has the shape of `outer`."""
    small = constant_operand(x.inputs[1]) if isinstance(x.op, kind) else None
    return small if small is not None and small.shape == outer.shape else None


@rule(Subtract)
def subtract_by_adding(op: Subtract, x: Tensor, b: Tensor) -> Tensor | None:
    shift = constant_operand(b)
    return None if shift is None else x + -shift


@rule(Add)
def merge_shifts(op: Add, x: Tensor, b: Tensor) -> Tensor | None:
    if (shift := constant_operand(b)) is None or (earlier := _inner(x, Add, shift)) is None:
        return None
    return x.inputs[0] + (earlier + shift)


@rule(Multiply)
def scale_before_shifting(op: Multiply, x: Tensor, b: Tensor) -> Tensor | None:
    if (gain := constant_operand(b)) is None:
        return None
    if (earlier := _inner(x, Multiply, gain)) is not None:
        return x.inputs[0] * (earlier * gain)
    shift = _inner(x, Add, gain)
    return None if shift is None else x.inputs[0] * gain + shift * gain


@rule(Sum)
def factor_out_of_sum(op: Sum, x: Tensor) -> Tensor | None:
    """sum(a * c) is sum(a) * c, where c is the same for all the terms."""
    outside: list[Tensor] = []

    def without_constants(y: Tensor, depth: int) -> Tensor | None:
        if isinstance(y.op, Broadcast) and all(y.inputs[0].shape[axis] == 1 for axis in op.axes):
            outside.append(y.inputs[0])
            return None
        if not isinstance(y.op, Multiply) or not depth:
            return y
        a, b = (without_constants(factor, depth - 1) for factor in y.inputs)
        if a is None or b is None:
            return b if a is None else a
        return y if (a, b) == y.inputs else a * b

    rest = without_constants(x, _DEPTH)
    if rest is None or not outside or not is_float(x.dtype):
        return None
    total = op(rest) * functools.reduce(operator.mul, outside)
    count = product(x.shape[axis] for axis in op.axes)
    if isinstance(count, int):
        return total if count else None
    # A sum of no terms is zero even if c is NaN, as the statistics of an empty batch are.
    return where(full(count, total.shape, x.dtype) > 0, total, 0)
