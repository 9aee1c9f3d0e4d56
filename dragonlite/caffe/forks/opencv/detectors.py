"""The detectors' layers, whose tops and defaults in OpenCV differ from those in their forks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.forks.opencv.importer import Imported, reads
from dragonlite.caffe.forks.rcnn.proposal import Proposal, proposal
from dragonlite.caffe.forks.ssd.output import DetectionOutput, detection_output, detections_of
from dragonlite.caffe.forks.ssd.priors import (
    box_sizes,
    interleaved,
    prior_box,
    priors,
    stated_sizes,
)
from dragonlite.caffe.forks.toolbox import clustered_priors
from dragonlite.core.memory import Array
from dragonlite.errors import ShapeError
from dragonlite.graph.tensor import Tensor


def _padded(rows: Array, count: int) -> Array:
    """`rows`, and then rows of zeros up to `count`."""
    padded = np.zeros((max(count, len(rows)), *rows.shape[1:]), np.float32)
    padded[: len(rows)] = rows
    return padded


@dataclass(frozen=True)
class _PaddedDetectionOutput(DetectionOutput):
    """Detections by image and then score, whatever the class; `keep_top_k` rows for each image."""

    #: Whether the offsets have y before x.
    transposed: bool
    by_class: bool

    def _rows(self, batch: int) -> int:
        return max((self.detections.per_image or 0) * batch, 1)

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        super().initial_shapes(*shapes)
        if self.detections.clip and self.detections.margin and [*map(len, shapes[3:])] != [4]:
            message = "boxes in pixels cannot be clipped without the image's size"
            raise ShapeError(message, fix="give the image as a fourth bottom, or remove clip")
        return [(1, 1, self._rows(shapes[0][0]), 7)]

    def reference(self, *inputs: Array) -> Any:
        detections, offsets = self.detections, inputs[0]
        if self.transposed:
            offsets = offsets.reshape(-1, 2)[:, ::-1].reshape(offsets.shape)
        if detections.clip and detections.margin:
            height, width = inputs[3].shape[2:]
            detections = replace(detections, corner=(width - 1, height - 1))
        rows = detections(offsets, *inputs[1:3])
        if not self.by_class:
            rows = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]
        return [_padded(rows, self._rows(len(offsets)))[None, None]]


@reads(detection_output, "detection_output_param", "detection_output_param.nms_param")
def _detection_output(ctx: LayerContext, layer: Imported) -> DetectionOutput:
    extras, detections = layer.extras, detections_of(ctx)
    if not ctx.proto.detection_output_param.HasField("confidence_threshold"):
        detections = replace(detections, min_score=0)
    return _PaddedDetectionOutput(
        replace(detections, margin=float(not extras.get("normalized_bbox", True))),
        files=None,
        transposed=extras.get("loc_pred_transposed", False),
        by_class=extras.get("group_by_classes", False),
    )


class _PaddedProposal(Proposal):
    """Regions and their scores, with `post_nms_topn` rows for each image."""

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        super().initial_shapes(*shapes)
        count = max((self.proposals.after or 0) * shapes[0][0], 1)
        return [(count, 5), (count, 1)]

    def reference(self, *inputs: Array) -> Any:
        count = (self.proposals.after or 0) * len(inputs[0])
        return [_padded(rows, count) for rows in super().reference(*inputs)]


@reads(proposal, "proposal_param")
def _proposal(ctx: LayerContext, layer: Imported) -> Proposal:
    return _PaddedProposal(proposal(ctx).proposals)


def _pairs(ctx: LayerContext, layer: Imported, *names: str) -> list[tuple[float, float]]:
    first, second = (layer.extras.every(name, float) for name in names)
    if len(first) != len(second):
        message = f"it has {len(first)} {names[0]} and {len(second)} {names[1]}"
        raise ctx.error(message, "prior_box_param", "give as many of one as of the other")
    return list(zip(first, second, strict=True))


@reads(prior_box, "prior_box_param")
@reads(clustered_priors, "prior_box_param")
def _prior_box(ctx: LayerContext, layer: Imported, features: Tensor, image: Tensor) -> Tensor:
    """OpenCV's PriorBox. It clips by default, and does not cut sizes to whole pixels."""
    p = ctx.proto.prior_box_param
    p.clip = p.clip or not p.HasField("clip")
    sizes = stated_sizes(ctx) or box_sizes(ctx, cut=False)
    offsets = _pairs(ctx, layer, "offset_w", "offset_h") or [(p.offset, p.offset)]
    return interleaved([priors(ctx, features, image, sizes, offset) for offset in offsets])
