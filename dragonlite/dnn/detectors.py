"""The layers whose results OpenCV lays out, or defaults, otherwise than their forks do."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from dragonlite.caffe.engine.registry import LayerType, type_of
from dragonlite.caffe.forks.proposal import Proposal, proposal
from dragonlite.caffe.forks.ssd import DetectionOutput, detection_output, prior_box
from dragonlite.caffe.formats.definition import LayerSpec
from dragonlite.core.memory import Array


def _padded(rows: Array, count: int) -> Array:
    """`rows`, and then rows of zeros up to `count`."""
    padded = np.zeros((max(count, len(rows)), *rows.shape[1:]), np.float32)
    padded[: len(rows)] = rows
    return padded


class _PaddedDetectionOutput(DetectionOutput):
    """Detections by image and then score, whatever the class; `keep_top_k` rows for each image."""

    def reference(self, *inputs: Array) -> Any:
        rows = self.detections(*inputs[:3])
        count = max((self.detections.per_image or 0) * len(inputs[0]), 1)
        return [_padded(rows[np.lexsort((-rows[:, 2], rows[:, 0]))], count)[None, None]]


class _PaddedProposal(Proposal):
    """Regions and their scores, with `post_nms_topn` rows for each image."""

    def reference(self, *inputs: Array) -> Any:
        count = (self.proposals.after or 0) * len(inputs[0])
        return [_padded(rows, count) for rows in super().reference(*inputs)]


def opencv_type(spec: LayerSpec) -> LayerType:
    """The layer's type, following OpenCV. A type that the user has replaced stays as it is."""
    kind, proto = type_of(spec), spec.proto
    if kind.build is prior_box:
        clip = proto.prior_box_param.clip or not proto.prior_box_param.HasField("clip")
        return replace(kind, build=functools.partial(prior_box, cut=False, clip=clip))
    if kind.build is detection_output:
        return replace(kind, build=lambda ctx: _PaddedDetectionOutput(kind.build(ctx).detections))
    if kind.build is proposal and not proto.proposal_param.stride:
        return replace(kind, build=lambda ctx: _PaddedProposal(kind.build(ctx).proposals))
    return kind
