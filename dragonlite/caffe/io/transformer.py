"""`Transformer`: from an image to what a net was trained on, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.caffe.io.resize import resize_image
from dragonlite.errors import ShapeError, UnknownNameError, did_you_mean


class Transformer:
    """Settings for each of `inputs`, which maps names to (batch, channels, height, width)."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]):
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: ArrayLike) -> NDArray[np.float32]:
        """A new array from a (height, width, channels) image.

        The steps are: resize, transpose, channel swap, raw scale, mean, input scale.
        """
        size = self._shape(in_)[2:]
        image = np.array(data, np.float32)
        given = image.shape
        if given[:2] != size:
            image = resize_image(image, size)
        try:
            if (axes := self.transpose.get(in_)) is not None:
                image = image.transpose(axes)
            if (channels := self.channel_swap.get(in_)) is not None:
                image = image[list(channels)]
            if (scale := self.raw_scale.get(in_)) is not None:
                image *= scale
            if (mean := self.mean.get(in_)) is not None:
                image -= mean
            if (scale := self.input_scale.get(in_)) is not None:
                image *= scale
        except (ValueError, IndexError):
            fix = f"give (height, width, channels), after set_transpose({in_!r}, (2, 0, 1))"
            raise self._misfit(in_, given, fix) from None
        return image

    def deprocess(self, in_: str, data: ArrayLike) -> NDArray[Any]:
        """Undo every step of `preprocess` but the resizing."""
        self._shape(in_)
        given = np.asarray(data)
        image = given.astype(np.result_type(given, np.float32)).squeeze()
        axes, channels = self.transpose.get(in_), self.channel_swap.get(in_)
        mean = self.mean.get(in_)
        needs_channels = axes is not None or channels is not None or getattr(mean, "ndim", 0) == 3
        if needs_channels and image.ndim < 3 <= given.ndim and given.shape[:-3] in ((), (1,)):
            image = image.reshape(given.shape[-3:])
        try:
            if (scale := self.input_scale.get(in_)) is not None:
                image /= scale
            if mean is not None:
                image += mean
            if (scale := self.raw_scale.get(in_)) is not None:
                image /= scale
            if channels is not None:
                image = image[np.argsort(channels), :, :]
            if axes is not None:
                image = image.transpose(np.argsort(axes))
        except (ValueError, IndexError):
            fix = f"give one sample, such as net.blobs[{in_!r}].data[0]"
            raise self._misfit(in_, given.shape, fix) from None
        return image

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """The order of the axes: (2, 0, 1) puts an image's channels first."""
        count = len(self._shape(in_)) - 1
        if len(order) != count:
            raise ShapeError(
                f"a sample of {in_!r} has {count} axes, but the transpose is {tuple(order)}",
                fix="leave out the batch axis; for an image, use (2, 0, 1)",
            )
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """The order of the channels: (2, 1, 0) turns RGB into BGR."""
        count = self._shape(in_)[1]
        if len(order) != count:
            raise ShapeError(
                f"{in_!r} has {count} channels, but the channel swap is {tuple(order)}",
                fix="name each channel once; a gray input needs no swap",
            )
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """A factor that applies before the mean: 255 for a net that was trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """One value for each channel, or a (channels, height, width) image, resized to fit."""
        shape, values = self._shape(in_), np.asarray(mean)
        if values.ndim == 1 and len(values) == shape[1]:
            values = values.reshape(-1, 1, 1)
        elif values.ndim == 2 or (values.ndim == 3 and len(values) in (1, shape[1])):
            if values.shape[-2:] != shape[2:]:
                planes = values.reshape(-1, *values.shape[-2:])
                values = resize_image(planes.transpose(1, 2, 0), shape[2:]).transpose(2, 0, 1)
        else:
            raise ShapeError(
                f"a mean of shape {values.shape} does not suit {in_!r}, which has shape {shape}",
                fix="give one value for each channel, or (channels, height, width); "
                "for a mean file that is blobproto_to_array(blob)[0]",
            )
        self.mean[in_] = values

    def set_input_scale(self, in_: str, scale: float) -> None:
        """A factor that applies after the mean."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise UnknownNameError(
                f"the Transformer has no input named {name!r}",
                fix=did_you_mean(str(name), self.inputs) or f"use one of {list(self.inputs)}",
            )
        return tuple(self.inputs[name])

    def _misfit(self, name: str, shape: tuple[int, ...], fix: str) -> ShapeError:
        return _MisfitError(
            f"an array of shape {shape} does not suit the settings for {name!r}, "
            f"which has shape {self._shape(name)}",
            fix=fix,
        )


class _MisfitError(ShapeError, IndexError):
    """Also an IndexError, since pycaffe lets NumPy's ValueError or IndexError through."""
