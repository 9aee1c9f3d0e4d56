"""Max, average, stochastic and pyramid pooling, with Caffe's rounding, padding and ties."""

from __future__ import annotations

from dragonlite.core.sizes import Dim, Shape, ceil_div, smaller
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.pooling import (
    AvgPool,
    IndexedMaxPool,
    MaxPoolIndex,
    PoolPick,
    SampledPoolIndex,
)
from dragonlite.graph.primitives.window import Ints, Window, per_axis
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating
from dragonlite.ops.arithmetic import where
from dragonlite.ops.array import arange
from dragonlite.ops.random import uniform

#: The fields of a `PoolPass`.
Geometry = tuple[Window, Shape, Shape]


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
    """The window and the sizes for pooling `x`. With no kernel, one window covers each image."""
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
    """The geometry of `bins` windows side by side along each axis, padded so that they fit."""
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
    """Average pooling of `x`. One window over the whole image becomes a mean, which is faster."""
    window, size, out = geometry
    covers = all(
        smaller(kernel, dim) == dim for kernel, dim in zip(window.kernel, size, strict=True)
    )
    if covers and set(out) == {1} and not any(window.pad):  # threads can share a reduction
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


@graph_function
def adaptive_avg_pool(x: Tensor, size: Ints) -> Tensor:
    """(N, C, ...) images averaged down to `size`. Windows overlap where it does not divide them."""
    require_at_least(x.ndim, 3, "pooling needs (batch, channels, ...), got shape {}", x.shape)
    x, wanted = floating(x), per_axis(size, x.ndim - 2, "the size", 1)
    if set(wanted) == {1}:
        return x.mean(range(2, x.ndim), keepdims=True)
    for axis, new in enumerate(wanted, 2):
        old, bins = x.shape[axis], arange(new)[:, None]
        start, stop = bins * old // new, ((bins + 1) * old + new - 1) // new
        places = start + arange(ceil_div(old, new) + 1)
        tail = (..., *[None] * (x.ndim - 1 - axis))
        seen = where((places < stop)[tail], take_unchecked(x, places, axis), 0)
        x = seen.sum(axis + 1) / (stop - start)[:, 0][tail]
    return x
