"""Bilinear resizing in OpenCV's fixed-point arithmetic, so that the pixels are Caffe's."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.limits import require_memory

_ONE = 2048  # weights have 11 bits after the point


def resize(
    image: NDArray[np.uint8], height: int, width: int, factor: float | None = None
) -> NDArray[np.uint8]:
    """A CHW image at a new size. Unlike Pillow, this does not smooth when it shrinks.

    `factor` is the exact scale, for sizes that were rounded from it.
    """
    if image.shape[1:] == (height, width):
        return image
    working_bytes = 16 * len(image) * height * width + 64 * (height + width)
    require_memory(working_bytes, f"an image of {height} x {width}", "resize it to less")
    columns, across = _taps(image.shape[2], width, factor)
    rows, down = _taps(image.shape[1], height, factor)
    across[:, columns[0] == columns[1]] = [[_ONE], [0]]
    total = np.full((len(image), height, width), 2, np.int32)
    for row, weight in zip(rows, down, strict=True):
        lines = image.take(row, axis=1)
        blend = lines.take(columns[0], 2) * across[0] + lines.take(columns[1], 2) * across[1]
        total += (blend >> 4) * weight[:, np.newaxis] >> 16
    return (total >> 2).astype(np.uint8)


def _taps(
    size: int, new_size: int, factor: float | None
) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """The two pixels on either side of each new pixel's centre, and their weights."""
    step = 1 / (factor or new_size / size)
    centres = ((np.arange(new_size) + 0.5) * step - 0.5).astype(np.float32)
    before = np.floor(centres)
    fraction = centres - before
    pixels = np.clip([before, before + 1], 0, size - 1).astype(np.intp)
    return pixels, np.rint(np.stack([1 - fraction, fraction]) * _ONE).astype(np.int32)
