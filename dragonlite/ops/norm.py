"""Normalisation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dragonlite.errors import ShapeError
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.memory import Array
from dragonlite.graph.op import Composite, Gradients, Spec
from dragonlite.graph.sizes import replaced, smaller
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.views import Pad
from dragonlite.ops.activation import floating
from dragonlite.ops.arithmetic import pow, sqrt, sqrt_flat_at_zero
from dragonlite.ops.array import narrow
from dragonlite.ops.pool import avg_pool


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


def _neighbours(x: Tensor, size: int) -> Iterator[Tensor]:
    """`x` shifted along the channels by each distance in a window, with zeros moving in."""
    channels = x.shape[1]
    yield x
    for distance in range(1, size // 2 + 1):
        if isinstance(channels, int) and distance >= channels:
            return
        shift = smaller(distance, channels)
        for source, target in ((shift, 0), (0, shift)):
            kept = narrow(x, 1, source, channels - shift)
            yield Pad(replaced((0,) * x.ndim, 1, target), x.shape)(kept)


@dataclass(frozen=True)
class ChannelEnergy(Composite):
    """The sum of squares over `size` neighbouring channels.

    It shifts before it squares, so one kernel reads x and nothing is stored. Its own gradient
    shifts one tensor, where that of the expansion would store one for each neighbour.
    """

    size: int

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        margins = replaced(((0, 0),) * x.ndim, 1, (self.size // 2,) * 2)
        squares = np.pad(x * x, margins)
        return np.asarray(sum(squares[:, i : i + x.shape[1]] for i in range(self.size)))

    def expand(self, x: Tensor) -> Tensor:
        return functools.reduce(operator.add, (near * near for near in _neighbours(x, self.size)))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [2 * x * functools.reduce(operator.add, _neighbours(dy, self.size))]


@deferrable
def lrn(
    x: Tensor,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    within_channel: bool = False,
) -> Tensor:
    """x / (k + alpha * mean square) ** beta, for (N, C, ...) images.

    The mean is over `size` neighbouring channels or, `within_channel`, over a box of that side.
    What lies beyond the edge counts as zeros.
    """
    if size < 1 or size % 2 == 0:
        raise ShapeError(f"the window of LRN has size {size}", fix="make it odd")
    if x.ndim < 2:
        raise ShapeError(f"LRN needs a batch and channels, got shape {x.shape}")
    x = floating(x)
    if within_channel:
        energy = avg_pool(x * x, size, pad=size // 2, ceil_mode=False) * alpha
    else:
        energy = ChannelEnergy(size)(x) * (alpha / size)
    return x * pow(energy + k, -beta)


@deferrable
def mvn(x: Tensor, axes: int | Sequence[int], eps: float = 1e-9) -> Tensor:
    """(x - mean) / (standard deviation + eps), with the statistics taken over `axes`."""
    centred = x - x.mean(axes, keepdims=True)
    deviation = sqrt_flat_at_zero((centred * centred).mean(axes, keepdims=True))
    return centred * (1 / (deviation + eps))
