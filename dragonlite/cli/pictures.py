"""How the subcommands that take pictures turn each into a deploy net's input."""

from __future__ import annotations

import io
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Annotated

import numpy as np
import typer

from dragonlite.base.files import read_bytes
from dragonlite.caffe import Net
from dragonlite.caffe.formats.weights import read_blob_file
from dragonlite.caffe.io import load_image
from dragonlite.cli import flags
from dragonlite.cli.deploy import image_input, resize_input
from dragonlite.cli.onnx_files import is_onnx
from dragonlite.core.memory import Array
from dragonlite.dnn import blobFromImage
from dragonlite.errors import ArgumentError, FormatError, NetError

_GRAY = np.array([0.299, 0.587, 0.114])  # OpenCV's weights, with which Caffe read its images


class Order(StrEnum):
    BGR = auto()
    RGB = auto()


def _scale(text: str) -> float:
    numerator, _, denominator = str(text).partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        raise typer.BadParameter("give a number or a fraction, such as 1/255") from None


Mean = Annotated[
    str, typer.Option(metavar="A,B,C|FILE", help="Subtracted from pixels of 0 to 255, by channel.")
]
Scale = Annotated[
    float, typer.Option(metavar="X", parser=_scale, help="Multiplies, after the mean.")
]
Std = Annotated[str, typer.Option(metavar="A,B,C", help="Divides, by channel, after the scale.")]
Channels = Annotated[
    Order | None, typer.Option(case_sensitive=False, help="BGR for a net, and RGB for ONNX.")
]


def pictures_in(model: str, weights: str, images: list[str] | None) -> list[str]:
    """The pictures' paths. An ONNX model has no weights, so `weights` is then the first."""
    if not (found := [weights] * is_onnx(model) + (images or [])):
        raise typer.BadParameter("name at least one after the weights", param_hint="IMAGE...")
    return found


def read_picture(path: str) -> Array:
    """The RGB pixels of an image file, from 0 to 255."""
    return np.asarray(np.rint(load_image(path).clip(0, 1) * 255), np.uint8)


def net_picture_shape(net: Net, size: str) -> tuple[int, ...]:
    """Resize the net's only input as `--size` says, and give its shape."""
    resize_input(net, size)
    blob = image_input(net)
    if net.inputs != [blob.name] or blob.channels not in (1, 3):
        shapes = {name: net.blobs[name].shape for name in net.inputs} or "none"
        message = f"pictures need one Input, of 1 or 3 channels, but the net has {shapes}"
        raise NetError(message, fix="use a deploy prototxt, or fill the inputs from Python")
    return blob.shape


class PictureInput:
    """Turns a picture into a batch of one, with the channels and the size of `shape`."""

    def __init__(self, shape: Sequence[int], mean: str, scale: float, std: str, order: Order):
        self._channels, self._size = shape[1], (shape[3], shape[2])
        self._means, self._scale = _per_channel(mean, self._channels, "--mean"), scale
        deviations = _per_channel(std, self._channels, "--std")
        self._deviations = deviations.astype(np.float32)[:, None, None]
        if not (self._deviations > 0).all():
            raise ArgumentError(f"--std is {std}", fix="make each number greater than 0")
        self._swap = order == Order.BGR

    def __call__(self, rgb: Array) -> Array:
        pixels = rgb if self._channels == 3 else np.rint(rgb @ _GRAY).astype(np.uint8)
        return (
            blobFromImage(pixels, self._scale, self._size, self._means, self._swap)
            / self._deviations
        )


def _per_channel(given: str, channels: int, flag: str) -> Array:
    """A number for each channel, from a flag that has numbers, or an image to average."""
    try:
        means = np.array([float(part) for part in flags.comma_list(given)] or [0])
    except ValueError:
        image = _read_npy(given) if given.endswith(".npy") else read_blob_file(given)
        means = image.mean((-2, -1)).ravel() if image.ndim > 1 else image.ravel()
    if len(means) not in (1, channels):
        message = f"{flag} has {len(means)} channels, but the net takes {channels}"
        raise ArgumentError(message, fix="give one number, or one for each channel")
    return np.broadcast_to(means, channels)


def _read_npy(path: str) -> Array:
    content = read_bytes(path, "mean file")
    try:
        return np.asarray(np.load(io.BytesIO(content)), np.float32)
    except (ValueError, EOFError):
        fix = "write the mean image with numpy.save"
        raise FormatError(f"{path!r} holds no array of numbers", fix=fix) from None
