"""exp, log and tanh in float32 arithmetic that vectorises, within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dragonlite.graph.op import FLOAT32, INT32
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.values import Value, fma, select

_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _EXPONENT_BIAS) << _FRACTION_BITS).view(FLOAT32)


def _is_native(k: Kernel, x: Value) -> bool:
    return k.processor.has_math or x.dtype != FLOAT32


def exp(k: Kernel, x: Value) -> Value:
    if _is_native(k, x):
        return x.call("exp")
    x = select(x < -104.0, -104.0, select(x > 89.0, 89.0, x))  # beyond these: 0 and infinity
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves that number in the low bits.
    rounder = k.value(1.5 * 2**_FRACTION_BITS, FLOAT32)
    shifted = fma(x, 1 / math.log(2), rounder)
    n, exponent = shifted - rounder, shifted.view(INT32) - rounder.view(INT32)
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    half = exponent >> 1  # in two factors, neither leaves the range of exponents
    return series * _power_of_two(half) * _power_of_two(exponent - half)


def log(k: Kernel, x: Value) -> Value:
    if _is_native(k, x):
        return x.call("log")
    # x = m * 2**exponent, with m between sqrt(1/2) and sqrt(2).
    exponent = (x.view(INT32) - k.value(math.sqrt(0.5), FLOAT32).view(INT32)) >> _FRACTION_BITS
    m = (x.view(INT32) - (exponent << _FRACTION_BITS)).view(FLOAT32)
    s = (m - 1.0) / (m + 1.0)
    n = exponent.astype(FLOAT32)
    series = s * _polynomial(s * s, [2 / power for power in (1, 3, 5, 7, 9)])
    result = select(x < math.inf, fma(n, _LN2_HIGH, fma(n, _LN2_LOW, series)), x)
    return select(x <= 0.0, select(x < 0.0, k.value(math.nan, FLOAT32), -math.inf), result)


def tanh(k: Kernel, x: Value) -> Value:
    if k.processor.has_math:
        return x.call("tanh")
    square = x * x
    # The quotient cancels near 0, where the series is exact to rounding.
    series = x * _polynomial(square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    limit = 0.1 if x.dtype == FLOAT32 else 0.003
    return select(square < limit, series, 1.0 - 2.0 / (exp(k, x + x) + 1.0))
