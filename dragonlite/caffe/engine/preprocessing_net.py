"""What `Classifier` and `Detector` share: a trained net with a `Transformer` on its input."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.base.files import StrPath
from dragonlite.caffe.engine.net import Net
from dragonlite.caffe.io import Transformer
from dragonlite.errors import NetError, Origin, ShapeError
from dragonlite.proto import caffe_pb2


class PreprocessingNet(Net):
    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        mean: ArrayLike | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ):
        super().__init__(model_file, caffe_pb2.TEST, weights=pretrained_file)
        if not self.inputs or len(self.blobs[self.inputs[0]].shape) != 4:
            raise _NoImageInputError(
                "the net's first input must be (batch, channels, height, width)",
                origin=Origin(str(model_file)),
                fix="use the deploy prototxt, which has an Input layer in place of a data layer",
            )
        name = self.inputs[0]
        self.transformer = Transformer({name: self.blobs[name].shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)

    def _scores(self, images: Iterable[NDArray[Any]]) -> NDArray[Any]:
        """The first output, for each (height, width, channels) image."""
        name = self.inputs[0]
        samples = [self.transformer.preprocess(name, image) for image in images]
        channels = self.blobs[name].channels
        if wrong := {len(sample) for sample in samples} - {channels}:
            raise ShapeError(
                f"the net takes {channels} channels, but an image has {wrong.pop()}",
                fix=f"read it with load_image(file, color={channels != 1})",
            )
        return self.forward_all(None, **{name: np.stack(samples)})[self.outputs[0]]


class _NoImageInputError(NetError, IndexError):
    """Also an IndexError, since pycaffe fails by indexing its empty list of inputs."""
