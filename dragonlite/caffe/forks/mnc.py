"""Multi-task network cascades (daijifeng001/caffe-mnc), which segment instances."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.catalog.loss import shaped_like, sigmoid_cross_entropy_loss
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import halves, joined
from dragonlite.caffe.forks.checks import require_images, require_positive, require_shape
from dragonlite.caffe.forks.gradients import valued_as
from dragonlite.caffe.forks.rcnn.regions import any_regions, grid_samples, one_row_per_region
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import replaced
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import arange, full
from dragonlite.ops.roi import regions_of


@layer("ROIWarping", bottoms=2, tops=1, first_shapes=any_regions)
def roi_warping(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    """Each region resampled bilinearly to a fixed size, after its corners are rounded.

    The regions get the gradient that they would have without that rounding.
    """
    block, p = "roi_warping_param", ctx.proto.roi_warping_param
    require_images(ctx, x)
    require_positive(ctx, block, "pooled_h", "pooled_w", "spatial_scale")
    images, _ = regions_of(x, rois, p.spatial_scale)
    exact = rois.reshape((rois.shape[0], 5))[:, 1:] * p.spatial_scale
    first, last = halves(valued_as(ops.sign(exact) * ops.floor(ops.abs(exact) + 0.5), exact))
    bins = p.pooled_h, p.pooled_w
    return grid_samples(x, images, joined([first, ops.maximum(last, first)]), bins, bins)


@layer("MaskResize", bottoms=1, tops=1)
def mask_resize(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.mask_resize_param
    require_images(ctx, x)
    require_positive(ctx, "mask_resize_param", "output_height", "output_width")
    images, size = arange(x.shape[0]), (p.output_height, p.output_width)
    whole = ops.stack([full(side, x.shape[:1], FLOAT32) for side in (0, 0, *x.shape[:1:-1])], 1)
    return grid_samples(x, images, whole, size, size)


@layer("MaskPooling", bottoms=2, tops=1, first_shapes=one_row_per_region)
def mask_pooling(ctx: LayerContext, x: Tensor, masks: Tensor) -> Tensor:
    require_images(ctx, x)
    return x * require_shape(
        masks, replaced(x.shape, 1, 1), "the masks", "give one for each region"
    )


@layer("SigmoidCrossEntropyLoss", bottoms=(2, 3), tops=1, loss=True, constants=[1, 2])
def weighted_cross_entropy(
    ctx: LayerContext, logits: Tensor, truth: Tensor, weights: Tensor | None = None
) -> Tensor:
    """SigmoidCrossEntropyLoss. With a third bottom of weights, it is the weighted mean."""
    if weights is None:
        return sigmoid_cross_entropy_loss(ctx, logits, truth)
    losses = ops.sigmoid_cross_entropy(logits, shaped_like(logits, truth), reduction="none")
    total = weights.sum()
    return (losses * shaped_like(logits, weights)).sum() / ops.where(total > 0, total, 1)
