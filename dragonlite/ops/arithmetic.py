"""Elementwise functions."""

from __future__ import annotations

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import Gradients
from dragonlite.graph.primitives.arithmetic import Abs, Log, power, zeros_like
from dragonlite.graph.primitives.elementwise import Compare, Elementwise, Identity, Operand, Where
from dragonlite.graph.tensor import Tensor


class Exp(Elementwise):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.exp(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * y]


class Sqrt(Elementwise):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.sqrt(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * 0.5 / y]


class Floor(Elementwise):
    def reference(self, x: Array) -> Array:
        return np.floor(x) if x.dtype.kind == "f" else x

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [zeros_like(x)]


class Sin(Elementwise):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.sin(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * cos(x)]


class Cos(Elementwise):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.cos(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [-dy * sin(x)]


class Maximum(Elementwise):
    """NaN wins. A tie gives the gradient to the second operand."""

    def reference(self, a: Array, b: Array) -> Array:
        return np.maximum(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        first = a > b
        return where(first, dy, 0), where(first, 0, dy)


class Minimum(Elementwise):
    def reference(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        first = a < b
        return where(first, dy, 0), where(first, 0, dy)


class StopGradient(Identity):
    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [None]


class StraightThrough(Elementwise):
    """The first input's value, with the second input's gradient."""

    def reference(self, value: Array, surrogate: Array) -> Array:
        return value

    def grad(self, dy: Tensor, y: Tensor, value: Tensor, surrogate: Tensor) -> Gradients:
        return None, dy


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
    """The gradient at 0 is 0."""
    return Abs()(x)


def pow(base: Operand, exponent: Operand) -> Tensor:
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
    return -floor(-x) if x.dtype.kind == "f" else x


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x` held between the limits; None is no limit. At a limit, the gradient goes to `x`."""
    x = x if high is None else minimum(high, x)
    return x if low is None else maximum(low, x)


def sign(x: Tensor) -> Tensor:
    return where(x > 0, 1, where(x < 0, -1, stop_gradient(x)))


def maximum(a: Operand, b: Operand) -> Tensor:
    return Maximum()(a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return Minimum()(a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    return Compare("equal")(a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    return Compare("not_equal")(a, b)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return Where()(condition, a, b)


def stop_gradient(x: Tensor) -> Tensor:
    return StopGradient()(x)
