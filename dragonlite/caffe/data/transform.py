"""A data layer's transform_param, applied to many images at once."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.data.place import Place
from dragonlite.caffe.formats.weights import read_blob_file
from dragonlite.errors import NetError, ShapeError
from dragonlite.proto import Message, caffe_pb2


def read_mean(settings: Message) -> tuple[NDArray[np.float32] | None, NDArray[np.float32]]:
    """The CHW mean image, if there is one, and the mean values in shape (n, 1, 1)."""
    values = np.array(settings.mean_value, np.float32).reshape(-1, 1, 1)
    if not settings.HasField("mean_file"):
        return None, values
    if len(values):
        raise NetError(
            "transform_param has both mean_file and mean_value", fix="keep one of the two"
        )
    mean = read_blob_file(settings.mean_file)
    return mean[0] if mean.ndim == 4 and len(mean) == 1 else mean, values


def require_same_shape(image: NDArray[Any], first: NDArray[Any], remedy: str) -> None:
    """Raise unless `image` has the shape of its batch's `first`.

    Both are transformed batches of one image. `remedy` is how to give images one size.
    """
    if image.shape == first.shape:
        return
    if image.shape[1] != first.shape[1]:
        fix = "store images with the same channels, or set force_color for encoded ones"
    else:
        fix = f"{remedy}, or set crop_size, or set batch_size to 1"
    message = f"it has shape {image.shape[1:]}, but its batch began with {first.shape[1:]}"
    raise ShapeError(message, fix=fix)


class ImageTransform:
    """Subtracts the mean, crops, mirrors and scales.

    Crops are random in TRAIN and central in TEST. As in Caffe, mirroring is random in both.
    """

    def __init__(self, settings: Message, phase: int) -> None:
        self._scale = np.float32(settings.scale)
        self._crop_size: int = settings.crop_size
        self._mirror: bool = settings.mirror
        self._random_crops = phase == caffe_pb2.TRAIN
        self._rng: np.random.Generator

        self._mean_file: str = settings.mean_file
        self._mean_image, self._mean_values = read_mean(settings)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What becomes of an image of this CHW shape. Raises if the settings do not suit it."""
        channels, height, width = shape
        if self._mean_image is not None and self._mean_image.shape != shape:
            raise ShapeError(
                f"the mean in {self._mean_file!r} has shape {self._mean_image.shape},"
                f" but the image has shape {shape}",
                fix="compute the mean from these images, uncropped, or use mean_value",
            )
        if len(self._mean_values) not in (0, 1, channels):
            raise ShapeError(
                f"there are {len(self._mean_values)} mean_values, but the image has shape {shape}",
                fix=f"give one mean_value, or one for each channel ({channels})",
            )
        if self._crop_size > min(height, width):
            raise ShapeError(
                f"crop_size is {self._crop_size}, but the image is only {height} x {width}",
                fix=f"lower crop_size to at most {min(height, width)}, or store larger images",
            )
        return (channels, self._crop_size or height, self._crop_size or width)

    def begin_batch(self, place: Place) -> None:
        """Later calls draw the crops and mirrors of the batch at `place`."""
        if self._mirror or (self._crop_size and self._random_crops):
            self._rng = place.draws()

    def __call__(self, images: NDArray[Any]) -> NDArray[np.float32]:
        """The transformed float32 copy of NCHW images of any real dtype."""
        shape = self.output_shape(images.shape[1:])
        if self._crop_size or self._mirror:
            batch = np.empty((len(images), *shape), np.float32)
            self._copy_windows(images, batch)
        else:
            batch = images.astype(np.float32, order="C")
            if self._mean_image is not None:
                batch -= self._mean_image
        if len(self._mean_values):
            batch -= self._mean_values
        if self._scale != 1:
            batch *= self._scale
        return batch

    def _copy_windows(self, images: NDArray[Any], batch: NDArray[np.float32]) -> None:
        """Crop and mirror `images` into `batch`, less the same part of the mean image."""
        count, _, height, width = batch.shape
        tops = self._offsets(images.shape[2] - height, count)
        lefts = self._offsets(images.shape[3] - width, count)
        flips = self._draw(2, count) if self._mirror else [0] * count
        for image, output, top, left, flip in zip(images, batch, tops, lefts, flips, strict=True):
            window = np.s_[:, top : top + height, left : left + width]
            target = output[..., ::-1] if flip else output
            if self._mean_image is None:
                target[...] = image[window]
            else:
                np.subtract(image[window], self._mean_image[window], out=target)

    def _offsets(self, slack: int, count: int) -> list[int]:
        if self._random_crops and slack:
            return self._draw(slack + 1, count)
        return [slack // 2] * count

    def _draw(self, limit: int, count: int) -> list[int]:
        return [int(value) for value in self._rng.integers(0, limit, size=(count,))]
