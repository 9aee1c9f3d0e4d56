"""Pooling primitives and their gradients, with Caffe's padding and ties."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dragonlite.core.dtypes import FLOAT32, FLOATS, INT32, INT64, UINT8, DType
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, constant_shape, product, smaller
from dragonlite.graph.op import Composite, Gradients, Op, Spec
from dragonlite.graph.primitives.elementwise import Where
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.reduce import Max
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class PoolPass(Op):
    """A pooling or its gradient. `size` and `out` are the spatial sizes before and after it."""

    window: Window
    size: Shape
    out: Shape
    diagram_role: ClassVar[str | None] = "pooling"
    #: Whether it also takes the uint8 levels of quantised images.
    takes_levels: ClassVar[bool] = False

    def flops(self, y: Tensor) -> Dim:
        return product((*y.shape[:2], *self.out, *self.window.kernel))

    def sanitize(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.window.require_addressable()
        return inputs

    def _padded(self, x: Array, filler: float) -> Array:
        extent = self.window.padded_size(x.shape[2:], constant_shape(self.out))
        padded = np.full(x.shape[:2] + extent, filler, x.dtype)
        padded[self.window.interior(x.shape[2:])] = x
        return padded

    def _taps(self, x: Array, filler: float) -> list[Array]:
        """For each position in the window, what every window sees there. Padding is `filler`."""
        padded = self._padded(x, filler)
        return [padded[seen] for _, seen in self.window.taps(constant_shape(self.out), x.shape[2:])]

    def _areas(self) -> Array:
        """The divisor of each window's average. Padding counts, but not what lies beyond it."""
        window = self.window
        columns = map(
            constant_shape, (window.kernel, window.stride, window.pad, self.size, self.out)
        )
        lengths = [
            np.minimum(kernel, size + 2 * pad - np.arange(out) * stride)
            for kernel, stride, pad, size, out in zip(*columns, strict=True)
        ]
        return np.asarray(functools.reduce(np.multiply.outer, lengths))

    def _require_geometry(self, x: Tensor, spatial: Shape) -> None:
        """`x` must be float images of this spatial size, and each window must hold a pixel."""
        window = self.window
        if not (self.takes_levels and x.dtype == UINT8):
            self.require_dtype(FLOATS, x)
        if not window.rank or set(window.dilation) != {1}:
            raise self.invalid("it has no spatial axis, or is dilated")
        self.require_rank(window.rank, self.size, self.out)
        self.require_shape(x.shape[:2] + spatial, x.shape)
        message = "the pooling window of size {} does not fit in the input of shape {}"
        details = window.kernel, x.shape[:2] + self.size
        fix = "use a larger input, a smaller kernel or more padding"
        for size, out in zip(self.size, self.out, strict=True):
            require_at_least(smaller(out, size), 1, message, *details, fix=fix)
        window.require_valid()
        for axis, (size, out) in enumerate(zip(self.size, self.out, strict=True)):
            last_start = (out - 1) * window.stride[axis] - window.pad[axis]
            for overlap in (size - last_start, window.kernel[axis] - window.pad[axis]):
                require_at_least(overlap, 1, message, *details, fix=fix)

    def _pooled_shape(self, x: Tensor) -> Shape:
        """The result's shape, for an operator that goes from pixels to windows."""
        self._require_geometry(x, self.size)
        return x.shape[:2] + self.out

    def _unpooled_shape(self, dy: Tensor) -> Shape:
        """The result's shape, for an operator that goes from windows back to pixels."""
        self._require_geometry(dy, self.out)
        return dy.shape[:2] + self.size

    def _require_one_per_window(self, values: Tensor, dtype: DType, x: Tensor) -> None:
        self.require_exact_dtype(dtype, values)
        self.require_shape(x.shape[:2] + self.out, values.shape)


class MaxPool(PoolPass, saved_as="max_pool"):
    """The maximum of each window. As in Caffe, NaN never wins."""

    takes_levels = True

    def infer(self, x: Tensor) -> Spec:
        return Spec(self._pooled_shape(x), x.dtype)

    def reference(self, x: Array) -> Array:
        lowest = Max(()).neutral(x.dtype)
        return np.asarray(np.fmax.reduce(self._taps(x, lowest), initial=lowest))


class IndexedMaxPool(PoolPass, Composite, saved_as="indexed_max_pool"):
    """`MaxPool`, with the argmax index as a second input, which only its gradient reads."""

    def infer(self, x: Tensor, index: Tensor) -> Spec:
        self._require_geometry(x, self.size)
        self._require_one_per_window(index, INT32, x)
        return Spec(index.shape, x.dtype)

    def reference(self, x: Array, index: Array) -> Array:
        return MaxPool(self.window, self.size, self.out).reference(x)

    def expand(self, x: Tensor, index: Tensor) -> Tensor:
        return MaxPool(self.window, self.size, self.out)(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, index: Tensor) -> Gradients:
        return MaxPoolGrad(self.window, self.size, self.out)(dy, index), None


class MaxPoolIndex(PoolPass, saved_as="max_pool_index"):
    """The index of each window's first maximum in its flattened image plane, or -1."""

    diagram_role = None  # it is only the first half of a pooling

    def flops(self, y: Tensor) -> Dim:
        return 0  # the index comes with the maximum

    def infer(self, x: Tensor) -> Spec:
        return Spec(self._pooled_shape(x), INT32)

    def reference(self, x: Array) -> Array:
        places = np.arange(math.prod(x.shape[2:]), dtype=INT32).reshape(1, 1, *x.shape[2:])
        best = np.full(x.shape[:2] + constant_shape(self.out), -np.inf)
        index = np.full(best.shape, -1, INT32)
        for value, place in zip(self._taps(x, -np.inf), self._taps(places, -1), strict=True):
            index = np.where(value > best, place, index)
            best = np.fmax(best, value)
        return index


class MaxPoolGrad(PoolPass, saved_as="max_pool_grad"):
    """Adds each window's gradient to the pixel that `index` names."""

    def infer(self, dy: Tensor, index: Tensor) -> Spec:
        self._require_one_per_window(index, INT32, dy)
        return Spec(self._unpooled_shape(dy), dy.dtype)

    def reference(self, dy: Array, index: Array) -> Array:
        size = constant_shape(self.size)
        dx = np.zeros((*dy.shape[:2], math.prod(size) + 1), dy.dtype)  # -1 goes to the extra one
        image, channel = np.indices(dy.shape)[:2]
        np.add.at(dx, (image, channel, index), dy)
        return dx[..., :-1].reshape(dy.shape[:2] + size)

    def grad(self, ddx: Tensor, dx: Tensor, dy: Tensor, index: Tensor) -> Gradients:
        return PoolPick(self.window, self.size, self.out)(ddx, index), None


class PoolPick(PoolPass, Composite, saved_as="pool_pick"):
    """The element that `index` names in each window, or 0 for -1: `MaxPoolGrad`, transposed."""

    def infer(self, x: Tensor, index: Tensor) -> Spec:
        self._require_geometry(x, self.size)
        self._require_one_per_window(index, INT32, x)
        return Spec(index.shape, x.dtype)

    def reference(self, x: Array, index: Array) -> Array:
        planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
        image, channel = np.indices(index.shape)[:2]
        return np.where(index < 0, 0, planes[image, channel, index])

    def expand(self, x: Tensor, index: Tensor) -> Tensor:
        planes, places = (t.reshape((*t.shape[:2], product(t.shape[2:]))) for t in (x, index))
        picked = Gather(2)(planes, places.astype(INT64))
        return Where()(index < 0, 0, picked.reshape(index.shape))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, index: Tensor) -> Gradients:
        return MaxPoolGrad(self.window, self.size, self.out)(dy, index), None


class SampledPoolIndex(PoolPass, saved_as="sampled_pool_index"):
    """The index of a random element of each window, in the form that `MaxPoolIndex` gives.

    An element's chance is its share of the window's positive values. `draws` has a number in [0, 1)
    for each window.
    """

    def infer(self, x: Tensor, draws: Tensor) -> Spec:
        self._require_one_per_window(draws, x.dtype, x)
        return Spec(self._pooled_shape(x), INT32)

    def reference(self, x: Array, draws: Array) -> Array:
        places = np.arange(math.prod(x.shape[2:]), dtype=INT32).reshape(1, 1, *x.shape[2:])
        sums = np.cumsum(self._taps(np.fmax(x, 0), 0), axis=0)
        index = np.full(draws.shape, -1, INT32)
        for reached, place in zip(sums >= draws * sums[-1], self._taps(places, -1), strict=True):
            index = np.where(reached & (index < 0), place, index)
        return index


class AvgPool(PoolPass, saved_as="avg_pool"):
    """The mean of each window, padding included. The mean of uint8 levels is float32."""

    takes_levels = True

    def infer(self, x: Tensor) -> Spec:
        return Spec(self._pooled_shape(x), FLOAT32 if x.dtype == UINT8 else x.dtype)

    def reference(self, x: Array) -> Array:
        x = x.astype(FLOAT32) if x.dtype == UINT8 else x
        return np.asarray(np.sum(self._taps(x, 0), axis=0) / self._areas(), x.dtype)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [AvgPoolGrad(self.window, self.size, self.out)(dy)]


class AvgPoolGrad(PoolPass, saved_as="avg_pool_grad"):
    """Shares each window's gradient equally among its pixels."""

    def infer(self, dy: Tensor) -> Spec:
        return Spec(self._unpooled_shape(dy), dy.dtype)

    def reference(self, dy: Array) -> Array:
        size = constant_shape(self.size)
        dx = self._padded(np.zeros(dy.shape[:2] + size, dy.dtype), 0)
        for _, seen in self.window.taps(dy.shape[2:], constant_shape(self.size)):
            dx[seen] += dy / self._areas()
        return dx[self.window.interior(size)]

    def grad(self, ddx: Tensor, dx: Tensor, dy: Tensor) -> Gradients:
        return [AvgPool(self.window, self.size, self.out)(ddx)]
