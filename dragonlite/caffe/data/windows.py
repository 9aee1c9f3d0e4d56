"""The WindowData layer's source."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import read_bytes
from dragonlite.base.limits import require_memory
from dragonlite.caffe.data.images import decode_image
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.resize import resize
from dragonlite.caffe.data.source import Batch, naming, require_settings
from dragonlite.caffe.data.transform import read_mean
from dragonlite.caffe.data.window_list import ListedWindow, read_window_list
from dragonlite.errors import FormatError, NetError, ShapeError
from dragonlite.proto import Message

_CHANNELS = 3  # every image is read in colour


class _Span(NamedTuple):
    """Along one axis: the pixels of the image, and where they go in the crop."""

    source: slice
    target: slice


class WindowSource:
    """Random windows, warped to `crop_size`: first the background ones, then the foreground."""

    def __init__(self, layer: Message, rng: np.random.Generator) -> None:
        _check_layer(layer)
        self._settings = settings = layer.window_data_param
        self._size: int = layer.transform_param.crop_size
        self._mirror: bool = layer.transform_param.mirror
        self._mean = _central_mean(layer.transform_param)
        self.place = Place.first(rng)
        self._cache: dict[str, bytes] = {}

        foreground, background = [], []
        for window in read_window_list(settings.source, settings.root_folder):
            overlap = np.float32(window.overlap)  # as the thresholds are
            if overlap >= settings.fg_threshold:
                if window.label <= 0:
                    raise FormatError(
                        f"{self._location(window)}: a foreground window has class {window.label}",
                        fix="number the classes from 1, since 0 is the background",
                    )
                foreground.append(window)
            elif overlap < settings.bg_threshold:
                background.append(window._replace(label=0))
        count = int(np.float32(settings.batch_size) * np.float32(settings.fg_fraction))
        self._draws = [(background, settings.batch_size - count), (foreground, count)]
        for (windows, wanted), rule in zip(
            self._draws, ("below bg", "of at least fg"), strict=True
        ):
            if wanted and not windows:
                raise NetError(
                    f"no window in {settings.source!r} has an overlap {rule}_threshold",
                    fix="change the threshold, or fg_fraction",
                )
        self.shapes: list[tuple[int, ...]] = [
            (settings.batch_size, _CHANNELS, self._size, self._size),
            (settings.batch_size,),
        ]

    def next_batch(self) -> Batch:
        rng, self.place = self.place.draws(), self.place.following()
        chosen = [
            windows[rng.integers(len(windows))]
            for windows, count in self._draws
            for _ in range(count)
        ]
        crops = np.zeros(self.shapes[0], np.float32)
        for window, crop in zip(chosen, crops, strict=True):
            with naming(self._location(window)):
                self._cut(window, crop, self._mirror and bool(rng.integers(2)))
        return [crops, np.array([window.label for window in chosen], np.float32)]

    def close(self) -> None:
        self._cache.clear()

    def _location(self, window: ListedWindow) -> str:
        return f"{self._settings.source}:{window.line}"

    def _image(self, path: str) -> NDArray[np.uint8]:
        content = self._cache.get(path) or read_bytes(path, "image")
        if self._settings.cache_images:
            self._cache[path] = content
        with naming(repr(path)):
            return decode_image(content, color=True)

    def _cut(self, window: ListedWindow, crop: NDArray[np.float32], flip: bool) -> None:
        """Warp a window into `crop`. Parts outside the image stay 0, with no mean subtracted."""
        image = self._image(window.image)
        x1, y1, x2, y2 = self._with_context(*window.box)
        rows = self._span(y1, y2, image.shape[1], flip=False)
        columns = self._span(x1, x2, image.shape[2], flip)
        if rows is None or columns is None:
            raise ShapeError(
                f"the window {window.box} has no pixels of {window.image!r}, which is"
                f" {image.shape[2]} wide and {image.shape[1]} high",
                fix="give x1 y1 x2 y2, counted from 0",
            )
        target = np.s_[:, rows.target, columns.target]
        _, height, width = crop[target].shape
        if height and width:
            pixels = resize(image[:, rows.source, columns.source], height, width)
            pixels = pixels[..., ::-1] if flip else pixels
            crop[target] = (pixels - self._mean[target]) * np.float32(self._settings.scale)

    def _with_context(self, x1: int, y1: int, x2: int, y2: int) -> tuple[int, ...]:
        """The box, grown so that `context_pad` pixels of the crop surround it."""
        pad, square = self._settings.context_pad, self._settings.crop_mode == "square"
        if not pad and not square:
            return x1, y1, x2, y2
        # Single precision, since Caffe's decides which way a half is rounded.
        half = np.array([x2 - x1 + 1, y2 - y1 + 1], np.float32) / 2
        centre = np.array([x1, y1], np.float32) + half
        growth = np.float32(self._size) / np.float32(self._size - 2 * pad)
        reach = (half.max() if square else half) * growth
        return tuple(map(_round, (*(centre - reach), *(centre + reach))))

    def _span(self, first: int, last: int, limit: int, flip: bool) -> _Span | None:
        start, stop = max(first, 0), min(last + 1, limit)
        if start >= stop:
            return None
        scale = np.float32(self._size) / np.float32(last + 1 - first)
        offset = _round(np.float32(last + 1 - stop if flip else start - first) * scale)
        length = _round(np.float32(stop - start) * scale)
        return _Span(slice(start, stop), slice(offset, offset + length))


def _round(value: np.floating) -> int:
    """The nearest whole number, with halves going away from zero, as in C."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))


def _central_mean(settings: Message) -> NDArray[np.float32]:
    """The mean to subtract from every window: the middle of the mean image, or mean_value."""
    size = settings.crop_size
    mean, values = read_mean(settings)
    if mean is None:
        if len(values) not in (0, 1, _CHANNELS):
            raise ShapeError(
                f"there are {len(values)} mean_values for {_CHANNELS} channels",
                fix="give one mean_value, or one for each channel",
            )
        return np.broadcast_to(values if len(values) else np.float32(0), (_CHANNELS, size, size))
    start = (mean.shape[-1] - size) // 2 if mean.ndim == 3 else -1
    if start < 0 or len(mean) != _CHANNELS or mean.shape[1] < start + size:
        raise ShapeError(
            f"the mean in {settings.mean_file!r} has shape {mean.shape}, but crop_size is {size}",
            fix="use a square mean of 3 channels that is at least that large, or mean_value",
        )
    return mean[:, start : start + size, start : start + size]


def _check_layer(layer: Message) -> None:
    require_settings(layer, "window_data_param", "source", "batch_size")
    require_settings(layer, "transform_param", "crop_size")
    settings, size = layer.window_data_param, layer.transform_param.crop_size
    require_memory(4 * _CHANNELS * size**2, f"a crop of {size} x {size}", "lower crop_size")
    if not 0 <= settings.fg_fraction <= 1:
        raise NetError(f"fg_fraction is {settings.fg_fraction:g}", fix="keep it from 0 to 1")
    if 2 * settings.context_pad >= size:
        raise NetError(
            f"a context_pad of {settings.context_pad} leaves nothing of a crop_size of {size}",
            fix="keep context_pad below half of crop_size",
        )
    if settings.crop_mode not in ("warp", "square"):
        raise NetError(f"unknown crop_mode {settings.crop_mode!r}", fix="use 'warp' or 'square'")
