"""The layers that SSD detects with (weiliu89/caffe)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import (
    given,
    require_channels,
    require_images,
    require_positive,
)
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import symbol
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.detection import Detections
from dragonlite.proto import Message, caffe_pb2

_PRIOR, _OUTPUT = "prior_box_param", "detection_output_param"


@layer("Permute", bottoms=1, tops=1)
def permute(ctx: LayerContext, x: Tensor) -> Tensor:
    order = list(ctx.proto.permute_param.order)
    if len(set(order)) < len(order) or max(order, default=-1) >= x.ndim:
        message = f"order {order} does not fit a bottom with {x.ndim} axes"
        raise ctx.error(message, "permute_param.order", "name each axis once at most, from 0")
    return x.transpose(order + [axis for axis in range(x.ndim) if axis not in order])


@layer("Normalize", bottoms=1, tops=1)
def normalize(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    in_dragon = ctx.proto.HasField("normalize_param")
    if in_dragon and ctx.proto.HasField("norm_param"):
        raise ctx.error("it has both norm_param and normalize_param", "norm_param", "keep one")
    p = ctx.proto.normalize_param if in_dragon else ctx.proto.norm_param
    filler = p.scale_filler if p.HasField("scale_filler") else None
    scale = ctx.add_blob(() if p.channel_shared else (x.shape[1],), filler, value=1)
    axes = tuple(range(1, x.ndim)) if p.across_spatial else 1
    return ops.l2_norm(x, axes, p.eps) * along(scale, 1, x.ndim)


def _pair(ctx: LayerContext, both: str, stem: str) -> tuple[float, float] | None:
    """A width and a height: from the field `both`, or from `<stem>_w` and `<stem>_h`."""
    p, names = ctx.proto.prior_box_param, (f"{stem}_w", f"{stem}_h")
    if not given(ctx, _PRIOR, *names):
        names = (both, both)
        if not p.HasField(both):
            return None
    elif p.HasField(both):
        message = f"it has {both} as well as {stem}_h or {stem}_w"
        raise ctx.error(message, f"{_PRIOR}.{both}", f"keep {both}, or the other two")
    require_positive(ctx, _PRIOR, *names)
    return getattr(p, names[0]), getattr(p, names[1])


def box_sizes(ctx: LayerContext, cut: bool) -> list[tuple[float, float]]:
    """The width and height of each box of a cell. SSD will `cut` its sides to whole pixels."""
    p = ctx.proto.prior_box_param
    if not p.min_size:
        raise ctx.error("it has no min_size", _PRIOR, "set min_size, in pixels")
    require_positive(ctx, _PRIOR, "min_size", "aspect_ratio", "variance")
    if p.max_size and not (
        len(p.max_size) == len(p.min_size)
        and all(low < high < math.inf for low, high in zip(p.min_size, p.max_size, strict=True))
    ):
        message = f"max_size {list(p.max_size)} does not go with min_size {list(p.min_size)}"
        raise ctx.error(message, f"{_PRIOR}.max_size", "give a larger one for each, or none")
    ratios = [1.0]
    for ratio in p.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if p.flip else [ratio]
    sizes: list[tuple[float, float]] = []
    least, most = ([int(x) if cut else x for x in sides] for sides in (p.min_size, p.max_size))
    for index, side in enumerate(least):
        sizes.append((side, side))
        if p.max_size:
            middle = math.sqrt(side * most[index])
            sizes.append((middle, middle))
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def _cell_table(p: Message, sizes: Sequence[tuple[float, float]]) -> Array:
    """Three rows of a table over one cell's numbers: is it an x, is it a y, and its offset."""
    table = np.zeros((3, 2, len(sizes), 4), np.float32)
    table[0, 0, :, 0::2] = table[1, 0, :, 1::2] = 1
    table[2, 0] = np.tile(sizes, 2) * [-0.5, -0.5, 0.5, 0.5]
    table[2, 1] = list(p.variance) or 0.1
    return table.reshape(3, 2, 1, 1, -1)


@layer("PriorBox", bottoms=2, tops=1, constants=[0, 1])
def prior_box(ctx: LayerContext, features: Tensor, image: Tensor) -> Tensor:
    offset = ctx.proto.prior_box_param.offset
    return priors(ctx, features, image, box_sizes(ctx, cut=True), (offset, offset))


def priors(
    ctx: LayerContext,
    features: Tensor,
    image: Tensor,
    sizes: Sequence[tuple[float, float]],
    offset: tuple[float, float],
) -> Tensor:
    """Boxes of these `sizes` at an `offset` in each cell of `features`, and then their variances.

    Only the bottoms' sizes are read.
    """
    p = ctx.proto.prior_box_param
    if len(p.variance) not in (0, 1, 4):
        raise ctx.error(f"it has {len(p.variance)} variances", f"{_PRIOR}.variance", "give 1 or 4")
    fixed, steps = _pair(ctx, "img_size", "img"), _pair(ctx, "step", "step")
    require_images(ctx, features, *([] if fixed else [image]))
    rows, columns = features.shape[2:]
    width, height = (full(size, (), FLOAT32) for size in fixed or image.shape[:1:-1])
    step_x, step_y = steps or (width / columns, height / rows)
    x = along((arange(columns).astype(FLOAT32) + offset[0]) * step_x, 2, 4)
    y = along((arange(rows).astype(FLOAT32) + offset[1]) * step_y, 1, 4)

    table = ctx.constant(lambda: _cell_table(p, sizes))
    is_x, is_y, added = (narrow(table, 0, i, 1).reshape(table.shape[1:]) for i in range(3))
    is_box = is_x + is_y > 0
    boxes = (x * is_x + y * is_y + added) / (width * is_x + height * is_y + (1 - is_x - is_y))
    if p.clip:
        boxes = ops.where(is_box, ops.clip(boxes, 0, 1), boxes)
    return boxes.reshape((1, 2, rows * columns * len(sizes) * 4))


@dataclass(frozen=True)
class DetectionOutput(LayerOp):
    """Detections from offsets, scores and priors. A fourth input, for drawing, is not read."""

    detections: Detections

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        self.detections.check(*shapes[:3])
        return [(1, 1, 1, 7)]

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        return [Spec((1, 1, symbol("the count of detections", 1), 7), FLOAT32)]

    def reference(self, *inputs: Array) -> Any:
        rows = self.detections(*inputs[:3])
        if not len(rows):  # SSD then gives each image a row of -1
            rows = np.full((len(inputs[0]), 7), -1, np.float32)
            rows[:, 0] = np.arange(len(rows))
        return [rows[None, None]]


@layer("DetectionOutput", bottoms=(3, 4), tops=1, kind="operator", constants=range(4), detects=True)
def detection_output(ctx: LayerContext) -> DetectionOutput:
    p = ctx.proto.detection_output_param
    nms = p.nms_param
    require_positive(ctx, _OUTPUT, "num_classes")
    if not nms.nms_threshold >= 0:
        field = f"{_OUTPUT}.nms_param.nms_threshold"
        raise ctx.error(f"nms_threshold is {nms.nms_threshold:g}", field, "use 0 to 1")
    if not 0 < nms.eta <= 1:
        field = f"{_OUTPUT}.nms_param.eta"
        raise ctx.error(f"eta is {nms.eta:g}", field, "make it above 0 and at most 1")
    for field, wanted in (
        ("save_output_param", p.save_output_param.output_directory),
        ("visualize", p.visualize),
    ):
        if wanted:
            where = ctx.origin(f"{_OUTPUT}.{field}")
            message = f"{where}: SSD's {field} has no effect: the detections are only in the top"
            warnings.warn(message, stacklevel=2)
    detections = Detections(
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
    return DetectionOutput(detections)
