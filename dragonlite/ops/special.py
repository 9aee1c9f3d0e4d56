"""Functions that are compositions, but for which the plain formula would lose digits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import FLOAT64, FLOATS
from dragonlite.core.memory import Array
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import Composite, Gradients, Spec
from dragonlite.graph.primitives.arithmetic import Erf
from dragonlite.graph.primitives.elementwise import common_dtype, common_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating, sigmoid, tanh
from dragonlite.ops.arithmetic import abs, equal, exp, log, maximum, minimum, sqrt, where
from dragonlite.ops.settings import one_of

GELU_CUBIC = 0.044715


class _Function(Composite):
    """A function of each element of one float tensor."""

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, self.require_dtype(FLOATS, x))


class Log1p(_Function, saved_as="log1p"):
    def reference(self, x: Array) -> Array:
        return np.log1p(x)

    def expand(self, x: Tensor) -> Tensor:
        rounded = x + 1
        # The quotient puts back the digits of x that the sum lost.
        return where(equal(rounded, 1), x, log(rounded) * where(x < 1, x / (rounded - 1), 1))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy / (x + 1)]


class Expm1(_Function, saved_as="expm1"):
    def reference(self, x: Array) -> Array:
        return np.expm1(x)

    def expand(self, x: Tensor) -> Tensor:
        return tanh(x * 0.5) * (exp(x) + 1)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * exp(x)]


class Atan2(Composite, saved_as="atan2"):
    def infer(self, rise: Tensor, run: Tensor) -> Spec:
        self.require_shape(rise.shape, run.shape)
        return Spec(rise.shape, self.require_dtype(FLOATS, rise, run))

    def reference(self, rise: Array, run: Array) -> Array:
        return np.arctan2(rise, run)

    def expand(self, rise: Tensor, run: Tensor) -> Tensor:
        low, high = minimum(abs(rise), abs(run)), maximum(abs(rise), abs(run))
        slope = where(equal(low, high), (high > 0).astype(rise.dtype), low / high)
        for _ in range(2):  # each turn halves the angle, so that the series is short
            slope = slope / (1 + sqrt(1 + slope * slope))
        terms = [(-1) ** n * 4 / (2 * n + 1) for n in range(11 if rise.dtype == FLOAT64 else 5)]
        series = slope * slope * terms.pop()
        while terms[1:]:
            series = (series + terms.pop()) * (slope * slope)
        angle = (series + terms[0]) * slope
        angle = where(abs(rise) > abs(run), math.pi / 2 - angle, angle)
        angle = where(_has_minus_sign(run), math.pi - angle, angle)
        return where(_has_minus_sign(rise), -angle, angle)

    def grad(self, dy: Tensor, y: Tensor, rise: Tensor, run: Tensor) -> Gradients:
        share = dy / (rise * rise + run * run)
        return share * run, -share * rise


def _has_minus_sign(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


@dataclass(frozen=True)
class Gelu(_Function, saved_as="gelu"):
    """GELU. Its gradient reads only the input, so training keeps no other tensor for it."""

    approximate: bool

    def reference(self, x: Array) -> Array:
        if self.approximate:
            return np.asarray(
                x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + GELU_CUBIC * x**3)))
            )
        return np.asarray(x / 2 * (1 + Erf().reference(np.asarray(x * math.sqrt(0.5)))))

    def _gate(self, x: Tensor) -> Tensor:
        if self.approximate:
            return sigmoid(x * (x * x * GELU_CUBIC + 1) * math.sqrt(8 / math.pi))
        return erf(x * math.sqrt(0.5)) * 0.5 + 0.5

    def expand(self, x: Tensor) -> Tensor:
        return x * self._gate(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        gate = self._gate(x)
        if self.approximate:
            slope = gate * (1 - gate) * (x * x * (3 * GELU_CUBIC) + 1) * math.sqrt(8 / math.pi)
        else:
            slope = exp(x * x * -0.5) * (1 / math.sqrt(math.tau))
        return [dy * (gate + x * slope)]


def erf(x: Tensor) -> Tensor:
    return Erf()(x)


@graph_function
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the standard normal CDF of `x`; or, with "tanh", GPT-2's approximation of that."""
    return Gelu(one_of(approximate, "approximation", ("none", "tanh")) == "tanh")(floating(x))


@graph_function
def log1p(x: Tensor) -> Tensor:
    return Log1p()(floating(x))


@graph_function
def expm1(x: Tensor) -> Tensor:
    return Expm1()(floating(x))


@graph_function
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    shape, dtype = common_shape([y.shape, x.shape]), common_dtype([y, x], floating=True)
    return Atan2()(*(side.astype(dtype).broadcast_to(shape) for side in (y, x)))
