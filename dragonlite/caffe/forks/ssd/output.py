"""SSD's DetectionOutput."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import Values
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.caffe.forks.ssd.results import ResultFiles, detection_files
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import symbol
from dragonlite.errors import warn
from dragonlite.graph.op import Spec
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.detection import Detections
from dragonlite.proto import caffe_pb2

_OUTPUT = "detection_output_param"


@dataclass(frozen=True)
class DetectionOutput(LayerOp):
    """Detections from offsets, scores and priors. A fourth input, for drawing, is not read."""

    detections: Detections
    files: ResultFiles | None

    def prepared(self, *inputs: Values) -> Sequence[Values]:
        """The offsets, scores and priors. A fork may first work them out."""
        return inputs[:3]

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        self.detections.check(*shapes[:3])
        return [(1, 1, 1, 7)]

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        return [Spec((1, 1, symbol("the count of detections", 1), 7), FLOAT32)]

    def reference(self, *inputs: Array) -> Any:
        self.initial_shapes(*(x.shape for x in inputs))
        rows = self.detections(*self.prepared(*inputs))
        if self.files:
            self.files.add(rows, len(inputs[0]))
        return [as_top(rows, len(inputs[0]))]


def as_top(rows: Array, images: int) -> Array:
    """Rows of detections as SSD's top. If there are none, it gives each image a row of -1."""
    if not len(rows):
        rows = np.full((images, rows.shape[1]), -1, np.float32)
        rows[:, 0] = np.arange(images)
    return rows[None, None]


@layer("DetectionOutput", bottoms=(3, 4), tops=1, kind="operator", constants=range(4), detects=True)
def detection_output(ctx: LayerContext) -> DetectionOutput:
    return DetectionOutput(detections_of(ctx), detection_files(ctx))


def detections_of(ctx: LayerContext) -> Detections:
    p = ctx.proto.detection_output_param
    nms = p.nms_param
    require_positive(ctx, _OUTPUT, "num_classes")
    if not nms.nms_threshold >= 0:
        field = f"{_OUTPUT}.nms_param.nms_threshold"
        raise ctx.error(f"nms_threshold is {nms.nms_threshold:g}", field, "use 0 to 1")
    if not 0 < nms.eta <= 1:
        field = f"{_OUTPUT}.nms_param.eta"
        raise ctx.error(f"eta is {nms.eta:g}", field, "make it above 0 and at most 1")
    if p.visualize:
        where = ctx.origin(f"{_OUTPUT}.visualize")
        warn(f"{where}: SSD's visualize has no effect", "`dragonlite predict` draws detections")
    return Detections(
        classes=p.num_classes,
        background=p.background_label_id,
        shared_boxes=p.share_location,
        coding=caffe_pb2.PriorBoxParameter.CodeType.Name(p.code_type),
        scaled=not p.variance_encoded_in_target,
        clip=p.clip,
        min_score=p.confidence_threshold if p.HasField("confidence_threshold") else -math.inf,
        max_overlap=nms.nms_threshold,
        eta=nms.eta,
        per_class=nms.top_k if nms.HasField("top_k") and nms.top_k >= 0 else None,
        per_image=p.keep_top_k if p.keep_top_k >= 0 else None,
    )
