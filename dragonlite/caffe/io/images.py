"""Loading and cropping images, which are (height, width, channels) arrays here."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.base.files import StrPath, read_bytes
from dragonlite.caffe.data.images import open_image
from dragonlite.errors import Error, FileError, FormatError, ShapeError

# scikit-image's weights of red, green and blue. Pillow and OpenCV use older ones.
_LUMINANCE = (0.2125, 0.7154, 0.0721)


def load_image(filename: StrPath | BinaryIO, color: bool = True) -> NDArray[np.float32]:
    """An image with values from 0 to 1: RGB, or one gray channel if `color` is false."""
    pixels = _read_pixels(filename)
    if pixels.ndim == 2:
        pixels = np.repeat(pixels[..., np.newaxis], 3 if color else 1, axis=2)
    elif color:
        pixels = pixels[..., :3]
    else:
        if pixels.shape[2] == 4:  # scikit-image lays the picture on white first
            pixels = 1 + (pixels[..., :3] - 1) * pixels[..., 3:]
        pixels = (pixels * _LUMINANCE).sum(axis=2, keepdims=True)
    return np.ascontiguousarray(pixels, np.float32)


def _read_pixels(file: StrPath | BinaryIO) -> NDArray[np.float32]:
    """An image file's pixels from 0 to 1: gray with no channel axis, RGB or RGBA."""
    from PIL import UnidentifiedImageError

    if isinstance(file, str) and file.startswith(("http://", "https://", "ftp://")):
        raise FileError(f"the image {file!r} is a URL", fix="download it, and give the file's path")
    if isinstance(file, str | os.PathLike):
        try:
            name, content = os.fspath(file), read_bytes(file, "image")
        except FormatError as error:
            raise _UnreadableImageError(error.message, fix=error.fix) from None
    else:
        name, content = getattr(file, "name", "<stream>"), file.read()
    try:
        image = open_image(content)
        if image.mode == "F":
            return np.array(image, np.float32)
        if image.mode.startswith("I"):
            return np.asarray(image, np.float32) / np.float32(65535)
        if image.mode in ("1", "L", "LA"):
            mode = "L"
        else:
            mode = "RGBA" if image.mode in ("RGBA", "PA") else "RGB"
        return np.asarray(image.convert(mode), np.float32) / np.float32(255)
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise nearly any type for bad bytes
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise _UnreadableImageError(
            f"the image {name!r} cannot be decoded: {reason}",
            fix="store it again as a complete JPEG or PNG file",
        ) from None


class _UnreadableImageError(FormatError, OSError):
    """Also an OSError, since scripts skip a broken image by catching IOError."""


def as_image(image: ArrayLike) -> NDArray[Any]:
    array = np.asarray(image)
    if array.ndim != 3 or not array.size:
        raise ShapeError(
            f"an image is (height, width, channels), none of them 0, but this is {array.shape}",
            fix="read it with load_image, or give a gray one an axis: image[:, :, np.newaxis]",
        )
    return array


def as_size(dims: ArrayLike) -> tuple[int, int]:
    """A height and a width, rounded: scripts compute them by scaling."""
    sizes = np.rint(np.asarray(dims, np.float64)).ravel()
    if sizes.size < 2 or not np.isfinite(sizes).all() or sizes.min() < 1:
        raise ShapeError(f"{dims!r} is not the size of an image", fix="give (height, width)")
    return int(sizes[0]), int(sizes[1])


def oversample(images: Iterable[ArrayLike], crop_dims: ArrayLike) -> NDArray[np.float32]:
    """Ten crops of each image: the four corners and the centre, then their mirror images."""
    height, width = as_size(crop_dims)
    crops = []
    for image in map(as_image, images):
        bottom, right = _margins(image, height, width)
        corners = [(0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)]
        plain = [image[y : y + height, x : x + width] for y, x in corners]
        crops += plain + [crop[:, ::-1] for crop in plain]
    if len({crop.shape for crop in crops}) != 1:
        raise ShapeError(
            "oversample needs one image or more, all with the same number of channels",
            fix="give a list of images from load_image",
        )
    return np.array(crops, np.float32)


def centre_crop(image: NDArray[Any], crop_dims: ArrayLike) -> NDArray[Any]:
    height, width = as_size(crop_dims)
    y, x = (margin // 2 for margin in _margins(image, height, width))
    return image[y : y + height, x : x + width]


def _margins(image: NDArray[Any], height: int, width: int) -> tuple[int, int]:
    if image.shape[0] < height or image.shape[1] < width:
        raise ShapeError(
            f"a crop of {(height, width)} does not fit in an image of {image.shape[:2]}",
            fix="enlarge the image first, with resize_image or the Classifier's image_dims",
        )
    return image.shape[0] - height, image.shape[1] - width
