"""Normalisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dragonlite.graph.memory import Array
from dragonlite.graph.op import Composite, Gradients, Spec
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import sqrt


@dataclass(frozen=True)
class Standardize(Composite):
    """(x - mean) * scale, where both statistics are x's own over `axes`.

    The gradient for x includes the paths through the statistics, which saves several passes.
    """

    axes: tuple[int, ...]

    def infer(self, x: Tensor, mean: Tensor, scale: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, x: Array, mean: Array, scale: Array) -> Array:
        return np.asarray((x - mean) * scale)

    def expand(self, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        return (x - mean) * scale

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> Gradients:
        shift, tilt = dy.mean(self.axes, keepdims=True), (dy * y).mean(self.axes, keepdims=True)
        return (dy - shift - y * tilt) * scale, None, None


class Standardized(NamedTuple):
    y: Tensor
    mean: Tensor
    variance: Tensor


def standardize(x: Tensor, axes: tuple[int, ...], eps: float) -> Standardized:
    """`x` with mean 0 and variance 1 over `axes`, and the mean and biased variance it had."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    variance = (centred * centred).mean(axes, keepdims=True)
    return Standardized(Standardize(axes)(x, mean, 1 / sqrt(variance + eps)), mean, variance)
