"""The layers whose results OpenCV lays out, or defaults, otherwise than their forks do."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import LayerType, type_of
from dragonlite.caffe.forks.ssd import detection_output, prior_box
from dragonlite.caffe.formats.definition import LayerSpec
from dragonlite.core.memory import Array


def _with_zeros(rows: Array, count: int) -> Array:
    padded = np.zeros((max(count, len(rows)), *rows.shape[1:]), np.float32)
    padded[: len(rows)] = rows
    return padded


def _detections(top: Array, images: int, most: int) -> Array:
    """By image and then score, whatever the class; then rows of zeros."""
    rows = top[0, 0]
    rows = rows[np.lexsort((-rows[:, 2], rows[:, 0]))] if rows[0, 1] >= 0 else rows[:0]
    return _with_zeros(rows, max(most * images, 1))[None, None]


def _regions(top: Array, images: int, most: int) -> Array:
    return _with_zeros(top, most * images)


class _Rearranged:
    """A host layer, each of whose tops then goes through `arrange(top, number of images)`."""

    def __init__(self, inner: Any, arrange: Callable[[Array, int], Array]):
        self._inner, self._arrange = inner, arrange
        self.setup, self.reshape = inner.setup, inner.reshape

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self._inner.forward(bottom, top)
        for blob in top:
            blob.data_storage.write(self._arrange(blob.data_storage.read(), bottom[0].shape[0]))


def opencv_type(spec: LayerSpec) -> LayerType:
    """The layer's type, following OpenCV. One that the user has replaced stays as it is."""
    kind, proto = type_of(spec), spec.proto
    if kind.build is prior_box:
        clip = proto.prior_box_param.clip or not proto.prior_box_param.HasField("clip")
        return dataclasses.replace(kind, build=functools.partial(prior_box, cut=False, clip=clip))
    if kind.build is detection_output:
        arrange = functools.partial(_detections, most=proto.detection_output_param.keep_top_k)
    elif proto.type == "Proposal" and kind.kind == "host" and not proto.proposal_param.stride:
        arrange = functools.partial(_regions, most=proto.proposal_param.post_nms_topn)
    else:
        return kind

    def build(ctx: LayerContext) -> _Rearranged:
        return _Rearranged(kind.build(ctx), arrange)

    return dataclasses.replace(kind, build=build)
