"""Reductions. `axis` is one axis, several, or None for all."""

from __future__ import annotations

from dragonlite.graph.checks import graph_function
from dragonlite.graph.tensor import Axes, Tensor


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
