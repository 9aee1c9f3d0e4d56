"""Primitives that move or make elements without arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dragonlite.core.dtypes import INT64, INTEGERS, DType, kind_of
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, Size, constant_shape, product, replaced
from dragonlite.errors import ShapeError
from dragonlite.graph.op import Gradients, Op, PassThrough, Spec
from dragonlite.graph.requirements import require_at_least, require_equal

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class Full(Op, saved_as="full"):
    """A tensor filled with one number, or with the value of a size. It takes no memory."""

    value: float | Size
    shape: Shape
    dtype: DType

    def _identity(self) -> tuple[object, ...]:
        """What equality compares. 0.0 equals -0.0, but one cannot stand for the other."""
        negative_zero = isinstance(self.value, float) and str(self.value) == "-0.0"
        return self.value, negative_zero, self.shape, self.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Full) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def infer(self) -> Spec:
        if kind_of(self.dtype) in INTEGERS and not isinstance(self.value, Size):
            limits = np.iinfo(self.dtype)
            if not limits.min <= self.value <= limits.max:
                raise self.invalid(f"{self.dtype} cannot hold {self.value}")
        return Spec(self.shape, self.dtype)

    def reference(self) -> Array:
        return np.full(constant_shape(self.shape), self.value, self.dtype)


@dataclass(frozen=True)
class Arange(Op, saved_as="arange"):
    """The int64 vector 0, 1, ..., count - 1. It takes no memory."""

    count: Dim

    def infer(self) -> Spec:
        require_at_least(self.count, 0, "a range cannot have {} elements", self.count)
        return Spec((self.count,), INT64)

    def reference(self) -> Array:
        return np.arange(*constant_shape((self.count,)), dtype=INT64)


class ViewOp(Op):
    """An operator that reads its input through other strides, and so needs no kernel."""


@dataclass(frozen=True)
class Reshape(ViewOp, saved_as="reshape"):
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        message = "cannot reshape {} to {}: they hold different numbers of elements"
        require_equal(x.size, product(self.shape), message, x.shape, self.shape)
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return x.reshape(constant_shape(self.shape))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy.reshape(x.shape)]


@dataclass(frozen=True)
class Transpose(ViewOp, saved_as="transpose"):
    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        if sorted(self.axes) != list(range(x.ndim)):
            raise ShapeError(f"{self.axes} is not an order of the axes of shape {x.shape}")
        return Spec(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy.transpose([self.axes.index(axis) for axis in range(x.ndim)])]


@dataclass(frozen=True)
class Broadcast(ViewOp, saved_as="broadcast"):
    """The input with its axes of size 1 repeated to fill `shape`, which has the same rank."""

    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        message = "cannot broadcast shape {} to {}"
        require_equal(x.ndim, len(self.shape), message, x.shape, self.shape)
        for old, new in zip(x.shape, self.shape, strict=True):
            if old != 1:
                require_equal(old, new, message, x.shape, self.shape)
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, constant_shape(self.shape))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy.sum([axis for axis, dim in enumerate(x.shape) if dim == 1], keepdims=True)]


@dataclass(frozen=True)
class Slice(ViewOp, saved_as="slice"):
    """The box of `shape` within the input, whose first corner is `starts`."""

    starts: Shape
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        self.require_rank(x.ndim, self.starts, self.shape)
        _require_box_inside(self.starts, self.shape, x.shape)
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        box = zip(constant_shape(self.starts), constant_shape(self.shape), strict=True)
        cuts: list[Any] = [slice(start, start + count) for start, count in box]
        return x[*cuts, ...]  # with the ellipsis, even a scalar gives a view

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [Pad(self.starts, x.shape)(dy)]


@dataclass(frozen=True)
class Pad(Op, saved_as="pad"):
    """Zeros of `shape`, with the input laid in at `starts`."""

    starts: Shape
    shape: Shape

    def infer(self, x: Tensor) -> Spec:
        self.require_rank(x.ndim, self.starts, self.shape)
        _require_box_inside(self.starts, x.shape, self.shape)
        return Spec(self.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        y = np.zeros(constant_shape(self.shape), x.dtype)
        Slice(self.starts, x.shape).reference(y)[...] = x
        return y

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [Slice(self.starts, x.shape)(dy)]


def _require_box_inside(starts: Shape, box: Shape, shape: Shape) -> None:
    message = "a slice of shape {} at {} does not fit in shape {}"
    for start, count, dim in zip(starts, box, shape, strict=True):
        if start != 0 or count != dim:
            for slack in (start, dim - start - count):
                require_at_least(slack, 0, message, box, starts, shape)


def at_most_one(dim: Dim) -> bool:
    """Whether `dim` broadcasts: it is 1, or the length of x[:1], which is 1 unless x is empty."""
    if isinstance(dim, int):
        return dim == 1
    atom, shift = dim.as_shifted_atom() or (None, 0)
    return atom is not None and not shift and atom.kind == "min" and 1 in atom.operands


def narrow(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    """The `count` entries of `x` along `axis` from `start` on, as a view."""
    return Slice(replaced((0,) * x.ndim, axis, start), replaced(x.shape, axis, count))(x)


def number_in(x: Tensor) -> float | None:
    """The number that `x` repeats, if it is such a constant."""
    while isinstance(x.op, ViewOp | PassThrough):
        x = x.inputs[0]
    return x.op.value if isinstance(x.op, Full) and not isinstance(x.op.value, Size) else None
