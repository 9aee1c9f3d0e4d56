"""Reading and adding at indices. The two primitives are each other's gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dragonlite.core.dtypes import INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, constant_shape, replaced, smaller
from dragonlite.graph.op import Gradients, Op, Spec
from dragonlite.graph.requirements import require_at_least, require_equal

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class Indexed(Op):
    """An operator that reads or writes along `axis` at the int64 indices of its second input.

    Indices out of range are clamped. On the other axes, the index has the first input's sizes or 1.
    """

    axis: int

    def _require_fit(self, x: Tensor, index: Tensor, size: Dim) -> None:
        """Require `index` to fit `x`. `size` is the length of the axis that is indexed."""
        self.require_exact_dtype(INT64, index)
        message = f"indices of shape {{}} along axis {self.axis} do not fit shape {{}}"
        require_equal(index.ndim, x.ndim, message, index.shape, x.shape)
        for axis, dim in enumerate(index.shape):
            if axis != self.axis and dim != 1:
                require_equal(dim, x.shape[axis], message, index.shape, x.shape)
        message = f"axis {self.axis} is empty, so no index is in range"
        require_at_least(size, smaller(index.size, 1), message)


class Gather(Indexed, saved_as="gather"):
    """NumPy's `take_along_axis`."""

    def infer(self, x: Tensor, index: Tensor) -> Spec:
        self.require_axis(self.axis, x)
        self._require_fit(x, index, x.shape[self.axis])
        return Spec(replaced(x.shape, self.axis, index.shape[self.axis]), x.dtype)

    def reference(self, x: Array, index: Array) -> Array:
        return np.take_along_axis(x, index.clip(0, x.shape[self.axis] - 1), self.axis)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, index: Tensor) -> Gradients:
        return ScatterAdd(self.axis, x.shape[self.axis])(dy, index), None


@dataclass(frozen=True)
class ScatterAdd(Indexed, saved_as="scatter_add"):
    """Zeros of length `size` along `axis`, to which the values are added at their indices."""

    size: Dim
    #: Whether a value replaces the earlier ones at its index. They get the gradient all the same.
    overwrite: bool = False

    def infer(self, values: Tensor, index: Tensor) -> Spec:
        self.require_axis(self.axis, values)
        self._require_fit(values, index, self.size)
        message = "there are {} values for {} indices"
        counts = values.shape[self.axis], index.shape[self.axis]
        require_equal(*counts, message, *counts)
        return Spec(replaced(values.shape, self.axis, self.size), values.dtype)

    def reference(self, values: Array, index: Array) -> Array:
        (size,) = constant_shape((self.size,))
        y = np.zeros(replaced(values.shape, self.axis, size), values.dtype)
        grid = np.indices(values.shape, sparse=True)
        places = replaced(tuple(grid), self.axis, index.clip(0, size - 1))
        if self.overwrite:
            y[places] = values
        else:
            np.add.at(y, places, values)
        return y

    def grad(self, dy: Tensor, y: Tensor, values: Tensor, index: Tensor) -> Gradients:
        return Gather(self.axis)(dy, index), None


def take_unchecked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take` for int64 indices that are known to be in range, or have had their own check."""
    y = Gather(axis)(x, indices.reshape(replaced((1,) * x.ndim, axis, indices.size)))
    return y.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
