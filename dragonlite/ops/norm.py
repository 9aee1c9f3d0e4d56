"""Normalisation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, ParamSpec

import numpy as np

from dragonlite.core.dtypes import INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import larger, product, replaced, smaller
from dragonlite.errors import ShapeError
from dragonlite.graph.calls import modal
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import Composite, Gradients, Spec, normalize_axis
from dragonlite.graph.primitives.elementwise import common_shape
from dragonlite.graph.primitives.views import Pad, Slice, narrow
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.scopes import current_mode, current_phase
from dragonlite.graph.tensor import Axes, Tensor
from dragonlite.ops.activation import floating
from dragonlite.ops.arithmetic import maximum, pow, sqrt, sqrt_flat_at_zero, stop_gradient, where
from dragonlite.ops.array import full, per_channel
from dragonlite.ops.pool import avg_pool
from dragonlite.ops.running import stored
from dragonlite.ops.settings import number, whole_number
from dragonlite.ops.sizing import channels_of, channels_on_axis, sizes

_P = ParamSpec("_P")

# The expansion of `ChannelEnergy` has a node for each neighbour, so a file may not ask for more.
_MOST_NEIGHBOURS = 2**12


@dataclass(frozen=True)
class Standardize(Composite, saved_as="standardize"):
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
    # Both sums come from one pass. Taken about a sample, they lose few digits to each other.
    corner = tuple(smaller(dim, 1) if axis in axes else dim for axis, dim in enumerate(x.shape))
    sample = stop_gradient(Slice((0,) * x.ndim, corner)(x).sum(axes, keepdims=True))
    shifted = x - sample
    offset, square = (y.mean(axes, keepdims=True) for y in (shifted, shifted * shifted))
    mean, variance = sample + offset, maximum(square - offset * offset, 0)
    return Standardized(Standardize(axes)(x, mean, 1 / sqrt(variance + eps)), mean, variance)


def _scaled(y: Tensor, gamma: Tensor | None, beta: Tensor | None, axis: int) -> Tensor:
    y = y if gamma is None else y * per_channel(gamma, y, axis, "gamma")
    return y if beta is None else y + per_channel(beta, y, axis, "beta")


def _keeps_statistics(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Make `function` mark `mean` and `variance` as not trainable, even if its call is deferred."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        for x in (*args[1:3], kwargs.get("mean"), kwargs.get("variance")):
            if isinstance(x, Tensor):
                x.trainable = False
        return function(*args, **kwargs)

    return call


@sizes(**dict.fromkeys(("mean", "variance", "gamma", "beta"), channels_on_axis))
@_keeps_statistics
@modal
@graph_function
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    axis: int = 1,
    momentum: float = 0.9,
    eps: float = 1e-5,
    use_stats: bool | None = None,
) -> Tensor:
    """Each channel standardised, then times `gamma` plus `beta`.

    In TRAIN it uses the batch's statistics, and each call moves the variables `mean` and
    `variance` (unbiased) towards them, keeping a share `momentum`. In TEST it uses those
    variables. `use_stats` chooses whatever the phase.
    """
    x, axis = floating(x), normalize_axis(axis, x.ndim)
    keep, eps = number(momentum, "momentum", 0, 1), number(eps, "eps", 0)
    centre, spread = per_channel(mean, x, axis, "mean"), per_channel(variance, x, axis, "variance")
    if use_stats is None:
        use_stats = current_phase() == "TEST"
    if use_stats or current_mode().frozen_statistics:
        return _scaled((x - centre) * (1 / sqrt(spread + eps)), gamma, beta, axis)

    axes = tuple(other for other in range(x.ndim) if other != axis)
    y, *found = standardize(x, axes, eps)
    count = product(x.shape[other] for other in axes)
    found[1] = found[1] * (full(count, (), x.dtype) / larger(count - 1, 1))
    for name, running, new in zip(("mean", "variance"), (mean, variance), found, strict=True):
        moved = running * keep + new.reshape(running.shape) * (1 - keep)
        # An empty batch has NaN for statistics.
        y = stored(y, running, where(full(count, (), INT64) > 0, moved, running), name)
    return _scaled(y, gamma, beta, axis)


@sizes(gamma=channels_of, beta=channels_of)
@graph_function
def group_norm(
    x: Tensor,
    group: int,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Each of `group` runs of channels of each (N, C, ...) item standardised, then scaled."""
    groups = whole_number(group, "group", 1)
    require_at_least(x.ndim, 2, "group_norm needs a batch and channels, got shape {}", x.shape)
    each = x.shape[1] // groups
    message = f"{{}} channels cannot be split into {groups} groups"
    fix = "use a number of groups that divides them"
    require_equal(each * groups, x.shape[1], message, x.shape[1], fix=fix)
    runs = floating(x).reshape((x.shape[0], groups, each, *x.shape[2:]))
    y = standardize(runs, tuple(range(2, runs.ndim)), number(eps, "eps", 0)).y
    # Scaled while it is in groups, since no kernel is fused across a reshape.
    for name, values, apply in (("gamma", gamma, operator.mul), ("beta", beta, operator.add)):
        if values is not None:
            shape = (1, groups, each) + (1,) * (x.ndim - 2)
            y = apply(y, per_channel(values, x, 1, name).reshape(shape))
    return y.reshape(x.shape)


@sizes(gamma=channels_of, beta=channels_of)
@graph_function
def instance_norm(
    x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Each channel of each (N, C, ...) item standardised, then times `gamma` plus `beta`."""
    message = "instance_norm needs a batch, channels and a spatial axis, got shape {}"
    require_at_least(x.ndim, 3, message, x.shape)
    y = standardize(floating(x), tuple(range(2, x.ndim)), number(eps, "eps", 0)).y
    return _scaled(y, gamma, beta, 1)


@sizes(gamma=lambda x, axis: x.shape[axis:], beta=lambda x, axis: x.shape[axis:])
@graph_function
def layer_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    axis: int = -1,
    eps: float = 1e-5,
) -> Tensor:
    """`x` standardised over the axes from `axis` on. `gamma` and `beta` have the shape of those."""
    axis = normalize_axis(axis, x.ndim)
    _require_trailing(x, axis, gamma=gamma, beta=beta)
    y = standardize(floating(x), tuple(range(axis, x.ndim)), number(eps, "eps", 0)).y
    y = y if gamma is None else y * gamma
    return y if beta is None else y + beta


@graph_function
def l2_norm(x: Tensor, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    """x / sqrt(sum of squares over `axis` + eps)."""
    x = floating(x)
    return x * (1 / sqrt((x * x).sum(axis, keepdims=True) + number(eps, "eps", 0)))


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
class ChannelEnergy(Composite, saved_as="channel_energy"):
    """The sum of squares over `size` neighbouring channels.

    It shifts before it squares, so one kernel reads x and nothing is stored. Its own gradient
    shifts one tensor, where that of the expansion would store one for each neighbour.
    """

    size: int

    def infer(self, x: Tensor) -> Spec:
        self.require_axis(1, x)
        if self.size < 1:
            raise self.invalid(f"it cannot sum {self.size} channels")
        return Spec(x.shape, x.dtype)

    def sanitize(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.size >= _MOST_NEIGHBOURS:
            raise self.invalid(f"it cannot sum {self.size} channels")
        return inputs

    def reference(self, x: Array) -> Array:
        margins = replaced(((0, 0),) * x.ndim, 1, (self.size // 2,) * 2)
        squares = np.pad(x * x, margins)
        return np.asarray(sum(squares[:, i : i + x.shape[1]] for i in range(self.size)))

    def expand(self, x: Tensor) -> Tensor:
        return functools.reduce(operator.add, (near * near for near in _neighbours(x, self.size)))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [2 * x * functools.reduce(operator.add, _neighbours(dy, self.size))]


@graph_function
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


@graph_function
def mvn(x: Tensor, axes: int | Sequence[int], eps: float = 1e-9) -> Tensor:
    """(x - mean) / (standard deviation + eps), with the statistics taken over `axes`."""
    centred = x - x.mean(axes, keepdims=True)
    deviation = sqrt_flat_at_zero((centred * centred).mean(axes, keepdims=True))
    return centred * (1 / (deviation + eps))


@sizes(gamma=lambda x, axis: x.shape[axis:])
@graph_function
def rms_norm(x: Tensor, gamma: Tensor | None = None, axis: int = -1, eps: float = 1e-6) -> Tensor:
    """`x` over its root mean square on the axes from `axis` on, whose shape `gamma` has."""
    x, axis = floating(x), normalize_axis(axis, x.ndim)
    _require_trailing(x, axis, gamma=gamma)
    y = x * (1 / sqrt((x * x).mean(range(axis, x.ndim), keepdims=True) + number(eps, "eps", 0)))
    return y if gamma is None else y * gamma


def _require_trailing(x: Tensor, axis: int, **weights: Tensor | None) -> None:
    for name, values in weights.items():
        if values is not None:
            shapes = values.shape, x.shape[axis:]
            message = f"{name} has shape {{}}, but the normalised axes have {{}}"
            require_same_shape(*shapes, message, *shapes)


@graph_function
def cosine_similarity(a: Tensor, b: Tensor, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `axis`. A length counts as at least `eps`."""
    shape = common_shape([a.shape, b.shape])
    a, b = (floating(x).broadcast_to(shape) for x in (a, b))
    first, second = (sqrt(maximum((x * x).sum(axis), number(eps, "eps", 0) ** 2)) for x in (a, b))
    return (a * b).sum(axis) / (first * second)
