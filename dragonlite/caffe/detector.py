"""`Detector`: a net that scores windows of images, as R-CNN does."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.base.files import StrPath
from dragonlite.caffe.engine.preprocessing_net import PreprocessingNet
from dragonlite.caffe.io import load_image, resize_image
from dragonlite.errors import ArgumentError, Error, ShapeError

_SELECTIVE_SEARCH = "selective_search_ijcv_with_python"


class Detector(PreprocessingNet):
    """A window is (ymin, xmin, ymax, xmax), and is warped to the size of the net's input.

    With `context_pad`, a border of that many pixels of the input shows the window's surroundings.
    """

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ):
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name = self.inputs[0]
        _, channels, height, width = self.blobs[name].shape
        if context_pad and not 0 < 2 * context_pad < min(height, width):
            raise ArgumentError(
                f"a context_pad of {context_pad} does not fit an input of {(height, width)}",
                fix="use less than half the input's size",
            )
        self.context_pad = context_pad
        self.crop_dims = np.array([height, width, channels])
        # Context beyond the image is the colour that preprocessing turns into zero.
        self.crop_mean = self.transformer.deprocess(name, np.zeros((channels, height, width), "f"))

    def detect_windows(
        self, images_windows: Iterable[tuple[StrPath, Iterable[ArrayLike]]]
    ) -> list[dict[str, Any]]:
        """A dict of `filename`, `window` and `prediction` for each window of each image file."""
        detections: list[dict[str, Any]] = []
        crops = []
        for filename, windows in images_windows:
            image = load_image(filename, color=self.crop_dims[2] != 1)
            for window in windows:
                crops.append(self.crop(image, window))
                detections.append({"window": window, "filename": filename})
        if crops:
            for detection, scores in zip(detections, self._scores(crops), strict=True):
                detection["prediction"] = scores
        return detections

    def detect_selective_search(self, image_fnames: Iterable[StrPath]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of a separate package, which needs MATLAB."""
        try:
            search = importlib.import_module(_SELECTIVE_SEARCH)
        except ImportError as error:
            raise _NoSelectiveSearchError(
                f"{_SELECTIVE_SEARCH} cannot be imported ({error})",
                fix="put it on PYTHONPATH, or pass proposals of your own to detect_windows",
            ) from None
        paths = [os.path.abspath(name) for name in image_fnames]
        proposals = search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, proposals, strict=True))

    def crop(self, im: NDArray[Any], window: ArrayLike) -> NDArray[Any]:
        """The part of a (height, width, channels) image that the net is to see."""
        corners = np.asarray(window, np.float64).ravel()
        if corners.size != 4 or not np.isfinite(corners).all():
            raise _bad_window(window, im)
        start, end = corners[:2], corners[2:]
        if self.context_pad:
            size = self.crop_dims[:2]
            half = (end - start + 1) / 2
            reach = half * (size / (size - 2 * self.context_pad))
            start, end = np.rint(start + half - reach), np.rint(start + half + reach)
        first, last = (np.clip(x, 0, im.shape[:2]).astype(int) for x in (start, end))
        visible = im[first[0] : last[0], first[1] : last[1]]
        if not visible.size:
            raise _bad_window(window, im)
        if not self.context_pad:
            return visible

        zoom = size / (end - start + 1)
        y, x = corner = np.minimum(np.rint((first - start) * zoom).astype(int), size - 1)
        height, width = np.clip(np.rint((last - first + 1) * zoom).astype(int), 1, size - corner)
        canvas = np.array(np.broadcast_to(self.crop_mean, tuple(self.crop_dims)), np.float32)
        canvas[y : y + height, x : x + width] = resize_image(visible, (height, width))
        return canvas


def _bad_window(window: ArrayLike, image: NDArray[Any]) -> ShapeError:
    return ShapeError(
        f"the window {window!s} is no part of an image of {image.shape[:2]}",
        fix="give (ymin, xmin, ymax, xmax) in pixels",
    )


class _NoSelectiveSearchError(Error, ImportError):
    """Also an ImportError, since pycaffe lets the failed import through."""
