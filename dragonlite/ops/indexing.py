"""Reading and adding at indices. The two primitives are each other's gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dragonlite.errors import ShapeError
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.memory import Array
from dragonlite.graph.op import BOOL, INT64, Gradients, Op, Spec, normalize_axis
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.sizes import Dim, ceil_div, constant_shape, larger, replaced, smaller
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, narrow
from dragonlite.ops.check import CheckedIndices, with_requirements


@dataclass(frozen=True)
class Indexed(Op):
    """`index` is int64, and is clamped. Off `axis`, its sizes are the other input's, or 1."""

    axis: int

    def _require_fit(self, x: Tensor, index: Tensor, size: Dim) -> None:
        message = f"indices of shape {{}} along axis {self.axis} do not fit shape {{}}"
        require_equal(index.ndim, x.ndim, message, index.shape, x.shape)
        for axis, dim in enumerate(index.shape):
            if axis != self.axis and dim != 1:
                require_equal(dim, x.shape[axis], message, index.shape, x.shape)
        message = f"axis {self.axis} is empty, so no index is in range"
        require_at_least(size, smaller(index.size, 1), message)


@dataclass(frozen=True)
class Gather(Indexed):
    def infer(self, x: Tensor, index: Tensor) -> Spec:
        self._require_fit(x, index, x.shape[self.axis])
        return Spec(replaced(x.shape, self.axis, index.shape[self.axis]), x.dtype)

    def reference(self, x: Array, index: Array) -> Array:
        return np.take_along_axis(x, index.clip(0, x.shape[self.axis] - 1), self.axis)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, index: Tensor) -> Gradients:
        return ScatterAdd(self.axis, x.shape[self.axis])(dy, index), None


@dataclass(frozen=True)
class ScatterAdd(Indexed):
    """Zeros with `size` places along `axis`, to which the values are added in their order."""

    size: Dim

    def infer(self, values: Tensor, index: Tensor) -> Spec:
        self._require_fit(values, index, self.size)
        message = "there are {} values for {} indices"
        counts = values.shape[self.axis], index.shape[self.axis]
        require_equal(*counts, message, *counts)
        return Spec(replaced(values.shape, self.axis, self.size), values.dtype)

    def reference(self, values: Array, index: Array) -> Array:
        (size,) = constant_shape((self.size,))
        y = np.zeros(replaced(values.shape, self.axis, size), values.dtype)
        grid = np.indices(values.shape, sparse=True)
        np.add.at(y, replaced(tuple(grid), self.axis, index.clip(0, size - 1)), values)
        return y

    def grad(self, dy: Tensor, y: Tensor, values: Tensor, index: Tensor) -> Gradients:
        return Gather(self.axis)(dy, index), None


def take_unchecked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take` for int64 indices that are known to be in range, or have had their own check."""
    y = Gather(axis)(x, along(indices, axis, x.ndim))
    return y.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@deferrable
def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The entries of `x` along `axis`, which the axes of `indices` replace.

    An index that is negative or too large raises `BadIndexError` when the graph runs.
    """
    axis = normalize_axis(axis, x.ndim)
    return take_unchecked(x, CheckedIndices(x.shape[axis]).whole_numbers(indices), axis)


@deferrable
def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Each row along `axis` read at its own indices. `indices` has the rank of `x`."""
    axis = normalize_axis(axis, x.ndim)
    return Gather(axis)(x, CheckedIndices(x.shape[axis]).whole_numbers(indices))


@deferrable
@with_requirements
def index_add(x: Tensor, indices: Tensor, values: Tensor, axis: int = 0) -> Tensor:
    """`x` with `values` added to the entries that `take` would read. Repeats add up, in order."""
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    wanted = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    message = "the values have shape {}, but the entries they are added to have {}"
    require_same_shape(values.shape, wanted, message, values.shape, wanted)
    rows = values.reshape(replaced(x.shape, axis, indices.size))
    index = along(CheckedIndices(size).whole_numbers(indices), axis, x.ndim)
    return x + ScatterAdd(axis, size)(rows.astype(INT64) if rows.dtype == BOOL else rows, index)


def _bound(given: int | None, size: Dim, default: Dim, shift: int) -> Dim:
    """A slice's start or stop, plus `shift`, held between 0 and `size`."""
    if given is None:
        return default
    place = operator.index(given)
    return smaller(place + shift, size) if place >= 0 else larger(size + place + shift, 0)


@deferrable
def strided_slice(x: Tensor, slices: Sequence[slice]) -> Tensor:
    """`x[*slices]` as in NumPy, with one slice for each leading axis. A step of 1 is a view."""
    if len(slices) > x.ndim:
        raise ShapeError(f"{len(slices)} slices are too many for shape {x.shape}")
    for axis, cut in enumerate(slices):
        size, step = x.shape[axis], 1 if cut.step is None else operator.index(cut.step)
        if step == 0:
            raise ShapeError("a slice's step cannot be 0")
        first, last = (cut.start, cut.stop) if step > 0 else (cut.stop, cut.start)
        low, high = _bound(first, size, 0, step < 0), _bound(last, size, size, step < 0)
        length = size if (low, high) == (0, size) else larger(high - low, 0)
        if step == 1:
            x = narrow(x, axis, low, length)
        else:
            steps = arange(ceil_div(length, abs(step))) * step
            x = take_unchecked(x, steps + (low if step > 0 else high - 1), axis)
    return x
