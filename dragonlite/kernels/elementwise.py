"""The kernel of each elementwise primitive, as a formula on one element's values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from dragonlite.compiler.lowered import Arrange, Copy, Rescale, Write
from dragonlite.core.dtypes import BOOL, FLOAT32, INT32, UINT8, is_float
from dragonlite.core.quantization import LAST_LEVEL
from dragonlite.graph.op import Op
from dragonlite.graph.primitives import activation, arithmetic, quantization, random
from dragonlite.graph.primitives import elementwise as primitive
from dragonlite.kernels import functions
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.values import Value, select

_RELATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equal,
    "not_equal": Value.not_equal,
}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def _or_nan(condition: Value, a: Value) -> Value:
    return condition | a.not_equal(a) if is_float(a.dtype) else condition


def maximum(a: Value, b: Value) -> Value:
    """The larger of `a` and `b`, or NaN if either is NaN.

    In this form, a running maximum in `a` waits for only two instructions.
    """
    larger = select(b > a, b, a)
    return select(b.not_equal(b), b, larger) if is_float(b.dtype) else larger


def _mix(x: Value) -> Value:
    for shift, multiplier in random.MIX_ROUNDS:
        x = (x ^ (x >> shift)) * multiplier
    return x


def random_uniform(key: Value, counter: Value, position: Value) -> Value:
    bits = _mix(_mix(position + key) ^ _mix(counter)) >> (32 - random.RANDOM_BITS)
    return bits.astype(INT32).astype(FLOAT32) * 2.0**-random.RANDOM_BITS


def _quantize(k: Kernel, op: quantization.Quantize, x: Value) -> Value:
    low, high = float(-op.zero), float(LAST_LEVEL - op.zero)
    steps = x if op.scale == 1 else x * (1 / op.scale)
    steps = select(steps > low, steps, low)
    steps = select(steps < high, steps, high)
    return (steps + functions.ROUNDER).view(INT32).astype(UINT8) + op.zero


def _dequantize(k: Kernel, op: quantization.Dequantize, q: Value) -> Value:
    steps = (q.astype(INT32) - op.zero).astype(FLOAT32)
    return steps if op.scale == 1 else steps * op.scale


#: For each operator: (kernel, op, *values) -> value.
FORMULAS: dict[type[Op], Callable[..., Any]] = {
    Arrange: lambda k, op, x: x,
    Copy: lambda k, op, x: x,
    Write: lambda k, op, x: x,
    Rescale: lambda k, op, x, scale: x * scale,
    primitive.Cast: lambda k, op, x: x.rounded_to(op.dtype),
    primitive.Add: lambda k, op, a, b: a | b if a.dtype == BOOL else a + b,
    primitive.Subtract: lambda k, op, a, b: a - b,
    primitive.Multiply: lambda k, op, a, b: a & b if a.dtype == BOOL else a * b,
    primitive.Divide: lambda k, op, a, b: a / b,
    primitive.Negate: lambda k, op, x: -x,
    primitive.Compare: lambda k, op, a, b: _RELATIONS[op.relation](a, b),
    primitive.Bitwise: lambda k, op, a, b: _BITWISE[op.operation](a, b),
    primitive.Where: lambda k, op, condition, a, b: select(condition, a, b),
    arithmetic.Exp: lambda k, op, x: functions.exp(k, x),
    arithmetic.Log: lambda k, op, x: functions.log(k, x),
    arithmetic.Sqrt: lambda k, op, x: x.call("sqrt"),
    arithmetic.Abs: lambda k, op, x: functions.absolute(x),
    arithmetic.FixedPower: lambda k, op, x: functions.fixed_power(k, x, op.exponent),
    arithmetic.Power: lambda k, op, a, b: functions.power(k, a, b),
    arithmetic.FloorDivide: lambda k, op, a, b: functions.floor_divmod(k, a, b)[0],
    arithmetic.Remainder: lambda k, op, a, b: functions.floor_divmod(k, a, b)[1],
    arithmetic.Floor: lambda k, op, x: x.call("floor") if is_float(x.dtype) else x,
    arithmetic.Erf: lambda k, op, x: functions.erf(k, x),
    arithmetic.Sin: lambda k, op, x: functions.sine(k, x, "sin"),
    arithmetic.Cos: lambda k, op, x: functions.sine(k, x, "cos"),
    arithmetic.Maximum: lambda k, op, a, b: maximum(a, b),
    arithmetic.Minimum: lambda k, op, a, b: select(_or_nan(a < b, a), a, b),
    activation.Relu: lambda k, op, x: select(x < 0.0, x * op.slope if op.slope else 0.0, x),
    activation.Elu: lambda k, op, x: select(x > 0.0, x, (functions.exp(k, x) - 1.0) * op.alpha),
    activation.Sigmoid: lambda k, op, x: 1.0 / (functions.exp(k, -x) + 1.0),
    activation.Tanh: lambda k, op, x: functions.tanh(k, x),
    activation.Softplus: lambda k, op, x: functions.softplus(k, x),
    quantization.Quantize: _quantize,
    quantization.Dequantize: _dequantize,
    random.RandomUniform: lambda k, op, *values: random_uniform(*values),
}
