"""Reductions. `axis` is one axis, several, or None for all."""

from __future__ import annotations

from dragonlite.core.dtypes import BOOL, INT64, is_float
from dragonlite.core.sizes import product
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import normalize_axes, normalize_axis
from dragonlite.graph.primitives.reduce import Prod, RunningSum
from dragonlite.graph.tensor import Axes, Tensor
from dragonlite.ops.activation import floating
from dragonlite.ops.arithmetic import (
    exp,
    isfinite,
    log,
    maximum,
    sqrt_flat_at_zero,
    stop_gradient,
    where,
)
from dragonlite.ops.array import full
from dragonlite.ops.settings import number


@graph_function
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.sum(axis, keepdims)


@graph_function
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.mean(axis, keepdims)


@graph_function
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.max(axis, keepdims)


@graph_function
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.min(axis, keepdims)


def moments(x: Tensor, axis: Axes = None, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance."""
    centre = mean(x, axis, keepdims)
    centred = x - x.mean(axis, keepdims=True)
    return centre, (centred * centred).mean(axis, keepdims)


@graph_function
def var(x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """The sum of squares about the mean, over the count less `ddof`."""
    centred = x - x.mean(axis, keepdims=True)
    count = full(
        product(x.shape[index] for index in normalize_axes(axis, x.ndim)), (), centred.dtype
    )
    return (centred * centred).sum(axis, keepdims) / maximum(count - number(ddof, "ddof", 0), 0)


def std(x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    return sqrt_flat_at_zero(var(x, axis, keepdims, ddof=ddof))


@graph_function
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _countable(x)._reduced(Prod, axis, keepdims)


@graph_function
def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.astype(BOOL).max(axis, keepdims)


@graph_function
def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return x.astype(BOOL).min(axis, keepdims)


@graph_function
def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    top = stop_gradient(floating(x).max(axis, keepdims=True))
    top = where(isfinite(top), top, 0)
    total = log(exp(x - top).sum(axis, keepdims))
    return total + top.reshape(total.shape)


@graph_function
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """Running sums along `axis`, or of the flattened tensor."""
    x = x.reshape((x.size,)) if axis is None else x
    return RunningSum(normalize_axis(axis or 0, x.ndim))(_countable(x))


def _countable(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else x.astype(INT64)
