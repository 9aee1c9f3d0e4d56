"""The ONNX rules for elementwise operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dragonlite.core.dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    INTEGERS,
    UINT8,
    DType,
    is_float,
    kind_of,
)
from dragonlite.core.quantization import WEIGHT_ZERO, weight_levels
from dragonlite.errors import ExportError
from dragonlite.graph.op import Op
from dragonlite.graph.primitives import activation, arithmetic, quantization
from dragonlite.graph.primitives import elementwise as basic
from dragonlite.graph.primitives.random import RandomUniform
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.writer import Writer, rule

_Formula = Callable[..., OnnxValue]

_NAMES: dict[type[Op], str] = {
    basic.Add: "Add",
    basic.Subtract: "Sub",
    basic.Multiply: "Mul",
    basic.Divide: "Div",
    basic.Negate: "Neg",
    arithmetic.Abs: "Abs",
    arithmetic.Log: "Log",
    arithmetic.Power: "Pow",
    arithmetic.Exp: "Exp",
    arithmetic.Sqrt: "Sqrt",
    arithmetic.Sin: "Sin",
    arithmetic.Cos: "Cos",
    arithmetic.Maximum: "Max",
    arithmetic.Minimum: "Min",
    activation.Sigmoid: "Sigmoid",
    activation.Tanh: "Tanh",
    activation.Softplus: "Softplus",
}
_RELATIONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal", "not_equal": "Equal"}


def wide(dtype: DType) -> DType:
    """The dtype to compute in. Few ONNX operators take booleans or unsigned numbers."""
    return dtype if is_float(dtype) or dtype == INT32 else INT64


def _formula(*kinds: type[Op]) -> Callable[[_Formula], _Formula]:
    """Register `formula(writer, op, *values)` as a rule. It is given values of a `wide` dtype."""

    def register(formula: _Formula) -> _Formula:
        @rule(*kinds)
        def write(w: Writer, op: Op, y: Tensor, *inputs: Tensor) -> OnnxValue:
            values = [w.cast(w.written[x].value, wide(x.dtype)) for x in inputs]
            return w.cast(formula(w, op, *values), y.dtype)

        return formula

    return register


@_formula(*_NAMES)
def _named(w: Writer, op: Op, *values: OnnxValue) -> OnnxValue:
    return w.add(_NAMES[type(op)], *values)


@_formula(arithmetic.FixedPower)
def _fixed_power(w: Writer, op: arithmetic.FixedPower, x: OnnxValue) -> OnnxValue:
    return w.add("Pow", x, op.exponent)


@_formula(arithmetic.Floor)
def _floor(w: Writer, op: Op, x: OnnxValue) -> OnnxValue:
    return w.add("Floor", x) if is_float(x.dtype) else x


@_formula(arithmetic.Remainder)
def _remainder(w: Writer, op: Op, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if not is_float(a.dtype):  # x % 0 is 0, as x % 1 is
        return w.add("Mod", a, w.where(w.test("Equal", b, 0), w.constant(1, b.dtype), b))
    rest = w.add("Mod", a, b, fmod=1)  # which has the dividend's sign
    opposed = w.test("Less", w.add("Mul", w.add("Sign", rest), b), 0)
    return w.where(opposed, w.add("Add", rest, b), rest)


@_formula(arithmetic.FloorDivide)
def _floor_divide(w: Writer, op: Op, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    multiple = w.add("Sub", a, _remainder(w, op, a, b))
    if is_float(a.dtype):
        return w.add("Round", w.add("Div", multiple, b))
    by_zero, zero, one = w.test("Equal", b, 0), w.constant(0, b.dtype), w.constant(1, b.dtype)
    return w.where(by_zero, zero, w.add("Div", multiple, w.where(by_zero, one, b)))


@_formula(basic.Compare)
def _compare(w: Writer, op: basic.Compare, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    found = w.test(_RELATIONS[op.relation], a, b)
    return w.add("Not", found) if op.relation == "not_equal" else found


@_formula(activation.Relu)
def _relu(w: Writer, op: activation.Relu, x: OnnxValue) -> OnnxValue:
    return w.add("LeakyRelu", x, alpha=op.slope) if op.slope else w.add("Relu", x)


@_formula(activation.Elu)
def _elu(w: Writer, op: activation.Elu, x: OnnxValue) -> OnnxValue:
    return w.add("Elu", x, alpha=op.alpha)


@rule(basic.Bitwise)
def _bitwise(w: Writer, op: basic.Bitwise, y: Tensor, *inputs: Tensor) -> OnnxValue:
    kind = ("" if y.dtype == BOOL else "Bitwise") + op.operation.title()
    return w.add(kind, *(w.written[x].value for x in inputs))


@rule(basic.Where)
def _where(w: Writer, op: Op, y: Tensor, condition: Tensor, *choices: Tensor) -> OnnxValue:
    a, b = (w.cast(w.written[x].value, wide(x.dtype)) for x in choices)
    return w.cast(w.where(w.written[condition].value, a, b), y.dtype)


@rule(basic.Cast, basic.Identity)
def _cast(w: Writer, op: Op, y: Tensor, x: Tensor) -> OnnxValue:
    value = w.written[x].value
    if is_float(x.dtype) and kind_of(y.dtype) in INTEGERS:  # OpenCV's Cast keeps the fraction
        value = w.add("Mul", w.add("Sign", value), w.add("Floor", w.add("Abs", value)))
    return w.cast(value, y.dtype)


@rule(RandomUniform)
def _random(*arguments: Any) -> OnnxValue:
    message = "it draws random numbers, which ONNX would draw differently"
    raise ExportError(message, fix="export the TEST phase, or outputs that do not depend on it")


@rule(quantization.Quantize, quantization.Dequantize)
def _on_grid(w: Writer, op: quantization.OnGrid, y: Tensor, x: Tensor) -> OnnxValue:
    kind = "QuantizeLinear" if isinstance(op, quantization.Quantize) else "DequantizeLinear"
    grid = w.constant(op.scale, FLOAT32), w.constant(op.zero, UINT8)
    return w.several(kind, [w.written[x].value, *grid], [y.dtype])[0]


@rule(quantization.FakeQuantizeWeights)
def _int8_weights(
    w: Writer, op: quantization.FakeQuantizeWeights, y: Tensor, x: Tensor
) -> OnnxValue:
    """They are stored as levels. Given floats, ONNX Runtime would round them again, its own way."""
    if (value := w[x]).array is None:
        message = "its weights are quantised, but are not constant"
        raise ExportError(message, fix="export the graph before it is quantised")
    levels, scales = weight_levels(value.array, op.axis)
    stored = w.constant(levels.astype(INT32) - WEIGHT_ZERO, np.int8, value.name)
    grid = w.constant(np.where(scales > 0, scales, 1).ravel(), FLOAT32)
    zeros = w.constant(np.zeros(scales.size), np.int8)
    return w.several("DequantizeLinear", [stored, grid, zeros], [y.dtype], axis=op.axis)[0]
