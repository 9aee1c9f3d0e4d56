"""Intel's calibrated 8-bit layers, its BatchNorm over parts of a batch, and its YOLO."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.convolution import convolution
from dragonlite.caffe.catalog.dense import inner_product
from dragonlite.caffe.catalog.norm import batch_norm
from dragonlite.caffe.catalog.shape import concat
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import (
    require_choice,
    require_images,
    require_positive,
    require_rows,
)
from dragonlite.caffe.forks.yolo import training
from dragonlite.caffe.forks.yolo.training import region_anchors, region_diffs, ssd_truths
from dragonlite.caffe.forks.yolov2 import grid_evaluation
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.core.memory import Array
from dragonlite.core.quantization import WEIGHT_ZERO, Grid
from dragonlite.graph.quantizing import quantized, sites_in
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.proto import Message

_BLOCK = "quantization_param"


def _in_8_bits(
    ctx: LayerContext, tops: Sequence[Tensor], bottoms: Sequence[Tensor]
) -> list[Tensor]:
    """The tops, from bottoms that are rounded by the file's scale. Training stays in float.

    They run on DragonLite's own int8 kernels, which round the weights of each output as Intel's
    calibration does. A top is rounded where the next such layer reads it.
    """
    p = ctx.proto.quantization_param
    if ctx.training or not ctx.proto.HasField(_BLOCK):
        return list(tops)
    for name in ("bw_layer_in", "bw_params"):
        require_choice(ctx, _BLOCK, name, 8)
    require_positive(ctx, _BLOCK, "scale_in")
    if not (scales := [*p.scale_in, *(2.0**bits for bits in p.fl_layer_in)]):
        raise ctx.error(
            "it has no scale_in", _BLOCK, "calibrate the net again, or remove the block"
        )
    grid = Grid(1.0 if p.force_u8_input else 1 / scales[0], WEIGHT_ZERO * p.is_negative_input)
    sites = sites_in(ancestors(tops, set(bottoms)))
    return quantized(tops, {x: grid for x in sites if x.has_weights}, set(bottoms))


@layer("Convolution", bottoms=(1, None), tops=(1, None), optional_bias=True)
def calibrated_convolution(ctx: LayerContext, *xs: Tensor) -> list[Tensor]:
    return _in_8_bits(ctx, convolution(ctx, *xs), xs)


@layer("InnerProduct", bottoms=1, tops=1, optional_bias=True)
def calibrated_inner_product(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    return _in_8_bits(ctx, [inner_product(ctx, x)], [x])


@layer("BatchNorm", bottoms=1, tops=1, batch_norm=True, gains_only=True)
def batch_norm_in_parts(ctx: LayerContext, x: Tensor) -> Tensor:
    """BatchNorm with statistics for each `stats_batch_size` samples of the batch.

    If that does not divide the batch, the whole batch is one part.
    """
    p = ctx.proto.batch_norm_param
    stored = ctx.uses_stored_statistics(
        p.use_global_stats if p.HasField("use_global_stats") else None
    )
    each = 0 if stored else p.stats_batch_size
    (first,) = ctx.first_sizes(x.shape[:1] or (0,))
    if not each or first <= each or first % each:
        return batch_norm(ctx, x)
    message = f"a batch of {{}} is not the {first} that stats_batch_size was applied to"
    require_equal(x.shape[0], first, message, x.shape[0], fix="build the net for that batch size")
    return batch_norm(ctx, x, parts=first // each)


def amend(definition: NetDefinition, net: Message) -> None:
    """Hand `bn_stats_batch_size` on to each BatchNorm."""
    for proto in (spec.proto for spec in definition.layers if net.bn_stats_batch_size):
        if proto.type == "BatchNorm" and not proto.fork:
            proto.fork, proto.batch_norm_param.stats_batch_size = "intel", net.bn_stats_batch_size


def _any_rows(shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The bottoms' shapes for the first build, when the labels' may be a placeholder."""
    return [shapes[0], (1, 1, 1, 8)]


@layer("RegionLoss", 2, 1, loss=True, constants=[1], first_shapes=_any_rows)
def region_loss(ctx: LayerContext, x: Tensor, labels: Tensor) -> Tensor:
    classes, anchors = ctx.proto.region_loss_param.num_class, region_anchors(ctx)
    grid = training.Grid(x, anchors, ssd_truths(labels, x.shape[0], classes), classes)
    miss = 1 - grid.objectness
    diffs = region_diffs(ctx, grid, anchors, lambda: -2 * miss * miss * miss, lambda: 1.0)
    return grid.loss((diffs * diffs).sum(), diffs)


def _numbered_from_0(labels: Array) -> Array:
    require_rows(labels.shape, 8, "labels")
    return np.asarray(labels.reshape(-1, 8) - np.eye(8)[1])


@layer("EvalDetection", (2, 3), 1, kind="operator", constants=range(3))
def eval_detection(ctx: LayerContext) -> LayerOp:
    return grid_evaluation(ctx, _numbered_from_0)


@layer("Concat", bottoms=(1, None), tops=1)
def flattening_concat(ctx: LayerContext, *xs: Tensor) -> Tensor:
    """Concat. With `per_fla_fuse`, it also does SSD's Permute and Flatten of each bottom."""
    if ctx.proto.concat_param.per_fla_fuse and ctx.proto.concat_param.axis == 1:
        require_images(ctx, *xs)
        xs = tuple(ops.flatten(x.transpose((0, 2, 3, 1)), 1) for x in xs)
    return concat(ctx, *xs)
