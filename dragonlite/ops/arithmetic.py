"""Elementwise functions."""

from __future__ import annotations

import math

from dragonlite.core.dtypes import is_float
from dragonlite.graph.checks import graph_function
from dragonlite.graph.primitives.arithmetic import (
    Abs,
    Cos,
    Exp,
    Floor,
    Log,
    Maximum,
    Minimum,
    Sin,
    Sqrt,
    power,
)
from dragonlite.graph.primitives.elementwise import (
    Compare,
    StopGradient,
    TensorLike,
    Where,
)
from dragonlite.graph.tensor import Tensor


def exp(x: Tensor) -> Tensor:
    return Exp()(x)


def log(x: Tensor) -> Tensor:
    return Log()(x)


def sqrt(x: Tensor) -> Tensor:
    return Sqrt()(x)


def sqrt_flat_at_zero(x: Tensor) -> Tensor:
    """The square root with a gradient of 0 at 0, so that a length of 0 does not give NaN."""
    zero = equal(x, 0)
    return where(zero, 0, sqrt(where(zero, 1, x)))


def abs(x: Tensor) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    return Abs()(x)


def pow(base: TensorLike, exponent: TensorLike) -> Tensor:
    """`base ** exponent`. A negative base gives NaN unless the exponent is a whole number."""
    return power(base, exponent)


def square(x: Tensor) -> Tensor:
    return power(x, 2)


def sin(x: Tensor) -> Tensor:
    return Sin()(x)


def cos(x: Tensor) -> Tensor:
    return Cos()(x)


def floor(x: Tensor) -> Tensor:
    return Floor()(x)


@graph_function
def ceil(x: Tensor) -> Tensor:
    return -floor(-x) if is_float(x.dtype) else x


def clip(x: Tensor, low: TensorLike | None = None, high: TensorLike | None = None) -> Tensor:
    """`x` held between the limits; None is no limit. At a limit, the gradient goes to `x`."""
    x = x if high is None else minimum(high, x)
    return x if low is None else maximum(low, x)


def sign(x: Tensor) -> Tensor:
    return where(x > 0, 1, where(x < 0, -1, stop_gradient(x)))


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    return Maximum()(a, b)


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    return Minimum()(a, b)


def equal(a: TensorLike, b: TensorLike) -> Tensor:
    return Compare("equal")(a, b)


def not_equal(a: TensorLike, b: TensorLike) -> Tensor:
    return Compare("not_equal")(a, b)


def where(condition: Tensor, a: TensorLike, b: TensorLike) -> Tensor:
    return Where()(condition, a, b)


def stop_gradient(x: Tensor) -> Tensor:
    return StopGradient()(x)


def rsqrt(x: Tensor) -> Tensor:
    return 1 / sqrt(x)


@graph_function
def round(x: Tensor) -> Tensor:
    """The nearest whole number. A half goes to the even one."""
    if not is_float(x.dtype):
        return x
    below = floor(x)
    rest, odd = stop_gradient(x) - below, not_equal(floor(below * 0.5) * 2, below)
    return where((rest > 0.5) | (equal(rest, 0.5) & odd), below + 1, below)


def isnan(x: Tensor) -> Tensor:
    return not_equal(x, x)


def isfinite(x: Tensor) -> Tensor:
    return abs(x) < math.inf
