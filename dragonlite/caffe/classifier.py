"""`Classifier`: a net that scores whole images."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dragonlite.base.files import StrPath
from dragonlite.caffe.engine.preprocessing_net import PreprocessingNet
from dragonlite.caffe.io import images, resize_image
from dragonlite.errors import ShapeError


class Classifier(PreprocessingNet):
    """Images are resized to `image_dims`, by default the input's size, and then cropped to fit."""

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        image_dims: ArrayLike | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ):
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = (
            image_dims if image_dims is not None and np.size(image_dims) else self.crop_dims
        )

    def predict(self, inputs: Iterable[ArrayLike], oversample: bool = True) -> NDArray[Any]:
        """The scores of (height, width, channels) images: a mean of ten crops, or the centre's."""
        resized = [resize_image(image, self.image_dims) for image in inputs]
        if not resized:
            raise ShapeError("there are no images to classify", fix="call predict([image, ...])")
        if not oversample:
            return self._scores(images.centre_crop(image, self.crop_dims) for image in resized)
        scores = self._scores(images.oversample(resized, self.crop_dims))
        means: NDArray[Any] = scores.reshape(len(resized), 10, -1).mean(axis=1)
        return means
