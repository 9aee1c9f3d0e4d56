"""RCF (yun-liu/RCF): HED, with pixels that annotators disagree on left out of the loss."""

from __future__ import annotations

import numpy as np

from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.catalog.shape import crop
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.hed import EdgeMaps, align_crops, balanced_loss
from dragonlite.caffe.forks.labelled_images import traits
from dragonlite.core.memory import Array
from dragonlite.graph.tensor import Tensor

__all__ = ["align_crops"]

_NEGATIVE_WEIGHT = 1.1


@layer("SigmoidCrossEntropyLoss", bottoms=2, tops=1, loss=True, constants=[1])
def sigmoid_cross_entropy_loss(ctx: LayerContext, logits: Tensor, truth: Tensor) -> Tensor:
    return balanced_loss(logits, truth, _NEGATIVE_WEIGHT)[0]


class _GradedEdgeMaps(EdgeMaps):
    def targets(self, levels: Array) -> Array:
        return np.where(levels > 127, 1, levels / np.float32(255))


@layer("ImageLabelmapData", 0, 2, **traits("image_data_param"))
def image_labelmap_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _GradedEdgeMaps(ctx, "image_data_param"))


@layer("AutoCrop", bottoms=2, tops=1)
def auto_crop(ctx: LayerContext, x: Tensor, like: Tensor) -> Tensor:
    return crop(ctx, x, like)
