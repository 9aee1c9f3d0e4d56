"""Reading images between their pixels."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from dragonlite.core.dtypes import INT64
from dragonlite.core.sizes import Dim, product
from dragonlite.graph.checks import graph_function
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating
from dragonlite.ops.arithmetic import abs, clip, floor, maximum, round, stop_gradient, where
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.settings import one_of

#: Along one axis: the int64 pixels round each place, each with its share.
Taps: TypeAlias = list[tuple[Tensor, Tensor]]

# Far places and NaN must not reach the conversion to integers.
_FAR = 2.0**24
# The cubic filter's coefficient in OpenCV and PyTorch.
CUBIC_SLOPE = -0.75


def cubic_share(distance: Tensor, slope: float = CUBIC_SLOPE) -> Tensor:
    """Keys's filter, whose slope is `slope` at a distance of 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (distance - 1) * (distance - 2) * (distance - 2)
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _taps(places: Tensor, mode: str) -> Taps:
    """The pixels that `mode` interpolates between for each place, each with its weight."""
    places = where(abs(places) < _FAR, places, -_FAR)
    if mode == "nearest":
        return [(round(places).astype(INT64), full(1, places.shape, places.dtype))]
    before = floor(stop_gradient(places))
    pixel, rest = before.astype(INT64), places - before
    if mode == "bilinear":
        return [(pixel, 1 - rest), (pixel + 1, rest)]
    return [(pixel + step, cubic_share(abs(rest - step))) for step in range(-1, 3)]


def _within(taps: Taps, size: Dim) -> Taps:
    """`taps` clamped to the image, with a weight of 0 for each pixel that was outside."""
    return [(clip(i, 0, size - 1), where((i >= 0) & (i < size), share, 0)) for i, share in taps]


def _blended(x: Tensor, axes: Sequence[Taps], images: Tensor) -> Tensor:
    """Interpolated samples of (N, C, ...) images, as (count, C, ...).

    `axes` has the taps along each spatial axis, and `images` the image that each sample reads.
    """
    pixels = x.transpose((0, *range(2, x.ndim), 1)).reshape(
        (x.shape[0] * product(x.shape[2:]), x.shape[1])
    )
    parts = []
    for corner in itertools.product(*axes):
        index = along(images, 0, corner[0][0].ndim)
        for (pixel, _), size in zip(corner, x.shape[2:], strict=True):
            index = index * size + pixel
        share = functools.reduce(operator.mul, (share for _, share in corner))
        parts.append(take_unchecked(pixels, index, 0) * share[..., None])
    total: Tensor = sum(parts[1:], parts[0])
    return total.transpose((0, total.ndim - 1, *range(1, total.ndim - 1)))


def bilinear_at(x: Tensor, columns: Tensor, rows: Tensor, images: Tensor | None = None) -> Tensor:
    """Samples of NCHW `x`, as (count, channels, ...), at places of shape (count, ...) in pixels.

    Each of the count reads the image that `images` numbers, or else its own. A pixel outside the
    image is 0. The places have a gradient too.
    """
    axes = [
        _within(_taps(z, "bilinear"), size)
        for z, size in zip((rows, columns), x.shape[2:], strict=True)
    ]
    return _blended(x, axes, arange(x.shape[0]) if images is None else images)


def _padded_place(places: Tensor, size: Dim, padding: str, align_corners: bool) -> Tensor:
    """`places` moved inside the image, as "border" or "reflection" padding does."""
    last = full(size - 1, (), places.dtype)
    if padding == "reflection":
        margin = 0 if align_corners else 0.5
        span = last + 2 * margin
        places = span - abs((places + margin) % maximum(2 * span, 1) - span) - margin
    return clip(places, 0, last)


@graph_function
def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """(N, C, H, W) images read at the places of an (N, H', W', 2) `grid`; or volumes, at 3.

    A place is (x, y), from -1 to 1 across the image. `mode` is bilinear, nearest or bicubic, and
    `padding` is zeros, border or reflection.
    """
    one_of(mode, "mode", ("bilinear", "nearest", "bicubic"))
    one_of(padding, "padding", ("zeros", "border", "reflection"))
    message, fix = "a grid of shape {} does not fit images of shape {}", "give (N, H, W, 2)"
    wanted = (*x.shape[:1], *grid.shape[1 : x.ndim - 1], x.ndim - 2)
    require_same_shape(grid.shape, wanted, message, grid.shape, x.shape, fix=fix)
    x, axes = floating(x), []
    for axis, size in enumerate(x.shape[2:]):
        shares = (grid[..., -1 - axis].astype(x.dtype) + 1) / 2
        places = shares * (size - 1) if align_corners else shares * size - 0.5
        if padding == "zeros":
            axes.append(_within(_taps(places, mode), size))
        elif mode == "bicubic":  # each of its pixels is brought inside by itself
            moved = (
                (_padded_place(i.astype(x.dtype), size, padding, align_corners), share)
                for i, share in _taps(places, mode)
            )
            axes.append([(i.astype(INT64), share) for i, share in moved])
        else:
            axes.append(
                _within(_taps(_padded_place(places, size, padding, align_corners), mode), size)
            )
    return _blended(x, axes, arange(x.shape[0]))
