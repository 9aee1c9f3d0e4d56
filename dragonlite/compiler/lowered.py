"""Operators that exist only inside the compiler: they say how and where, not what."""

from __future__ import annotations

from dataclasses import dataclass, field

from dragonlite.graph.elementwise import Elementwise
from dragonlite.graph.op import Op, Spec
from dragonlite.graph.reduce import Reduce
from dragonlite.graph.sizes import Dim
from dragonlite.graph.tensor import Tensor

#: Axes from the one with the largest stride to the one with the smallest.
Order = tuple[int, ...]


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


@dataclass(frozen=True)
class Arrange(Elementwise):
    """The input in memory, densely, in `order`. It costs nothing if the input is so already."""

    order: Order


@dataclass(frozen=True)
class InMemory(Elementwise):
    """The input in memory, with any strides. Only `Full` and `Arange` are not there already."""


def arranged(x: Tensor, order: Order | None = None) -> Tensor:
    """`x` laid out in `order`; row-major by default."""
    return Arrange(tuple(range(x.ndim)) if order is None else order)(x)


@dataclass(frozen=True)
class Copy(Elementwise):
    """A store to a place of its own: an output, or a part of a concatenation."""

    place: object = field(default_factory=object)


@dataclass(frozen=True)
class Fold(Op):
    """A reduction in `parts` shares, which lie along a new first axis."""

    reduce: Reduce
    parts: Dim

    def infer(self, x: Tensor) -> Spec:
        return Spec((self.parts, *self.reduce.infer(x).shape), x.dtype)


@dataclass(frozen=True)
class Anchor(Op):
    """An operator that brings its own loops. Elementwise users become its epilogue."""

    def order(self, ndim: int) -> Order:
        return tuple(range(ndim))
