"""Elementwise functions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.graph.elementwise import Compare, Elementwise, Identity, Operand, Where
from dragonlite.graph.memory import Array
from dragonlite.graph.op import Gradients
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class Exp(Elementwise):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.exp(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * y]


@dataclass(frozen=True)
class Log(Elementwise):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.log(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy / x]


@dataclass(frozen=True)
class Sqrt(Elementwise):
    floating = True

    def reference(self, x: Array) -> Array:
        return np.sqrt(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * 0.5 / y]


@dataclass(frozen=True)
class Maximum(Elementwise):
    """NaN wins. A tie gives the gradient to the second operand."""

    def reference(self, a: Array, b: Array) -> Array:
        return np.maximum(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        first = a > b
        return where(first, dy, 0), where(first, 0, dy)


@dataclass(frozen=True)
class Minimum(Elementwise):
    def reference(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        first = a < b
        return where(first, dy, 0), where(first, 0, dy)


@dataclass(frozen=True)
class StopGradient(Identity):
    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [None]


@dataclass(frozen=True)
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
