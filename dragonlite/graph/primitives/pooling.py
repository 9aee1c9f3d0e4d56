"""Pooling primitives and their gradients, with Caffe's padding and ties."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import INT32, INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Shape, constant_shape, product, smaller
from dragonlite.graph.op import Composite, Gradients, Op, Spec
from dragonlite.graph.primitives.elementwise import Where
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class PoolPass(Op):
    """`size` and `out` are the spatial sizes before and after pooling."""

    window: Window
    size: Shape
    out: Shape

    def _padded(self, x: Array, filler: float) -> Array:
        extent = self.window.padded_size(x.shape[2:], constant_shape(self.out))
        padded = np.full(x.shape[:2] + extent, filler, x.dtype)
        padded[self.window.interior(x.shape[2:])] = x
        return padded

    def _taps(self, x: Array, filler: float) -> list[Array]:
        padded = self._padded(x, filler)
        return [padded[seen] for _, seen in self.window.taps(constant_shape(self.out))]

    def _areas(self) -> Array:
        """What an average divides by: padding counts, but not what hangs over the padding."""
        window = self.window
        columns = map(
            constant_shape, (window.kernel, window.stride, window.pad, self.size, self.out)
        )
        lengths = [
            np.minimum(kernel, size + 2 * pad - np.arange(out) * stride)
            for kernel, stride, pad, size, out in zip(*columns, strict=True)
        ]
        return np.asarray(functools.reduce(np.multiply.outer, lengths))

    def _pooled_spec(self, x: Tensor) -> Spec:
        for axis, size in enumerate(self.size):
            require_at_least(
                smaller(self.out[axis], size),
                1,
                "the pooling window of size {} does not fit in the input of shape {}",
                *(self.window.kernel, x.shape),
                fix="use a larger input, a smaller kernel or more padding",
            )
        return Spec(x.shape[:2] + self.out, x.dtype)


class MaxPool(PoolPass):
    """As in Caffe, NaN never wins."""

    def infer(self, x: Tensor) -> Spec:
        return self._pooled_spec(x)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.fmax.reduce(self._taps(x, -np.inf), initial=-np.inf))


class IndexedMaxPool(PoolPass, Composite):
    """`MaxPool` with its index as an input, so the forward pass finds that for the gradient."""

    def infer(self, x: Tensor, index: Tensor) -> Spec:
        return Spec(index.shape, x.dtype)

    def reference(self, x: Array, index: Array) -> Array:
        return MaxPool(self.window, self.size, self.out).reference(x)

    def expand(self, x: Tensor, index: Tensor) -> Tensor:
        return MaxPool(self.window, self.size, self.out)(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, index: Tensor) -> Gradients:
        return MaxPoolGrad(self.window, self.size, self.out)(dy, index), None


class MaxPoolIndex(PoolPass):
    """The place of each window's first maximum in its flattened image plane, or -1."""

    def infer(self, x: Tensor) -> Spec:
        return Spec(self._pooled_spec(x).shape, INT32)

    def reference(self, x: Array) -> Array:
        places = np.arange(math.prod(x.shape[2:]), dtype=INT32).reshape(1, 1, *x.shape[2:])
        best = np.full(x.shape[:2] + constant_shape(self.out), -np.inf)
        index = np.full(best.shape, -1, INT32)
        for value, place in zip(self._taps(x, -np.inf), self._taps(places, -1), strict=True):
            index = np.where(value > best, place, index)
            best = np.fmax(best, value)
        return index


class MaxPoolGrad(PoolPass):
    def infer(self, dy: Tensor, index: Tensor) -> Spec:
        return Spec(dy.shape[:2] + self.size, dy.dtype)

    def reference(self, dy: Array, index: Array) -> Array:
        size = constant_shape(self.size)
        dx = np.zeros((*dy.shape[:2], math.prod(size) + 1), dy.dtype)  # -1 goes to the extra one
        image, channel = np.indices(dy.shape)[:2]
        np.add.at(dx, (image, channel, index), dy)
        return dx[..., :-1].reshape(dy.shape[:2] + size)

    def grad(self, ddx: Tensor, dx: Tensor, dy: Tensor, index: Tensor) -> Gradients:
        return PoolPick(self.window, self.size, self.out)(ddx, index), None


class PoolPick(PoolPass, Composite):
    """The element that `index` names in each window, or 0 for -1: `MaxPoolGrad`, transposed."""

    def infer(self, x: Tensor, index: Tensor) -> Spec:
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


class SampledPoolIndex(PoolPass):
    """Like `MaxPoolIndex`, but a place's chance is its share of the window's positive values.

    `draws` has a number in [0, 1) for each window.
    """

    def infer(self, x: Tensor, draws: Tensor) -> Spec:
        return Spec(self._pooled_spec(x).shape, INT32)

    def reference(self, x: Array, draws: Array) -> Array:
        places = np.arange(math.prod(x.shape[2:]), dtype=INT32).reshape(1, 1, *x.shape[2:])
        sums = np.cumsum(self._taps(np.fmax(x, 0), 0), axis=0)
        index = np.full(draws.shape, -1, INT32)
        for reached, place in zip(sums >= draws * sums[-1], self._taps(places, -1), strict=True):
            index = np.where(reached & (index < 0), place, index)
        return index


class AvgPool(PoolPass):
    def infer(self, x: Tensor) -> Spec:
        return self._pooled_spec(x)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.sum(self._taps(x, 0), axis=0) / self._areas(), x.dtype)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [AvgPoolGrad(self.window, self.size, self.out)(dy)]


class AvgPoolGrad(PoolPass):
    def infer(self, dy: Tensor) -> Spec:
        return Spec(dy.shape[:2] + self.size, dy.dtype)

    def reference(self, dy: Array) -> Array:
        size = constant_shape(self.size)
        dx = self._padded(np.zeros(dy.shape[:2] + size, dy.dtype), 0)
        for _, seen in self.window.taps(dy.shape[2:]):
            dx[seen] += dy / self._areas()
        return dx[self.window.interior(size)]

    def grad(self, ddx: Tensor, dx: Tensor, dy: Tensor) -> Gradients:
        return [AvgPool(self.window, self.size, self.out)(ddx)]
