"""Max, average, stochastic and pyramid pooling, with Caffe's rounding, padding and ties."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import INT32, INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, ceil_div, constant_shape, smaller
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import Composite, Gradients, Op, Spec
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating
from dragonlite.ops.arithmetic import where
from dragonlite.ops.array import flatten
from dragonlite.ops.random import uniform
from dragonlite.ops.window import Ints, Window, per_axis

#: The fields of a `PoolPass`.
Geometry = tuple[Window, Shape, Shape]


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
        picked = Gather(2)(flatten(x, 2), flatten(index, 2).astype(INT64))
        return where(index < 0, 0, picked.reshape(index.shape))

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


def _pooled_size(size: Dim, kernel: int, stride: int, pad: int, ceil_mode: bool) -> Dim:
    slack = size + 2 * pad - kernel
    if not ceil_mode:
        return slack // stride + 1
    out = ceil_div(slack, stride) + 1
    # Rounding up must not add a window that starts beyond the input.
    return smaller(out, ceil_div(size + pad, stride)) if kernel < stride + pad else out


def pool_geometry(
    x: Tensor, kernel: Ints | None, stride: Ints, pad: Ints, ceil_mode: bool
) -> Geometry:
    """With no kernel, one window covers each image."""
    size, rank = x.shape[2:], x.ndim - 2
    if rank < 1:
        raise ShapeError(f"pooling needs (batch, channels, height, width), got shape {x.shape}")
    if kernel is None:
        return Window(size, size, (0,) * rank, (1,) * rank), size, (1,) * rank
    kernels = per_axis(kernel, rank, "the kernel size", 1)
    strides, pads = per_axis(stride, rank, "stride", 1), per_axis(pad, rank, "pad", 0)
    if any(p >= k for p, k in zip(pads, kernels, strict=True)):
        raise ShapeError(
            f"pad {pads} is not smaller than the kernel {kernels}", fix="use less padding"
        )
    axes = zip(size, kernels, strides, pads, strict=True)
    out = tuple(_pooled_size(n, k, s, p, ceil_mode) for n, k, s, p in axes)
    return Window(kernels, strides, pads, (1,) * rank), size, out


def pyramid_geometry(x: Tensor, bins: int) -> Geometry:
    """`bins` windows side by side along each axis, with the padding that they need to fit."""
    size = x.shape[2:]
    kernel = tuple(ceil_div(dim, bins) for dim in size)
    pad = tuple(ceil_div(k * bins - dim, 2) for k, dim in zip(kernel, size, strict=True))
    for length, margin in zip(kernel, pad, strict=True):
        message = f"an image of size {{}} is too small for {bins} bins along each side"
        fix = "use a larger input or a lower pyramid"
        require_at_least(length, margin + 1, message, size, fix=fix)
    return Window(kernel, kernel, pad, (1,) * len(size)), size, (bins,) * len(size)


def max_pool_with_index(x: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    index = MaxPoolIndex(*geometry)(x)
    return IndexedMaxPool(*geometry)(x, index), index


def averaged(x: Tensor, geometry: Geometry) -> Tensor:
    window, size, out = geometry
    if window.kernel == size and not any(window.pad):  # a reduction shares out one large window
        return x.mean(range(2, x.ndim), keepdims=True)
    return AvgPool(window, size, out)(x)


def sampled_pool(x: Tensor, geometry: Geometry, stream: Tensor) -> Tensor:
    """Stochastic pooling in training: one element of each window, larger ones more often."""
    draws = uniform(stream, x.shape[:2] + geometry[2]).astype(x.dtype)
    return PoolPick(*geometry)(x, SampledPoolIndex(*geometry)(x, draws))


def expected_pool(x: Tensor, geometry: Geometry) -> Tensor:
    """Stochastic pooling in testing: what `sampled_pool` gives on average."""
    mean, mean_square = averaged(x, geometry), averaged(x * x, geometry)
    return where(mean > 0, mean_square / where(mean > 0, mean, 1), 0)


@graph_function
def max_pool(
    x: Tensor, kernel: Ints | None, stride: Ints = 1, pad: Ints = 0, ceil_mode: bool = True
) -> Tensor:
    """The maximum of each window of (N, C, ...) images. A `kernel` of None covers the image."""
    return max_pool_with_index(floating(x), pool_geometry(x, kernel, stride, pad, ceil_mode))[0]


@graph_function
def avg_pool(
    x: Tensor, kernel: Ints | None, stride: Ints = 1, pad: Ints = 0, ceil_mode: bool = True
) -> Tensor:
    """The mean of each window, padding included. A `kernel` of None covers the image."""
    return averaged(floating(x), pool_geometry(x, kernel, stride, pad, ceil_mode))
