"""R-FCN (daijifeng001/caffe-rfcn), with py-R-FCN's layers for mining hard examples."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.catalog.loss import normalized, softmax_losses
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import smooth_l1
from dragonlite.caffe.forks.checks import (
    require_channels,
    require_images,
    require_positive,
    require_shape,
)
from dragonlite.caffe.forks.rcnn.loss import weighted_errors
from dragonlite.caffe.forks.rcnn.regions import any_regions, one_row_per_region
from dragonlite.core.dtypes import BOOL
from dragonlite.core.sizes import replaced
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import arange, full


@layer("PSROIPooling", bottoms=2, tops=1, constants=[1], first_shapes=any_regions)
def psroi_pooling(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    require_images(ctx, x)
    require_positive(ctx, "psroi_pooling_param", "output_dim", "group_size", "spatial_scale")
    p = ctx.proto.psroi_pooling_param
    message = f"{p.output_dim} outputs in {p.group_size}x{p.group_size} bins do not fit shape {{}}"
    fix = "give the bottom output_dim * group_size ** 2 channels"
    require_equal(x.shape[1], p.output_dim * p.group_size**2, message, x.shape, fix=fix)
    return ops.psroi_pool(x, rois, p.group_size, p.spatial_scale)


@layer("SoftmaxWithLossOHEM", bottoms=2, tops=(1, 3), loss=True, constants=[1], softmax=True)
def softmax_with_loss_ohem(ctx: LayerContext, scores: Tensor, truth: Tensor) -> list[Tensor]:
    """The loss, the probabilities, and each prediction's own loss."""
    return softmax_losses(ctx, scores, truth)[: ctx.top_count]


@layer("SmoothL1LossOHEM", bottoms=(2, 3), tops=(1, 2), loss=True, constants=[2])
def smooth_l1_loss_ohem(ctx: LayerContext, x: Tensor, *others: Tensor) -> list[Tensor]:
    """The loss, and its sum over each place's channels. A third bottom weights the errors."""
    require_channels(ctx, x)
    errors, _ = weighted_errors(x, others)
    losses = smooth_l1(errors).sum(1, keepdims=True)
    loss = normalized(ctx, losses.sum(), full(True, losses.shape, BOOL), x.shape[0])
    each = ops.stop_gradient(losses).reshape(losses.shape + (1,) * (4 - x.ndim))
    return [loss, each][: ctx.top_count]


@layer(
    "BoxAnnotatorOHEM",
    4,
    2,
    constants=range(4),
    discontinuous=True,
    first_shapes=one_row_per_region,
)
def box_annotator_ohem(
    ctx: LayerContext, rois: Tensor, losses: Tensor, labels: Tensor, weights: Tensor
) -> list[Tensor]:
    """The labels and the offsets' weights of each image's hardest regions. Others are ignored."""
    p = ctx.proto.box_annotator_ohem_param
    fix = "give regions, and each one's loss, label and weights"
    require_positive(ctx, "box_annotator_ohem_param", "roi_per_img")
    rois, weights = (x.reshape(x.shape + (1,) * (4 - x.ndim)) for x in (rois, weights))
    shape = replaced(rois.shape, 1, 1)
    labels, losses = (
        require_shape(x, shape, "the labels or losses", fix) for x in (labels, losses)
    )
    images, losses, order = rois[:, 0].reshape((-1,)), losses.reshape((-1,)), arange(labels.size)
    harder = (losses > losses[:, None]) | (
        ops.equal(losses, losses[:, None]) & (order < order[:, None])
    )
    kept = ((harder & ops.equal(images, images[:, None])).sum(1) < p.roi_per_img).reshape(shape)
    weights = require_shape(weights, replaced(shape, 1, weights.shape[1]), "the weights", fix)
    return [ops.where(kept, labels, p.ignore_label), ops.where(kept, weights, 0)]
