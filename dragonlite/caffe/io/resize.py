"""`resize_image`, with the numbers that pycaffe gets from scikit-image and SciPy.

Both interpolate with B-splines, so the image is resampled one axis at a time.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.caffe.io.images import as_image, as_size
from dragonlite.errors import ArgumentError

_Values: TypeAlias = NDArray[np.float64]

_MARGIN = 12  # the zeros that SciPy puts round an image before it fits a spline
_BLUR_REACH = 4  # in standard deviations


def resize_image(im: ArrayLike, new_dims: ArrayLike, interp_order: int = 1) -> NDArray[np.float32]:
    """Resize a (height, width, channels) image with a spline: 0 is nearest, 1 linear, 3 cubic.

    With 1 or 3 channels this is `skimage.transform.resize(mode="constant")`: it smooths before it
    shrinks, and the border fades towards the image's least value. With any other number it is
    `scipy.ndimage.zoom`, which keeps the corners.
    """
    image, size = as_image(im), as_size(new_dims)
    if interp_order not in range(6):
        raise ArgumentError(f"interp_order is {interp_order!r}", fix="choose one from 0 to 5")
    if size == image.shape[:2]:
        return image.astype(np.float32)
    resample = _between_edges if image.shape[2] in (1, 3) else _between_corners
    least, greatest = float(image.min()), float(image.max())
    values = np.subtract(image, least, dtype=np.float64)
    for length in size:  # each round resizes the first axis and brings the other one to the front
        values = resample(values, length, int(interp_order)).swapaxes(0, 1)
    values = values + least
    if resample is _between_edges:
        values = values.clip(least, greatest)
    return np.ascontiguousarray(values, np.float32)


def _between_edges(values: _Values, length: int, order: int) -> _Values:
    """Resample axis 0 so that its outer edges stay in place, with zeros beyond them."""
    step = len(values) / length
    if step > 1:
        values = _blur(values, (step - 1) / 2)
    positions = (np.arange(length, dtype=np.float64) + 0.5) * step - 0.5
    return _interpolate(_pad(values, _MARGIN), positions, order, _MARGIN)


def _between_corners(values: _Values, length: int, order: int) -> _Values:
    """Resample axis 0 so that the centres of its first and last pixels stay in place."""
    step = (len(values) - 1) / max(length - 1, 1)
    return _interpolate(values, np.arange(length, dtype=np.float64) * step, order, 0)


def _pad(values: _Values, count: int) -> _Values:
    return np.pad(values, [(count, count), (0, 0), (0, 0)])


def _blur(values: _Values, sigma: float) -> _Values:
    radius = int(_BLUR_REACH * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    windows = np.lib.stride_tricks.sliding_window_view(_pad(values, radius), len(weights), axis=0)
    blurred: _Values = np.einsum("...k,k", windows, weights / weights.sum())
    return blurred


def _interpolate(values: _Values, positions: _Values, order: int, origin: int) -> _Values:
    """The spline through `values`, mirrored at both ends, whose row `origin` is at position 0."""
    period = max(2 * len(values) - 2, 1)

    def mirrored(rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.minimum(rows % period, -rows % period)

    first = np.floor(positions + (0 if order % 2 else 0.5)).astype(np.intp) - order // 2
    if order == 0:
        return values[mirrored(first + origin)]
    if order > 1:
        values = _coefficients(values[mirrored(np.arange(period))], order)
    result = np.zeros((len(positions), *values.shape[1:]))
    for rows in first + np.arange(order + 1)[:, np.newaxis]:
        weights = _b_spline(positions - rows, order)
        result += weights[:, np.newaxis, np.newaxis] * values[mirrored(rows + origin)]
    return result


def _coefficients(cycle: _Values, order: int) -> _Values:
    """The weights of the B-splines whose sum passes through a periodic signal."""
    offsets = np.arange(-order, order + 1.0)
    angles = 2 * np.pi * np.fft.rfftfreq(len(cycle))
    gain = (np.cos(np.outer(angles, offsets)) * _b_spline(offsets, order)).sum(axis=1)
    spectrum = np.fft.rfft(cycle, axis=0) / gain[:, np.newaxis, np.newaxis]
    return np.fft.irfft(spectrum, len(cycle), axis=0)


def _b_spline(x: _Values, order: int) -> _Values:
    inside = (order + 1) / 2 - np.abs(x)
    total = np.zeros_like(x)
    for k in range(order + 1):
        total += (-1) ** k * math.comb(order + 1, k) * np.maximum(inside - k, 0) ** order
    return total / math.factorial(order)
