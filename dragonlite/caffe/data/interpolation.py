"""Resizing by each of OpenCV's methods, which forks choose among at random."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.limits import require_memory
from dragonlite.caffe.data.resize import resize


def resampled(image: NDArray[Any], height: int, width: int, method: str = "LINEAR") -> NDArray[Any]:
    """A CHW image at a new size, by LINEAR, NEAREST, AREA, CUBIC or LANCZOS4.

    Bytes may differ from OpenCV's by one level, except with the first two.
    """
    if image.shape[1:] == (height, width):
        return image
    if method == "LINEAR" and image.dtype == np.uint8:
        return resize(image, height, width)
    what = f"an image of {height} x {width}"
    require_memory(12 * len(image) * height * max(width, image.shape[2]), what, "resize it to less")
    if method == "AREA" and (height > image.shape[1] or width > image.shape[2]):
        method = "ENLARGING AREA"
    result = image
    for axis, size in ((1, height), (2, width)):
        pixels, weights = _taps(image.shape[axis], size, method)
        if method == "NEAREST":
            result = result.take(pixels[0], axis)
            continue
        weights = weights.astype(np.float32).reshape(len(pixels), size, *(1,) * (2 - axis))
        total = result.take(pixels[0], axis) * weights[0]
        for tap, weight in zip(pixels[1:], weights[1:], strict=True):
            total += result.take(tap, axis) * weight
        result = total
    return as_bytes(result) if image.dtype == np.uint8 and method != "NEAREST" else result


def as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)


def _taps(size: int, new_size: int, method: str) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """The pixels that each new one is made of, and their weights, as (taps, new_size)."""
    step, new = 1 / (new_size / size), np.arange(new_size)
    first = np.floor(new * step)
    if method == "NEAREST":
        pixels, weights = first[None], np.ones((1, new_size))
    elif method == "AREA":
        pixels = first + np.arange(math.ceil(step) + 1)[:, None]
        weights = (np.minimum(pixels + 1, (new + 1) * step) - np.maximum(pixels, new * step)).clip(
            0
        )
    elif method == "ENLARGING AREA":
        beyond = (new + 1 - (first + 1) / step).clip(0) % 1
        pixels, weights = np.stack([first, first + 1]), np.stack([1 - beyond, beyond])
    else:
        reach = {"LINEAR": 1, "CUBIC": 2, "LANCZOS4": 4}[method]
        centres = (new + 0.5) * step - 0.5
        pixels = np.floor(centres) + np.arange(1 - reach, reach + 1)[:, None]
        weights = _filter(abs(pixels - centres), reach)
    return pixels.clip(0, size - 1).astype(np.intp), weights / weights.sum(0)


def _filter(distance: NDArray[Any], reach: int) -> NDArray[Any]:
    if reach == 1:
        return np.asarray(1 - distance)
    if reach == 2:  # Keys's cubic, with OpenCV's a = -0.75
        near = (1.25 * distance - 2.25) * distance**2 + 1
        far = -0.75 * (distance - 1) * (distance - 2) ** 2
        return np.asarray(np.where(distance <= 1, near, far))
    return np.asarray(np.sinc(distance) * np.sinc(distance / reach))
