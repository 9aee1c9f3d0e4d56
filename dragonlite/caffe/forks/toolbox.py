"""Intel's training toolbox (opencv/training_toolbox_caffe), which made OpenVINO's Caffe models."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.dense import parameter
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import HostFunction, LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import Values, constant_like
from dragonlite.caffe.forks.checks import require_channels, require_choice, require_positive
from dragonlite.caffe.forks.gradients import valued_as
from dragonlite.caffe.forks.sequences import (
    as_scores,
    by_steps,
    decoded_top,
    durations,
    mean_loss,
    share_right,
)
from dragonlite.caffe.forks.ssd.output import DetectionOutput, as_top, detections_of
from dragonlite.caffe.forks.ssd.priors import box_sizes, priors, stated_sizes
from dragonlite.caffe.forks.ssd.results import detection_files
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange
from dragonlite.ops.ctc import greedy_labels
from dragonlite.ops.random import uniform
from dragonlite.proto import Message


@layer("PriorBoxClustered", bottoms=2, tops=1, constants=[0, 1])
@layer("PriorBox", bottoms=2, tops=1, constants=[0, 1])
def clustered_priors(ctx: LayerContext, features: Tensor, image: Tensor) -> Tensor:
    sizes, offset = stated_sizes(ctx) or box_sizes(ctx, cut=True), ctx.proto.prior_box_param.offset
    return priors(ctx, features, image, sizes, (offset, offset))


@dataclass(frozen=True)
class _RegionOutput(DetectionOutput):
    """DetectionOutput whose priors are rows of (image, box). Boxes and offsets are in pixels."""

    size: tuple[int, int]

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        return super().initial_shapes(*shapes[:2], (1, 1, math.prod(shapes[2]) // 5 * 4))

    def prepared(self, *inputs: Values) -> Sequence[Values]:
        offsets, scores, regions = inputs[:3]
        sides = constant_like(self.size * 2, offsets)
        moves = (offsets.reshape((-1, 4)) / sides).reshape(offsets.shape)
        return moves, scores, (regions.reshape((-1, 5))[:, 1:] / sides).reshape((1, 1, -1))


@layer("DetectionOutput", (3, 4), 1, kind="operator", constants=range(4), detects=True)
def detection_output(ctx: LayerContext) -> DetectionOutput:
    block, p = "detection_output_param", ctx.proto.detection_output_param
    if p.normalized:
        return DetectionOutput(detections_of(ctx), detection_files(ctx))
    require_positive(ctx, block, "input_width", "input_height")
    require_choice(ctx, block, "variance_encoded_in_target", True)
    return _RegionOutput(detections_of(ctx), detection_files(ctx), (p.input_width, p.input_height))


@layer("DetectionOutputExtended", 3, 1, kind="operator", constants=range(3))
def detection_output_extended(ctx: LayerContext) -> LayerOp:
    """SSD's rows, and then each box's anchor, column and row. The offsets are in NHWC order."""
    detections = replace(detections_of(ctx), background=0, clip=False, gives_priors=True)

    def shapes(offsets: Shape, *others: Shape) -> list[Sequence[Dim | None]]:
        fix = "give them as (images, height, width, 4 * anchors)"
        require_equal(len(offsets), 4, "the offsets have shape {}", offsets, fix=fix)
        return [(1, 1, None, 10)]

    def run(offsets: Array, scores: Array, table: Array) -> list[Array]:
        rows, (_, height, width, _) = detections(offsets, scores, table), offsets.shape
        anchors = table[0, 0].size // (4 * height * width)
        places = np.unravel_index(rows[:, 7].astype(int), (height, width, anchors))
        return [as_top(np.column_stack([rows[:, :7], *places[::-1]]), len(offsets))]

    return HostFunction(run, shapes)


@layer("Parameter", bottoms=0, tops=1)
def filled_parameter(ctx: LayerContext) -> Tensor:
    return parameter(ctx, ctx.proto.parameter_param.filler)


@layer("GRN", bottoms=1, tops=1)
def grn(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    y = ops.l2_norm(x, 1, ctx.proto.grn_param.bias)
    return valued_as(y, x) if ctx.proto.grn_param.dummy_backward else y


@layer("ScaleFilter", bottoms=1, tops=1)
def scale_filter(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    if not ctx.training:
        return x
    p, draws = ctx.proto.scale_filter_param, uniform(ctx.random_stream(), x.shape[:2])
    factors: Tensor = draws * (p.max_scale - p.min_scale) + p.min_scale
    return x * factors.reshape(x.shape[:2] + (1,) * (x.ndim - 2))


def _blank(ctx: LayerContext, p: Message, scores: Tensor) -> int:
    """The last class, unless `blank_index` names another."""
    if p.HasField("blank_index") and p.blank_index >= 0:
        return int(p.blank_index)
    (classes,) = ctx.first_sizes(scores.shape[2:])
    message = f"the scores have shape {{}}, but the net was built for {classes} classes"
    require_equal(scores.shape[2], classes, message, scores.shape, fix="set blank_index")
    return classes - 1


@layer("CTCLoss", bottoms=3, tops=1, loss=True, constants=[1, 2], recurrent=True)
def ctc_loss(ctx: LayerContext, x: Tensor, marks: Tensor, labels: Tensor) -> Tensor:
    scores = as_scores(x)
    blank = _blank(ctx, ctx.proto.ctc_loss_param, scores)
    return mean_loss(scores, by_steps(labels, scores), blank, durations(marks, scores))


@layer("CTCGreedyDecoder", (2, 3), (1, 3), constants=range(3), recurrent=True, discontinuous=True)
def ctc_greedy_decoder(
    ctx: LayerContext, x: Tensor, marks: Tensor, labels: Tensor | None = None
) -> list[Tensor]:
    """The decoded sequences, their negated total scores, and with labels the accuracy."""
    p, scores = ctx.proto.ctc_decoder_param, ops.stop_gradient(as_scores(x))
    live = along(arange(scores.shape[0]), 0, 2) < durations(marks, scores)
    found = greedy_labels(scores, _blank(ctx, p, scores), p.ctc_merge_repeated, live)
    tops = [decoded_top(found), -ops.where(live, scores.max(2), 0).sum(0).reshape((-1, 1, 1, 1))]
    if labels is None:
        if ctx.top_count > 2:
            raise ctx.error("it has a top for the accuracy, but no labels", "top", "add a bottom")
        return tops[: ctx.top_count]
    accuracy = share_right(found, by_steps(labels, scores)).reshape((1, 1, 1, 1))
    return [*tops[: ctx.top_count - 1], accuracy] if ctx.top_count > 1 else tops[:1]
