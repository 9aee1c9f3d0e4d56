"""A data layer's transform_param, applied to many images at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.lazy import resolved
from dragonlite.base.limits import require_memory
from dragonlite.caffe.data.interpolation import as_bytes
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.formats.weights import read_blob_file
from dragonlite.errors import NetError, ShapeError
from dragonlite.proto import Message, caffe_pb2

#: A fork's change to an image before it is cropped. It also takes the transform_param.
Step: TypeAlias = Callable[[NDArray[Any], Message, np.random.Generator], NDArray[Any]]

# The forks' fields that serve every data layer, under the step that reads them.
_STEPS = {
    "intel.images:random_part": "random_aspect_ratio_param",
    "intel.images:random_size": "random_resize_param",
    "nvidia.images:random_size": "img_rand_resize_lower img_rand_resize_upper "
    "rand_resize_ratio_lower rand_resize_ratio_upper vertical_stretch_lower vertical_stretch_upper "
    "horizontal_stretch_lower horizontal_stretch_upper",
    "ssd.images:resize_step": "resize_param",
    "ssd.images:noise_step": "noise_param",
}
# The forks' fields that only one data layer reads, under that layer's description.
_OWN_FIELDS = {
    "SSD's AnnotatedData": "distort_param expand_param emit_constraint",
    "MobileNet-YOLO's AnnotatedData": "more_resize_param",
    "DeepLab's ImageSegData": "scale_factors",
    "the VideoData of temporal segment networks": "fix_crop more_fix_crop multi_scale "
    "max_distort scale_ratios is_flow",
}


class Window(NamedTuple):
    """The part of an image that is kept."""

    top: int
    left: int
    height: int
    width: int
    mirrored: bool

    def of(self, image: NDArray[Any]) -> NDArray[Any]:
        part = image[..., self.top : self.top + self.height, self.left : self.left + self.width]
        return part[..., ::-1] if self.mirrored else part


def on_canvas(
    image: NDArray[Any], size: tuple[int, ...], corner: tuple[int, int], color: Sequence[float]
) -> NDArray[Any]:
    """The image with its top left `corner` at this place, on a background of this `color`."""
    if len(color) not in (0, 1, len(image)):
        message = f"the padding has {len(color)} values, but the image {len(image)} channels"
        raise ShapeError(message, fix="give one value, or one for each channel")
    require_memory(
        len(image) * math.prod(size) * image.itemsize, f"an image of {size}", "expand less"
    )
    values = np.reshape(color or 0, (-1, 1, 1))
    canvas = np.empty((len(image), *size), image.dtype)
    canvas[...] = as_bytes(values) if image.dtype == np.uint8 else values
    Window(*corner, image.shape[1], image.shape[2], mirrored=False).of(canvas)[...] = image
    return canvas


def crop_of(settings: Message) -> tuple[int, int]:
    """The height and width to crop to, in any fork's spelling; or zeros."""
    height = settings.crop_size or settings.crop_h or settings.crop_height
    width = settings.crop_size or settings.crop_w or settings.crop_width
    if bool(height) != bool(width):
        raise NetError("transform_param has only one side of its crop", fix="set both, or neither")
    return height, width


def color_of(settings: Message) -> bool | None:
    """Whether encoded images are decoded in colour; None leaves them as stored."""
    if settings.force_color and settings.force_gray:
        message = "transform_param has both force_color and force_gray"
        raise NetError(message, fix="keep one of the two")
    return True if settings.force_color else False if settings.force_gray else None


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
    if mean.ndim == 5:  # of clips, whose frames are taken as channels
        mean = mean.reshape(len(mean), -1, *mean.shape[3:])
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

    def __init__(self, settings: Message, phase: int, own: str = "") -> None:
        """`own` lists the forks' fields that the data layer applies itself, between spaces."""
        stated = {field.name for field, _ in settings.ListFields()} - set(own.split())
        for owner, names in _OWN_FIELDS.items():
            for name in stated.intersection(names.split()):
                message = f"only {owner} reads {name.removeprefix('more_')} like this"
                raise NetError(message, fix="remove it, or use that layer")
        self._settings = settings
        self.steps: list[Step] = [
            resolved(f"dragonlite.caffe.forks.{step}")
            for step, names in _STEPS.items()
            if stated.intersection(names.split())
        ]
        self._scale = np.float32(settings.scale)
        self.crop = crop_of(settings)
        self._mirror: bool = settings.mirror
        self._random_crops = phase == caffe_pb2.TRAIN
        self._rng: np.random.Generator

        self._mean_file: str = settings.mean_file
        self._mean_image, self._mean_values = read_mean(settings)
        #: Where images take random sizes, the middle of the mean serves for every crop.
        self._centres_mean = any(self.crop) and any("rand" in x or "stretch" in x for x in stated)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a transformed CHW image of `shape`. Raises if the settings do not fit."""
        channels, height, width = shape
        if self._mean_image is not None and not (
            self._mean_image.shape == shape
            or (self._centres_mean and np.all(self._mean_image.shape >= np.r_[channels, self.crop]))
        ):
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
        if self.crop[0] > height or self.crop[1] > width:
            size = " x ".join(map(str, dict.fromkeys(self.crop)))
            raise ShapeError(
                f"crop_size is {size}, but the image is only {height} x {width}",
                fix=f"lower crop_size to at most {min(height, width)}, or store larger images",
            )
        return (channels, self.crop[0] or height, self.crop[1] or width)

    @property
    def mean_color(self) -> list[float]:
        """What to pad an image with, so that the padding becomes about 0."""
        mean = self._mean_values if self._mean_image is None else self._mean_image
        return [float(plane.mean()) for plane in mean]

    def shape_for(self, image: NDArray[Any]) -> tuple[int, ...]:
        """The shape of `image` after the forks' steps and the crop. No batch's draws are used."""
        return self.output_shape(self.prepared(image, np.random.default_rng(0)).shape)

    def prepared(self, image: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
        """A CHW image after the forks' steps, which come before the crop."""
        for step in self.steps:
            image = step(image, self._settings, rng)
        return image

    def window(self, shape: tuple[int, ...], rng: np.random.Generator) -> Window:
        """The crop and the mirroring of one image of this CHW shape."""
        _, height, width = self.output_shape(shape)
        slack = shape[1] - height, shape[2] - width
        top, left = (int(rng.integers(x + 1)) if self._random_crops else x // 2 for x in slack)
        return Window(top, left, height, width, self._mirror and bool(rng.integers(2)))

    def applied(self, image: NDArray[Any], window: Window) -> NDArray[np.float32]:
        """The transformed float32 copy of this window of a CHW image."""
        result = window.of(image).astype(np.float32, order="C")
        if (mean := self._mean_image) is not None:
            if self._centres_mean:
                top, left = np.subtract(mean.shape[1:], self.crop) // 2
                window = window._replace(top=top, left=left)
            result -= window.of(mean)
        return self._scaled(result)

    def drawn(self, image: NDArray[Any], rng: np.random.Generator) -> NDArray[np.float32]:
        """One CHW image after the whole transform, with random choices from `rng`."""
        image = self.prepared(image, rng)
        return self.applied(image, self.window(image.shape, rng))

    def single(self, image: NDArray[Any]) -> NDArray[np.float32]:
        """A batch of just this CHW image, transformed with the draws of the present batch."""
        return self.drawn(image, self._rng)[np.newaxis] if self.steps else self(image[np.newaxis])

    def begin_batch(self, place: Place) -> None:
        """Draw later crops and mirrors from the generator of the batch at `place`."""
        if self._mirror or self.steps or (any(self.crop) and self._random_crops):
            self._rng = place.draws()

    def __call__(self, images: NDArray[Any]) -> NDArray[np.float32]:
        """The transformed float32 copy of NCHW images of any real dtype."""
        shape = self.output_shape(images.shape[1:])
        if any(self.crop) or self._mirror:
            batch = np.empty((len(images), *shape), np.float32)
            self._copy_windows(images, batch)
        else:
            batch = images.astype(np.float32, order="C")
            if self._mean_image is not None:
                batch -= self._mean_image
        return self._scaled(batch)

    def _scaled(self, batch: NDArray[np.float32]) -> NDArray[np.float32]:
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
