"""What SSD does to pixels: resizing, distorting colours, and filters."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.data.images import decode_image
from dragonlite.caffe.data.interpolation import as_bytes, resampled
from dragonlite.caffe.data.transform import on_canvas
from dragonlite.core.memory import Array
from dragonlite.errors import NetError, ShapeError
from dragonlite.proto import Message

Image = NDArray[Any]

_PAD_MODES: dict[str, Any] = {"MIRRORED": "reflect", "REPEAT_NEAREST": "edge"}
# The fork's filters that are not supported. The last two change what the channels mean.
_LACKING_NOISE = ("clahe", "convert_to_hsv", "convert_to_lab")


def interpolation(settings: Message, rng: np.random.Generator) -> str:
    """One of a `ResizeParameter`'s methods, at random."""
    modes = settings.interp_mode or [settings.LINEAR]
    return str(settings.Interp_mode.Name(modes[rng.integers(len(modes))]))


def filled_share(settings: Message, height: int, width: int) -> Array:
    """For each coordinate of a box, the share of that side which the unpadded image fills."""
    ratio = (width / height) / (settings.width / settings.height)
    return np.float32([min(ratio, 1), min(1 / ratio, 1)] * 2)  # type: ignore[arg-type,return-value]


def resized(image: Image, settings: Message, rng: np.random.Generator) -> Image:
    height, width, method = settings.height, settings.width, interpolation(settings, rng)
    if not (height and width):
        raise NetError("resize_param lacks a size", fix="set its height and its width")
    if settings.resize_mode == settings.WARP:
        return resampled(image, height, width, method)
    aspect = np.float32(image.shape[2]) / np.float32(image.shape[1])
    is_wider = aspect > np.float32(width / height)
    pads = settings.resize_mode != settings.FIT_SMALL_SIZE
    size = (int(width / aspect), width) if is_wider == pads else (height, int(aspect * height))
    image = resampled(image, max(size[0], 1), max(size[1], 1), method)
    if not pads:
        return image
    slack = height - image.shape[1], width - image.shape[2]
    if mode := _PAD_MODES.get(settings.Pad_mode.Name(settings.pad_mode)):
        return np.pad(image, [(0, 0), *((x // 2, x - x // 2) for x in slack)], mode)
    return on_canvas(image, (height, width), (slack[0] // 2, slack[1] // 2), settings.pad_value)


def resize_step(image: Image, transform: Message, rng: np.random.Generator) -> Image:
    return resized(image, transform.resize_param, rng)


def _levels(gain: float, shift: float = 0) -> NDArray[np.uint8]:
    return as_bytes(np.arange(256) * gain + shift)


def _require_bytes(image: Image, what: str) -> None:
    if image.dtype != np.uint8 or len(image) not in (1, 3):
        message = f"{what} needs gray or colour bytes, but the image is {image.dtype} {image.shape}"
        raise ShapeError(message, fix="store ordinary images, or set force_color")


def _as_pillow(image: Image) -> Any:
    from PIL import Image

    planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in image[::-1]]
    return Image.merge("RGB" if len(image) == 3 else "L", planes)


def _from_pillow(picture: Any) -> Image:
    return np.stack([np.asarray(plane) for plane in picture.split()[::-1]])


def distorted(image: Image, p: Message, rng: np.random.Generator) -> Image:
    """The image with random brightness, contrast, saturation, hue and order of channels."""
    _require_bytes(image, "distort_param")

    def drawn(chance: float, low: float, high: float, usual: float) -> float:
        return (
            float(rng.uniform(min(low, high), max(low, high))) if rng.random() < chance else usual
        )

    contrast_first = rng.random() < 0.5
    levels = _levels(1, drawn(p.brightness_prob, -p.brightness_delta, p.brightness_delta, 0))
    contrast = _levels(drawn(p.contrast_prob, p.contrast_lower, p.contrast_upper, 1))
    saturation = drawn(p.saturation_prob, p.saturation_lower, p.saturation_upper, 1)
    hue = drawn(p.hue_prob, -p.hue_delta, p.hue_delta, 0)
    if len(image) == 3 and (saturation != 1 or hue):
        image = _recolored(
            (contrast[levels] if contrast_first else levels).take(image), saturation, hue
        )
        image = image if contrast_first else contrast.take(image)
    else:
        image = contrast[levels].take(image)
    return image[rng.permutation(len(image))] if rng.random() < p.random_order_prob else image


def _recolored(image: Image, saturation: float, hue: float) -> Image:
    """`image` with its saturation scaled and its hue turned.

    `hue` is in OpenCV's units, of which a full turn has 180. Pillow's has 255.
    """
    turned = (np.arange(256) + round(hue * 255 / 180)) % 255
    table = np.concatenate([turned, _levels(saturation), np.arange(256)])
    return _from_pillow(_as_pillow(image).convert("HSV").point(table.tolist()).convert("RGB"))


def _equalized(plane: Image) -> Image:
    counts = np.bincount(plane.ravel(), minlength=256)
    above = counts.cumsum() - counts[plane.min()]
    return as_bytes(above * 255 / above[-1]).take(plane) if above[-1] else plane


def _luma(image: Image) -> Image:
    return as_bytes(np.tensordot([0.114, 0.587, 0.299] if len(image) == 3 else [1], image, 1))


def _blurred(image: Image) -> Image:
    """`image` blurred by a Gaussian of 7 x 7 pixels with a deviation of 1.5."""
    weights = np.exp(-(np.arange(-3, 4) ** 2) / (2 * 1.5**2))
    result = np.pad(image, [(0, 0), (3, 3), (3, 3)], "reflect")
    for axis in (1, 2):
        result = np.lib.stride_tricks.sliding_window_view(result, 7, axis) @ (
            weights / weights.sum()
        )
    return as_bytes(result)


def noise_step(image: Image, transform: Message, rng: np.random.Generator) -> Image:
    """The filters of `noise_param`, in the fork's order."""
    p = transform.noise_param
    for name in (name for name in _LACKING_NOISE if getattr(p, name)):
        message = f"{name}, from SSD's noise_param, is not supported"
        raise NetError(message, fix="remove it, and convert the images before storing them")
    _require_bytes(image, "noise_param")
    if p.decolorize:
        image = np.stack([_luma(image)] * len(image))
    if p.gauss_blur:
        image = _blurred(image)
    if p.hist_eq:
        luma = _luma(image)
        image = as_bytes(image + (_equalized(luma).astype(np.int16) - luma))
    if p.jpeg > 0:
        _as_pillow(image).save(file := io.BytesIO(), "JPEG", quality=min(int(p.jpeg), 100))
        image = decode_image(file.getvalue(), len(image) == 3)
    if p.erode:  # with a cross of five pixels
        x = np.pad(image, [(0, 0), (1, 1), (1, 1)], "edge")
        image = np.min([image, x[:, :-2, 1:-1], x[:, 2:, 1:-1], x[:, 1:-1, :-2], x[:, 1:-1, 2:]], 0)
    if p.posterize:
        image = image // 64 * 64 + 32
    if p.inverse:
        image = 255 - image
    if p.saltpepper:
        image = image.copy()
        values, share = p.saltpepper_param.value, p.saltpepper_param.fraction
        if len(values) not in (1, len(image)):
            raise NetError(
                "saltpepper_param lacks its colour", fix="give one value, or one for each channel"
            )
        rows, columns = rng.integers(
            image.shape[1:], size=(max(int(share * image[0].size), 0), 2)
        ).T
        image[:, rows, columns] = as_bytes(np.reshape(values, (-1, 1)))
    return image
