"""Elementwise primitives for mathematical functions: powers, logarithms, rounding and the like."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dragonlite.core.dtypes import BOOL, is_float
from dragonlite.core.memory import Array
from dragonlite.errors import ArgumentError, DTypeError
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.op import Gradients, is_tensor
from dragonlite.graph.primitives.elementwise import Bitwise, Compare, Elementwise, TensorLike, Where
from dragonlite.graph.primitives.views import Full

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor

_where, _equal = Where(), Compare("equal")


def zeros_like(x: Tensor) -> Tensor:
    return x.apply(Full(0, x.shape, x.dtype))


class Abs(Elementwise, saved_as="abs"):
    def reference(self, x: Array) -> Array:
        return np.abs(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [_where(x > 0, dy, _where(x < 0, -dy, 0))]


class Log(Elementwise, saved_as="log"):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.log(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy / x]


@dataclass(frozen=True)
class FixedPower(Elementwise, saved_as="fixed_power"):
    """A power with a constant exponent, for which a kernel can use products and square roots."""

    exponent: float
    floating = True

    def reference(self, x: Array) -> Array:
        return np.power(x, self.exponent)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        derivative = self.exponent * x ** (self.exponent - 1) if self.exponent else 0
        return [dy * derivative]


class Power(Elementwise, saved_as="power"):
    """`a ** b`. Among integers, a negative exponent gives the quotient rounded towards 0."""

    counting = True

    def reference(self, a: Array, b: Array) -> Array:
        if is_float(a.dtype):
            return np.power(a, b)
        return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        # a ** 0 is flat in a, and 0 ** b in b, though the formulas give 0 times infinity at 0.
        base = _where(_equal(a, 0) & _equal(b, 0), 1, a)
        return dy * b * self(base, b - 1), dy * y * Log()(_where(_equal(a, 0), 1, a))


class FloorDivide(Elementwise, saved_as="floor_divide"):
    """`a // b`. An integer divided by 0 is 0."""

    counting = True

    def reference(self, a: Array, b: Array) -> Array:
        return np.floor_divide(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return zeros_like(a), zeros_like(b)


class Remainder(Elementwise, saved_as="remainder"):
    """`a % b`, which has the sign of the divisor."""

    counting = True

    def reference(self, a: Array, b: Array) -> Array:
        return np.remainder(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return dy, -dy * (a // b)


class Exp(Elementwise, saved_as="exp"):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.exp(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * y]


class Sqrt(Elementwise, saved_as="sqrt"):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.sqrt(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * 0.5 / y]


class Floor(Elementwise, saved_as="floor"):
    def reference(self, x: Array) -> Array:
        return np.floor(x) if is_float(x.dtype) else x

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [zeros_like(x)]


class Sin(Elementwise, saved_as="sin"):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.sin(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * Cos()(x)]


class Cos(Elementwise, saved_as="cos"):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.cos(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [-dy * Sin()(x)]


class Erf(Elementwise, saved_as="erf"):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * Exp()(-x * x) * (2 / math.sqrt(math.pi))]


class Maximum(Elementwise, saved_as="maximum"):
    """The larger operand, or NaN if either is. A tie gives the gradient to the second."""

    def reference(self, a: Array, b: Array) -> Array:
        return np.maximum(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        first = a > b
        return _where(first, dy, 0), _where(first, 0, dy)


class Minimum(Elementwise, saved_as="minimum"):
    """The smaller operand, or NaN if either is. A tie gives the gradient to the second."""

    def reference(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        first = a < b
        return _where(first, dy, 0), _where(first, 0, dy)


@deferrable
def power(base: TensorLike, exponent: TensorLike) -> Tensor:
    if isinstance(exponent, np.generic):
        exponent = exponent.item()
    if is_tensor(base) and isinstance(exponent, int | float) and math.isfinite(exponent):
        if is_float(base.dtype) or isinstance(exponent, float):
            return FixedPower(float(exponent))(base)
        if exponent < 0:
            raise ArgumentError(
                f"integers cannot be raised to the negative power {exponent}",
                fix=f"write the exponent as {exponent}.0",
            )
    return Power()(base, exponent)


@deferrable
def invert(x: Tensor) -> Tensor:
    if is_float(x.dtype):
        raise DTypeError(f"~ needs integers or booleans, not {x.dtype}")
    ones = True if x.dtype == BOOL else np.invert(np.zeros((), x.dtype)).item()
    return Bitwise("xor")(x, ones)


def mirrored(x: Tensor) -> Tensor:
    """`x` mapped so that its order is reversed, in any dtype. The map is its own inverse."""
    return -x if is_float(x.dtype) else invert(x)
