"""RefineDet (sfzhang15/RefineDet), whose first stage moves SSD's priors and rules some out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import Values, constant_like, decoded, library, reshaped
from dragonlite.caffe.forks.checks import require_shape
from dragonlite.caffe.forks.ssd.loss import MultiBox, any_labels
from dragonlite.caffe.forks.ssd.output import DetectionOutput, detections_of
from dragonlite.caffe.forks.ssd.results import detection_files
from dragonlite.core.sizes import product
from dragonlite.errors import ShapeError
from dragonlite.graph.tensor import Tensor


@layer("MultiBoxLoss", (4, 6), 1, loss=True, constants=range(2, 6), first_shapes=any_labels)
def multibox_loss(ctx: LayerContext, *bottoms: Tensor) -> Tensor:
    """SSD's loss. After its four bottoms may come the first stage's objectness and offsets."""
    p, parts = ctx.proto.multibox_loss_param, MultiBox(ctx, *bottoms[:4])
    shape, fix = parts.candidates.shape, "give the first stage's softmax, and then its offsets"
    if p.num_classes == 2:  # the first stage asks only whether there is an object
        parts.labels = ops.minimum(parts.labels, 1)
    if bottoms[4:]:
        objectness = require_shape(bottoms[4], (*shape, 2), "the first stage's scores", fix)
        parts.candidates = objectness[..., 1] >= p.objectness_score
    if bottoms[5:]:
        offsets = require_shape(bottoms[5], (*shape, 4), "the first stage's offsets", fix)
        parts.priors = parts.moved(parts.priors, offsets)
    return parts.loss()


@dataclass(frozen=True)
class _RefinedOutput(DetectionOutput):
    """DetectionOutput with RefineDet's first stage.

    It decodes the boxes itself, and hands them to `detections` as offsets from priors of zero.
    """

    coding: str
    scaled: bool
    least_objectness: float

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        found = super().initial_shapes(*shapes)
        for shape, each in zip(shapes[3:], (2, 4), strict=False):
            if math.prod(shape) != shapes[0][0] * math.prod(shapes[2][2:]) // 4 * each:
                message = f"a bottom of shape {shape} does not have {each} numbers for each prior"
                raise ShapeError(
                    message, fix="give the first stage's softmax, and then its offsets"
                )
        return found

    def prepared(self, *inputs: Values) -> Sequence[Values]:
        offsets, scores, table, *first_stage = inputs
        images, count, xp = offsets.shape[0], product(table.shape[2:]) // 4, library(offsets)
        priors = table[0, 0].reshape((count, 1, 4))
        variances = table[0, 1].reshape((count, 1, 4)) if self.scaled else 1
        for moves in (*first_stage[1:], offsets):
            priors = decoded(priors, reshaped(moves, images, count, -1, 4) * variances, self.coding)
        if first_stage:
            empty = reshaped(first_stage[0], images, count, 2)[..., 1:] < self.least_objectness
            background = constant_like(np.arange(self.detections.classes) == 0, scores)
            scores = xp.where(empty, background, reshaped(scores, images, count, -1))
        return priors, scores, table * 0


@layer("DetectionOutput", (3, 5), 1, kind="operator", constants=range(5), detects=True)
def detection_output(ctx: LayerContext) -> DetectionOutput:
    stated, least = detections_of(ctx), ctx.proto.detection_output_param.objectness_score
    whole = replace(stated, coding="CORNER", scaled=False)
    return _RefinedOutput(whole, detection_files(ctx), stated.coding, stated.scaled, least)
