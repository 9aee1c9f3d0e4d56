"""OpenCV's `Model` classes: a net, with the steps before and after its forward pass."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.dnn import opencv
from dragonlite.dnn.images import as_image, blobFromImage, channel_values
from dragonlite.dnn.net import Net
from dragonlite.dnn.opencv import public
from dragonlite.dnn.reading import readNet
from dragonlite.errors import ArgumentError, NetError, ShapeError

# The scale that OpenCV tells every R-CNN its image has been resized by.
_IM_INFO_SCALE = 1.6


class Model:
    """A net with its preprocessing, made from a `Net` or from `readNet`'s two paths.

    For a net of another framework, the result is an instance of OpenCV's own class.
    """

    _net: Net

    @public
    def __new__(cls, model: Any = None, config: Any = "", *, network: Any = None) -> Any:
        net = model if network is None else network
        if net is None:
            message = f"a {cls.__name__} needs a net"
            raise ArgumentError(message, fix="give a Net, or the paths of its two files")
        if isinstance(net, str | os.PathLike):
            net = readNet(net, config or "")
        if not isinstance(net, Net):
            ours = next(each for each in cls.__mro__ if each.__module__ == __name__)
            return opencv.borrow(ours.__name__)(net)
        self = super().__new__(cls)
        self._net = net
        return self

    def __init__(self, model: Any = None, config: Any = "", *, network: Any = None):
        self._outputs: Sequence[str] = self._net.getUnconnectedOutLayersNames()
        shape = next(iter(self._net.wiring.declared.values()), ())
        self.setInputParams(size=shape[:1:-1] if len(shape) == 4 else None)

    def setInputParams(
        self,
        scale: float | None = 1.0,
        size: Sequence[int] | None = None,
        mean: Any = None,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """Set all the preprocessing. As in OpenCV, what is left out is reset."""
        self._scale: Any = 1.0 if scale is None else scale
        self._size, self._mean, self._swap, self._crop = size, mean, swapRB, crop

    def setInputSize(self, size: Any = None, height: Any = None, *, width: Any = None) -> Self:
        """Set the input's `(width, height)`, given as one argument or as two."""
        self._size = size if height is None else (size if width is None else width, height)
        return self

    def setInputMean(self, mean: Any) -> Self:
        self._mean = mean
        return self

    def setInputScale(self, scale: Any) -> Self:
        """Set the factor for the pixels: one number, or one for each channel."""
        self._scale = scale
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._crop = crop
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._swap = swapRB
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._outputs = outNames
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        self._net.enableWinograd(useWinograd)
        return self

    @public
    def predict(self, frame: Any, outs: object = None) -> tuple[Array, ...]:
        """The net's outputs for one image."""
        if self._size is None or not np.any(self._size):
            raise NetError("the model has no input size", fix="call setInputSize(width, height)")
        blob = blobFromImage(frame, 1, self._size, self._mean, self._swap, self._crop)
        scales = channel_values(self._scale, blob.shape[1], "scale")
        blob *= scales[:, None, None] if scales[1:].any() else scales[0]
        self._net.setInput(blob)
        if self._takes_im_info():
            self._net.setInput([[*blob.shape[2:], _IM_INFO_SCALE]], "im_info")
        found: tuple[Array, ...] = self._net.forward(list(self._outputs))
        return found

    def _takes_im_info(self) -> bool:
        return "im_info" in self._net.wiring.inputs

    def _only_output(self, frame: Any) -> Array:
        if len(self._outputs) != 1:
            message = f"a {type(self).__name__} needs one output, not {list(self._outputs)}"
            raise NetError(message, fix="choose one with setOutputNames([name])")
        return self.predict(frame)[0]


class ClassificationModel(Model):
    _softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._softmax

    @public
    def classify(self, frame: Any) -> tuple[int, float]:
        """The best class, and its score."""
        scores = self._only_output(frame).ravel()
        best = int(scores.argmax())
        return best, float(
            1 / np.exp(scores - scores[best]).sum() if self._softmax else scores[best]
        )


class SegmentationModel(Model):
    @public
    def segment(self, frame: Any, mask: Array | None = None) -> Array:
        """The best class of each pixel of the first output, as uint8; in `mask`, if that fits."""
        scores = self.predict(frame)[0]
        if scores.ndim != 4:
            message = f"the output has shape {scores.shape}, not (1, classes, height, width)"
            raise ShapeError(message, fix="choose another with setOutputNames([name])")
        return opencv.into(mask, scores[0].argmax(0).astype(np.uint8))


class KeypointsModel(Model):
    @public
    def estimate(self, frame: Any, thresh: float = 0.5) -> Any:
        """Rows of (x, y): the peak of each heat map but the last, or -1 if it is too low."""
        output = self._only_output(frame)
        if output.ndim != 4:
            return output[0].reshape(output.shape[1], -1)[:, :2]
        maps = output[0].reshape(output.shape[1], -1)[:-1]
        rows, columns = np.unravel_index(maps.argmax(1), output.shape[2:])
        scales = np.divide(as_image(frame).shape[1::-1], output.shape[:1:-1])
        points = np.where(maps.max(1)[:, None] > thresh, np.c_[columns, rows] * scales, -1)
        return points.astype(np.float32) if len(points) else ()


class DetectionModel(Model):
    _across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        """Store the setting. As in OpenCV, DetectionOutput's boxes ignore it."""
        self._across_classes = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    @public
    def detect(
        self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[Any, Any, Any]:
        """The classes, scores and (left, top, width, height) of the objects in `frame`.

        As in OpenCV, each of the three is `()` if there is no object.
        """
        outputs, last = self.predict(frame), self._net.getLayer(len(self._net.getLayerNames()))
        if last.type != "DetectionOutput" or any(x.shape[-1] != 7 for x in outputs):
            fix = "use a net whose outputs are DetectionOutput layers, or call predict"
            raise NetError(f"the net ends in a {last.type} layer, not in boxes", fix=fix)
        rows = np.concatenate([x.reshape(-1, 7) for x in outputs])
        rows = rows[rows[:, 2] >= np.float32(confThreshold)]
        if not len(rows):
            return (), (), ()
        size = np.array(self._size if self._takes_im_info() else as_image(frame).shape[1::-1])
        # A box that would be a pixel or two across is taken to be in shares of the image.
        corners = rows[:, 3:].astype(np.int64)
        in_shares = (corners[:, 2:] - corners[:, :2] <= 1).any(1)
        corners[in_shares] = rows[in_shares, 3:] * np.tile(size, 2).astype(np.float32)
        starts = corners[:, :2].clip(0, size - 1)
        extents = (corners[:, 2:] - corners[:, :2] + 1).clip(1, size - starts)
        return (
            rows[:, 1].astype(np.int32),
            rows[:, 2].copy(),
            np.c_[starts, extents].astype(np.int32),
        )


#: OpenCV's Python has each of these in `cv2.dnn`, and as `cv2.dnn_<name>`.
CLASSES = Model, ClassificationModel, DetectionModel, KeypointsModel, SegmentationModel
