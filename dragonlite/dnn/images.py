"""From images, (height, width, channels), to a batch, (images, channels, height, width)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.caffe.data.resize import resize
from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.dnn import opencv
from dragonlite.errors import ArgumentError, ShapeError

_CV_8U, _CV_32F = 0, 5


def channel_values(values: Any, channels: int, what: str) -> Array:
    """One number for each channel. As in OpenCV, the channels beyond `values` get 0."""
    given = as_array(() if values is None else values, FLOAT32, what).ravel()
    if len(given) > max(channels, 4):
        raise ShapeError(f"{what} has {len(given)} values", fix="give one for each channel")
    padded = np.zeros(channels, np.float32)
    padded[: len(given)] = given[:channels]
    return padded


def as_image(value: Any) -> Array:
    if value is None:
        raise ArgumentError("the image is None", fix="check that its file exists and was read")
    image = np.asarray(opencv.unwrapped(value))
    if image.dtype != np.uint8:
        image = as_array(image, FLOAT32, "an image")
    if image.ndim not in (2, 3) or not image.size:
        fix = "give (height, width, channels) or (height, width), none of them 0"
        raise ShapeError(f"an image cannot have shape {image.shape}", fix=fix)
    return np.atleast_3d(image)


def _resized(image: Array, height: int, width: int, factor: float | None = None) -> Array:
    """`image` resized bilinearly. `factor` is the exact scale, if the sizes were rounded."""
    if image.shape[:2] == (height, width):
        return image
    if cv2 := opencv.loaded():  # it gives the same pixels, several times faster
        size = None if factor else (width, height)
        return np.atleast_3d(cv2.resize(image, size, fx=factor or 0, fy=factor or 0))
    if image.dtype == np.uint8:
        return resize(image.transpose(2, 0, 1), height, width, factor).transpose(1, 2, 0)
    for axis, new in ((1, width), (0, height)):
        old = image.shape[axis]
        centres = ((np.arange(new) + 0.5) / (factor or new / old) - 0.5).clip(0, old - 1)
        before = centres.astype(np.intp)
        share = (centres - before).astype(np.float32).reshape((-1,) + (1,) * (2 - axis))
        after = image.take(np.minimum(before + 1, old - 1), axis)
        image = image.take(before, axis) * (1 - share) + after * share
    return image


def _cropped(image: Array, height: int, width: int) -> Array:
    """The middle of `image`, after it is scaled to just cover this height and width."""
    rows, columns = image.shape[:2]
    factor = float(
        max(np.float32(height) / np.float32(rows), np.float32(width) / np.float32(columns))
    )
    image = _resized(image, round(rows * factor), round(columns * factor), factor)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def _height_and_width(size: Any, first: Array) -> tuple[int, int]:
    dims = np.ravel(() if size is None else size)
    if not dims.any():
        return first.shape[0], first.shape[1]
    if len(dims) != 2 or dims.dtype.kind not in "iu" or dims.min() < 1:
        raise ArgumentError(f"size is {size!r}", fix="give (width, height) in whole pixels")
    return int(dims[1]), int(dims[0])


@opencv.public
def blobFromImages(
    images: Sequence[ArrayLike],
    scalefactor: float = 1.0,
    size: Sequence[int] | None = None,
    mean: Any = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> Array:
    """Each image at `size`, (width, height), with red and blue swapped, less `mean`, scaled."""
    arrays = [as_image(image) for image in (() if images is None else images)]
    if len({image.shape[2] for image in arrays}) != 1:
        message = "a blob needs one image or more, all with the same number of channels"
        raise ShapeError(message, fix="give a list of images")
    (height, width), channels = _height_and_width(size, arrays[0]), arrays[0].shape[2]
    means = channel_values(mean, channels, "mean")
    scale = as_array(1 if scalefactor is None else scalefactor, FLOAT32, "scalefactor")
    if scale.size != 1:
        fix = "give one number; the order is image, scalefactor, size, mean"
        raise ArgumentError(f"scalefactor is {scalefactor!r}", fix=fix)
    plain = scale == 1 and not means.any() and all(x.dtype == np.uint8 for x in arrays)
    if ddepth != _CV_32F and not (ddepth == _CV_8U and plain):
        fix = "use CV_32F, or CV_8U for uint8 images with no mean and no scale"
        raise ArgumentError(f"ddepth is {ddepth}", fix=fix)
    order = [2, 1, 0, *range(3, channels)] if swapRB and channels > 2 else range(channels)
    blob = np.empty((len(arrays), channels, height, width), np.float32)
    for planes, image in zip(blob, arrays, strict=True):
        fitted = (_cropped if crop else _resized)(image, height, width)
        for plane, channel, offset in zip(planes, order, means, strict=True):
            np.subtract(fitted[..., channel], offset, out=plane, dtype=np.float32)
    if scale != 1:
        blob *= scale
    return blob if ddepth == _CV_32F else blob.astype(np.uint8)


def blobFromImage(
    image: ArrayLike,
    scalefactor: float = 1.0,
    size: Sequence[int] | None = None,
    mean: Any = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> Array:
    """`blobFromImages` for one image."""
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)
