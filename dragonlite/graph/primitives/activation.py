"""Activation primitives. Where it can, a gradient reads the output, so the input is not kept."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.graph.op import Gradients
from dragonlite.graph.primitives.elementwise import Elementwise, Where
from dragonlite.graph.tensor import Tensor


class Activation(Elementwise):
    """A nonlinearity of one operand. A diagram names it in the box of what it follows."""

    floating = True


@dataclass(frozen=True)
class Relu(Activation, saved_as="relu"):
    slope: float

    def reference(self, x: Array) -> Array:
        return np.where(x <= 0, x * self.slope if self.slope else 0, x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        positive = (y if self.slope >= 0 else x) > 0
        return [Where()(positive, dy, dy * self.slope if self.slope else 0)]


@dataclass(frozen=True)
class Elu(Activation, saved_as="elu"):
    alpha: float

    def reference(self, x: Array) -> Array:
        return np.where(x > 0, x, self.alpha * np.expm1(np.minimum(x, 0)))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [Where()((y if self.alpha >= 0 else x) > 0, dy, dy * (y + self.alpha))]


class Sigmoid(Activation, saved_as="sigmoid"):
    def reference(self, x: Array) -> Array:
        return np.asarray(1 / (1 + np.exp(-x)))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * y * (1 - y)]


class Tanh(Activation, saved_as="tanh"):
    def reference(self, x: Array) -> Array:
        return np.tanh(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * (1 - y * y)]


class Softplus(Activation, saved_as="softplus"):
    def reference(self, x: Array) -> Array:
        return np.asarray(np.logaddexp(x, 0))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy * Sigmoid()(x)]
