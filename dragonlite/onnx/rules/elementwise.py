"""Elementwise operators, to ONNX and from it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, FLOAT64, INT64, INTEGERS, is_float, kind_of
from dragonlite.graph.op import Op
from dragonlite.graph.primitives import activation, arithmetic
from dragonlite.graph.primitives import elementwise as basic
from dragonlite.graph.primitives.views import number_in
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx import patterns
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, Value, reads
from dragonlite.onnx.types import dtype_of, wide
from dragonlite.onnx.writer import Writer, rule
from dragonlite.ops.array import full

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
    arithmetic.Erf: "Erf",
    arithmetic.Sin: "Sin",
    arithmetic.Cos: "Cos",
    arithmetic.Maximum: "Max",
    arithmetic.Minimum: "Min",
    activation.Sigmoid: "Sigmoid",
    activation.Tanh: "Tanh",
    activation.Softplus: "Softplus",
}
_RELATIONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal", "not_equal": "Equal"}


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


def _asinh(x: Tensor) -> Tensor:
    side = ops.where(x < 0, -x, x)  # unlike abs, this has a gradient of 1 at 0
    size = ops.log1p(side + side * (side / (1 + ops.sqrt(side * side + 1))))
    return ops.where(x < 0, -size, size)


def _folding(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *terms: functools.reduce(combine, terms)


#: The ONNX operators that have no attributes, and need to know nothing of their inputs.
_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Abs": ops.abs,
    "Acos": lambda x: ops.atan2(ops.sqrt((1 - x) * (1 + x)), x),
    "Acosh": lambda x: ops.log(x + ops.sqrt((x - 1) * (x + 1))),
    "Add": operator.add,
    "And": operator.and_,
    "Asin": lambda x: ops.atan2(x, ops.sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": lambda x: ops.atan2(x, full(1, (), x.dtype)),
    "Atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) / 2,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": lambda x: (ops.exp(x) + ops.exp(-x)) / 2,
    "Equal": ops.equal,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsNaN": ops.isnan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Max": _folding(ops.maximum),
    "Mean": lambda *terms: _folding(operator.add)(*terms) / len(terms),
    "Min": _folding(ops.minimum),
    "Mul": lambda a, b: patterns.recognised(a * b),
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "PRelu": lambda x, slope: ops.where(x > 0, x, x * slope),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: ops.relu(x) if is_float(x.dtype) else ops.maximum(x, 0),
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": lambda x: (ops.expm1(x) - ops.expm1(-x)) / 2,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Sub": operator.sub,
    "Sum": _folding(operator.add),
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
    "Tanh": ops.tanh,
    "Where": ops.where,
    "Xor": operator.xor,
}


@reads(*_PLAIN)
def _read_plain(n: Node, *inputs: Tensor) -> Tensor:
    return _PLAIN[n.kind](*inputs)


def _rounds_up(a: Tensor, b: Tensor) -> Tensor:
    """Where a quotient that is rounded towards 0 is above its floor."""
    return ops.not_equal(a % b, 0) & ((a < 0) ^ (b < 0))


@reads("Div")
def _read_divide(n: Node, a: Tensor, b: Tensor) -> Tensor:
    """ONNX rounds a quotient of integers towards 0, whereas `//` rounds it down."""
    if is_float(a.dtype):
        return patterns.recognised(a / b)
    is_symbolic = (known := n.known.literal(a)) is not None and known.dtype == object
    if is_symbolic and n.known.never_negative(b):
        # A comparison of sizes has no formula, and would tie the graph to the present ones.
        if n.known.never_negative(a):
            return a // b
        return ops.maximum(a, 0) // b - ops.maximum(-a, 0) // b
    return a // b + _rounds_up(a, b)


@reads("Mod")
def _read_remainder(n: Node, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod:
        return a % b
    if not is_float(a.dtype):
        return a % b - b * _rounds_up(a, b)
    return ops.where(a < 0, -(-a % abs(b)), a % abs(b))


@reads("Pow")
def _read_power(n: Node, x: Tensor, exponent: Tensor) -> Tensor:
    known = number_in(exponent)
    if is_float(x.dtype):
        return (
            x ** exponent.astype(x.dtype)
            if known is None or exponent.ndim > x.ndim or exponent.size != 1
            else x**known
        )
    common = FLOAT64 if is_float(exponent.dtype) else INT64
    return x.astype(common) ** exponent.astype(common)


@reads("BitShift")
def _read_shift(n: Node, x: Tensor, places: Tensor, *, direction: str) -> Tensor:
    x, bits, places = x.astype(INT64), 8 * n.type_of(x).itemsize, places.astype(INT64)
    inside = (places >= 0) & (places < bits)
    # In two steps, since 2 ** 63 has no int64.
    first, second = (2 ** ops.clip(part, 0, 32) for part in (places // 2, places - places // 2))
    if direction == "LEFT":
        return ops.where(inside, x * first * second, 0)
    return ops.where(inside, x // first // second, -(x < 0).astype(INT64))


@reads("IsInf")
def _read_is_infinite(
    n: Node, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor:
    return (ops.equal(x, math.inf) & bool(detect_positive)) | (
        ops.equal(x, -math.inf) & bool(detect_negative)
    )


@reads("Clip")
def _read_clip(
    n: Node, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    low, high = (number_in(x) if isinstance(x, Tensor) else x for x in (min, max))
    if low is not None and high is not None and low <= high:
        return ops.clip(x, low, high)
    x = x if min is None else ops.where(x < min, min, x)
    return x if max is None else ops.where(x > max, max, x)


@reads("LeakyRelu")
def _read_leaky_relu(n: Node, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.relu(x, alpha)


@reads("Elu")
def _read_elu(n: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.elu(x, alpha)


@reads("HardSigmoid")
def _read_hard_sigmoid(n: Node, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(x * alpha + beta, 0, 1)


@reads("Gelu")
def _read_gelu(n: Node, x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.gelu(x, approximate)


@reads("Cast")
def _read_cast(n: Node, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Cast. `saturate` and `round_mode` are only for 8-bit floats, which are not supported."""
    return n.typed(x, dtype_of(to))


@reads("CastLike")
def _read_cast_like(
    n: Node, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return n.typed(x, n.type_of(like))


@reads("Identity")
def _read_identity(n: Node, x: Value) -> list[Value]:
    return [x]
