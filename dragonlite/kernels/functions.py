"""exp, log, tanh and the like in arithmetic that vectorises, to a few units in the last place."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from dragonlite.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, is_float, is_signed
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.values import Value, fma, select

_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
#: Adding this to a float32 rounds it to a whole number, and leaves that number in the lowest bits.
ROUNDER = 1.5 * 2.0**_FRACTION_BITS
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# pi / 2 in two parts. The first has 33 bits, so its product with a count below the limit is exact.
_QUARTER_TURN_HIGH = math.floor(math.pi / 2 * 2**32) / 2**32
_QUARTER_TURN_LOW = 6.077100506506192e-11
_LARGEST_ANGLE = 2.0**20
# Beyond this exponent, a chain of products is no faster than exp and log.
_MAX_MULTIPLIED = 32
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
_ERF_STEP, _ERF_TAIL = (
    0.3275911,
    (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429),
)
# From here on erf rounds to 1 in float64, and up to here so many terms of its series are enough.
_ERF_IS_ONE, _ERF_TERMS = 6.0, 110


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """A polynomial in `x` by Horner's rule. `coefficients` start with the lowest power's."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _EXPONENT_BIAS) << _FRACTION_BITS).view(FLOAT32)


def _is_native(k: Kernel, x: Value) -> bool:
    """Whether to call the processor's own function. Ours are for float32 on a CPU."""
    return k.processor.is_gpu or x.dtype != FLOAT32


def exp(k: Kernel, x: Value) -> Value:
    if _is_native(k, x):
        return x.call("exp")
    x = select(x < -104.0, -104.0, select(x > 89.0, 89.0, x))  # beyond these: 0 and infinity
    rounder = k.value(ROUNDER, FLOAT32)
    shifted = fma(x, 1 / math.log(2), rounder)
    n, exponent = shifted - rounder, shifted.view(INT32) - rounder.view(INT32)
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    half = exponent >> 1  # in two factors, neither leaves the range of exponents
    return series * _power_of_two(half) * _power_of_two(exponent - half)


def exp_below_zero(x: Value) -> Value:
    """exp for a float32 that is at most 0, as in a softmax, in two thirds of the instructions."""
    x = select(x < -88.0, -88.0, x)  # where the exponent's bits are all 0
    rounder = ROUNDER + _EXPONENT_BIAS
    shifted = fma(x, 1 / math.log(2), rounder)
    rest = fma(shifted - rounder, -math.log(2), x)
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(7)])
    return series * (shifted.view(INT32) << _FRACTION_BITS).view(FLOAT32)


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
    if k.processor.is_gpu:
        return x.call("tanh")
    square = x * x
    # The quotient cancels near 0, where the series is exact to rounding.
    series = x * _polynomial(square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    limit = 0.1 if x.dtype == FLOAT32 else 0.003
    return select(square < limit, series, 1.0 - 2.0 / (exp(k, x + x) + 1.0))


def erf(k: Kernel, x: Value) -> Value:
    if k.processor.is_gpu:
        return x.call("erf")
    size, scale = absolute(x), 2 / math.sqrt(math.pi)
    size = select(size > _ERF_IS_ONE, _ERF_IS_ONE, size)
    square = size * size
    if x.dtype == FLOAT32:
        t = 1.0 / fma(size, _ERF_STEP, 1.0)
        tail = 1.0 - t * _polynomial(t, _ERF_TAIL) * exp_below_zero(-square)
        # The tail's error is absolute, so near 0 Taylor's series takes over.
        taylor = [scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
        y = select(size < 0.5, size * _polynomial(square, taylor), tail)
    else:  # a series whose terms are all positive, so that nothing cancels
        term, total = k.variable(size), k.variable(size)
        for n in k.loop(1, _ERF_TERMS):
            term.set(term.get() * square / (k.value(n).astype(x.dtype) + 0.5))
            total.set(total.get() + term.get())
        y = total.get() * exp(k, -square) * scale
    return select(x < 0.0, -y, y)


def _unless(
    k: Kernel, hard: Value, usual: Value, library: Callable[..., Value], *arguments: Value
) -> Value:
    """`usual`, but `library(*arguments)` in the `hard` lanes. The call is made only if any is."""
    result, cells = k.variable(usual), list(map(k.variable, arguments))
    with k.when(k.any(hard)):  # through variables, or the call would be hoisted out of the branch
        result.set(select(hard, library(*(cell.get() for cell in cells)), usual))
    return result.get()


def sine(k: Kernel, x: Value, name: str) -> Value:
    """The sine of `x` if `name` is "sin", or its cosine if that is "cos"."""
    if _is_native(k, x):
        return x.call(name)
    rounder = k.value(ROUNDER, FLOAT32)
    shifted = fma(x, 2 / math.pi, rounder)
    turns = (shifted - rounder).astype(FLOAT64)
    exact = fma(turns, -_QUARTER_TURN_LOW, fma(turns, -_QUARTER_TURN_HIGH, x.astype(FLOAT64)))
    rest, quarter = exact.astype(FLOAT32), shifted.view(INT32) + int(name == "cos")
    even, odd = (
        _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + first) for n in range(6)])
        for first in (0, 1)
    )
    size = select((quarter & 1).equal(0), rest * odd, even)
    usual = select((quarter & 2).equal(0), size, -size)
    return _unless(k, absolute(x) > _LARGEST_ANGLE, usual, lambda x: x.call(name), x)


def absolute(x: Value) -> Value:
    if is_float(x.dtype):
        return x.call("fabs")
    return select(x < 0, -x, x) if is_signed(x.dtype) else x


def softplus(k: Kernel, x: Value) -> Value:
    small = exp(k, -absolute(x))
    rounded = small + 1.0
    # The quotient puts back the digits of `small` that the sum lost.
    log1p = select(rounded.equal(1.0), small, log(k, rounded) * (small / (rounded - 1.0)))
    return select(x > 0.0, x, 0.0) + log1p


def floor_divmod(k: Kernel, a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient rounded down, and what remains, which has the sign of `b`."""
    if is_float(a.dtype):
        return _float_divmod(k, a, b)
    # A processor traps on a divisor of 0, and on the least integer divided by -1.
    zero, signed = b.equal(0), is_signed(a.dtype)
    safe = select(zero | b.equal(-1) if signed else zero, 1, b)
    quotient = a.truncating_divide(safe)
    rest = a - quotient * safe
    if signed:
        overshot = rest.not_equal(0) & ((rest < 0) ^ (b < 0))
        quotient = select(b.equal(-1), -a, select(overshot, quotient - 1, quotient))
        rest = select(overshot, rest + b, rest)
    return select(zero, 0, quotient), rest


def _fmod(k: Kernel, a: Value, b: Value) -> Value:
    """C's `fmod`. float32 goes through float64, which is exact for a quotient of up to 24 bits."""
    if _is_native(k, a):
        return a.fmod(b)
    dividend, divisor = (absolute(x).astype(FLOAT64) for x in k.aligned(a, b))
    quotient = (dividend / divisor).call("floor")
    rest = (dividend - quotient * divisor).astype(FLOAT32)
    hard = (quotient >= 2.0**24) | rest.not_equal(rest)
    return _unless(k, hard, select(a < 0.0, -rest, rest), Value.fmod, a, b)


def _float_divmod(k: Kernel, a: Value, b: Value) -> tuple[Value, Value]:
    """`floor_divmod` for floats.

    The remainder is exact, so it decides the quotient: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10.
    """
    rest = _fmod(k, a, b)
    overshot = rest.not_equal(0.0) & ((rest < 0.0) ^ (b < 0.0))
    nearly = (a - rest) / b - select(overshot, a.tracer.value(1, a.dtype), 0.0)
    below = nearly.call("floor")
    quotient = select(nearly - below > 0.5, below + 1.0, below)
    return select(b.equal(0.0), a / b, quotient), select(overshot, rest + b, rest)


def _integer_power(k: Kernel, base: Value, exponent: Value) -> Value:
    """`base ** exponent` for integers, by repeated squaring."""
    base, exponent, one = k.aligned(base, exponent, 1)
    left = exponent
    if signed := is_signed(base.dtype):
        left = select(exponent < 0, exponent & 1, exponent)
    result, square, bits = k.variable(one), k.variable(base), k.variable(left)
    known = _constant(exponent)
    for _ in k.loop(8 * base.dtype.itemsize if known is None else max(known.bit_length(), 1)):
        result.set(select((bits.get() & 1).equal(1), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    if not signed:
        return result.get()
    return select((exponent < 0) & absolute(base).not_equal(1), 0, result.get())


def _constant(x: Value) -> int | None:
    scalar = x.instruction.args[0] if x.instruction.op == "splat" else x.instruction
    return int(scalar.detail) if scalar.op == "constant" else None


def power(k: Kernel, base: Value, exponent: Value) -> Value:
    if not is_float(base.dtype):
        return _integer_power(k, base, exponent)
    size = absolute(base)
    result = select(exponent.equal(0.0) | size.equal(1.0), 1.0, exp(k, exponent * log(k, size)))
    # From here up every float is even, and below it a cast to int64 is exact.
    whole = select(absolute(exponent) < 2.0**62, exponent, 0.0)
    count = whole.astype(INT64)
    signed = select((count & 1).equal(1), -result, result)
    of_negative = select(count.astype(base.dtype).equal(whole), signed, math.nan)
    return select(base < 0.0, of_negative, result)


def fixed_power(k: Kernel, x: Value, exponent: float) -> Value:
    """`x ** exponent`. Multiples of 0.25, such as LRN's 0.75, take only products and roots."""
    if not (4 * exponent).is_integer() or abs(exponent) > _MAX_MULTIPLIED:
        return power(k, x, k.value(exponent, x.dtype))
    quarters, root = int(4 * abs(exponent)), x.call("sqrt")
    factors = [root.call("sqrt"), root, x]  # the nth is x to the power of 2**n quarters
    while len(factors) < quarters.bit_length():
        factors.append(factors[-1] * factors[-1])
    chosen = [factor for bit, factor in enumerate(factors) if quarters >> bit & 1]
    result = functools.reduce(operator.mul, chosen) if chosen else k.value(1, x.dtype)
    return 1.0 / result if exponent < 0 else result
