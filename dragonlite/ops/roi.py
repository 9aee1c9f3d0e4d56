"""Pooling regions of interest to a fixed size.

Ordinary operators work out which pixels each bin covers. The primitives only walk those pixels,
since the length of that walk depends on the data.
"""

from __future__ import annotations

import math

from dragonlite.core.dtypes import INT64
from dragonlite.core.sizes import Dim, product
from dragonlite.errors import ArgumentError, ShapeError
from dragonlite.graph.checks import CheckedIndices, graph_function
from dragonlite.graph.primitives.bins import BinMaxIndex, BinSum
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.window import Ints, per_axis
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating, relu
from dragonlite.ops.arithmetic import ceil, clip, floor, maximum, stop_gradient, where
from dragonlite.ops.array import along, arange
from dragonlite.ops.settings import whole_number

# Adaptive samples are more than half a pixel apart, so four at most touch one pixel. One more
# on each side allows for rounding.
_SAMPLES_NEAR_A_PIXEL = 6


def regions_of(x: Tensor, rois: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Each region's image, and its corners in pixels of `x`, as (regions, 4)."""
    if x.ndim != 4:
        raise ShapeError(f"the images must be (batch, channels, height, width), not {x.shape}")
    if not 0 < scale < math.inf:
        raise ArgumentError(f"spatial_scale is {scale}", fix="make it greater than 0")
    message = "the regions have shape {}, not (regions, 5)"
    fix = "give each as (image, x1, y1, x2, y2)"
    require_equal(product(rois.shape[1:]), 5, message, rois.shape, fix=fix)
    rois = stop_gradient(floating(rois)).reshape((rois.shape[0], 5))
    check = CheckedIndices(x.shape[0], noun="image index", counted="images", fix=fix)
    return clip(check.whole_numbers(rois[:, 0]), 0, x.shape[0] - 1), rois[:, 1:] * scale


def _rounded(x: Tensor) -> Tensor:
    """The nearest whole numbers. A half goes away from 0, as with C's `round` in Caffe."""
    magnitude = floor(abs(x) + 0.5)
    return where(x < 0, -magnitude, magnitude)


def _extents(first: Tensor, stop: Tensor, size: Dim) -> Tensor:
    """Each bin's first and stop pixels, as int64 (regions, bins, 2) clipped to the image."""
    return clip(where(arange(2) < 1, first[..., None], stop[..., None]).astype(INT64), 0, size)


@graph_function
def roi_pool(x: Tensor, rois: Tensor, size: Ints, spatial_scale: float = 1.0) -> Tensor:
    """Fast R-CNN's pooling: the maximum in each of `size` bins of each region, or 0 if empty.

    `rois` has rows of (image, x1, y1, x2, y2). Corners are scaled and rounded, and lie inside.
    """
    x, bins = floating(x), per_axis(size, 2, "the pooled size", 1)
    images, corners = regions_of(x, rois, spatial_scale)
    corners = _rounded(corners)

    def extents(side: int, count: int, length: Dim) -> Tensor:
        start, end = corners[:, side, None], corners[:, side + 2, None]
        each, i = maximum(end - start + 1, 1) / count, arange(count)
        return _extents(floor(i * each) + start, ceil((i + 1) * each) + start, length)

    batch, channels, height, width = x.shape
    rows, columns = extents(1, bins[0], height), extents(0, bins[1], width)
    index = BinMaxIndex()(x, images, rows, columns).transpose((0, 2, 3, 1))
    pixels = x.transpose((0, 2, 3, 1)).reshape((batch * height * width, channels))
    picked = Gather(0)(pixels, index.reshape((product(index.shape[:3]), channels)).astype(INT64))
    return where(index < 0, 0, picked.reshape(index.shape)).transpose((0, 3, 1, 2))


def _interpolation(
    start: Tensor, length: Tensor, bins: int, size: Dim, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Along one axis: the extent of each bin, and each pixel's weight in its samples' mean."""
    each = (length / bins)[:, None]
    origin = start[:, None] + arange(bins) * each
    extents = _extents(clip(floor(origin), None, size - 1), floor(origin + each) + 2, size)

    origin, each, pixel = origin[..., None], each[..., None], arange(size)
    count = sampling_ratio or maximum(ceil(each), 1)
    step = each / count
    sample = along(arange(sampling_ratio or _SAMPLES_NEAR_A_PIXEL), 0, 4).astype(start.dtype)
    if not sampling_ratio:
        sample = sample + maximum(floor((pixel - 1 - origin) / step - 0.5), 0)
    place = origin + (sample + 0.5) * step
    weight = relu(1 - abs(clip(place, 0, size - 1) - pixel)) / count
    return extents, where((sample < count) & (place >= -1) & (place <= size), weight, 0).sum(0)


@graph_function
def roi_align(
    x: Tensor,
    rois: Tensor,
    size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
) -> Tensor:
    """Mask R-CNN's pooling, as in Caffe2: the mean of a grid of bilinear samples in each bin.

    The grid has `sampling_ratio` samples a side; with 0, as many as the bin has pixels.
    If `aligned`, corners move by half a pixel, and a region may be smaller than one.
    """
    x, bins = floating(x), per_axis(size, 2, "the pooled size", 1)
    ratio = whole_number(sampling_ratio, "sampling_ratio", 0)
    images, corners = regions_of(x, rois, spatial_scale)
    x1, y1, x2, y2 = corners.astype(x.dtype).T
    if aligned:
        x1, y1, width, height = x1 - 0.5, y1 - 0.5, relu(x2 - x1), relu(y2 - y1)
    else:
        width, height = maximum(x2 - x1, 1), maximum(y2 - y1, 1)
    rows, down = _interpolation(y1, height, bins[0], x.shape[2], ratio)
    columns, across = _interpolation(x1, width, bins[1], x.shape[3], ratio)
    return BinSum()(x, images, rows, columns, down, across)


@graph_function
def psroi_pool(x: Tensor, rois: Tensor, size: int, spatial_scale: float = 1.0) -> Tensor:
    """R-FCN's pooling: the mean in each of `size` by `size` bins, each from channels of its own.

    Output d of bin (i, j) reads channel (d * size + i) * size + j. An empty bin gives 0.
    """
    x, (size,) = floating(x), per_axis(size, 1, "the pooled size", 1)
    images, corners = regions_of(x, rois, 1)
    batch, channels, height, width = x.shape
    outputs, count, bins = channels // size**2, images.size, size**2
    message = f"{{}} channels cannot be shared among {size}x{size} bins"
    require_equal(outputs * bins, channels, message, channels, fix="use a multiple of size ** 2")
    corners = (_rounded(corners) + (arange(4) > 1)) * spatial_scale

    def bands(side: int, length: Dim) -> tuple[Tensor, Tensor]:
        """Along one axis: the extent of each bin, and each pixel's weight in its mean."""
        start, end = corners[:, side, None], corners[:, side + 2, None]
        each, i = maximum(end - start, 0.1) / size, arange(size)
        extents = _extents(floor(i * each + start), ceil((i + 1) * each + start), length)
        extents = extents[:, :, None] if side else extents[:, None]
        extents = extents.broadcast_to((count, size, size, 2)).reshape((count * bins, 1, 2))
        first, stop, pixel = extents[..., :1], extents[..., 1:], arange(length)
        inside = (pixel >= first) & (pixel < stop)
        return extents, where(inside, 1 / maximum(stop - first, 1).astype(x.dtype), 0)

    # Each bin's channels become an image, and each bin a region of that image.
    planes = x.reshape((batch, outputs, bins, height, width)).transpose((0, 2, 1, 3, 4))
    planes = planes.reshape((batch * bins, outputs, height, width))
    sources = (images[:, None] * bins + arange(bins)).reshape((count * bins,))
    (rows, down), (columns, across) = bands(1, height), bands(0, width)
    means = BinSum()(planes, sources, rows, columns, down, across)
    return means.reshape((count, size, size, outputs)).transpose((0, 3, 1, 2))
