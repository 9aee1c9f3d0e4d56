"""Pooling regions of interest, for Fast R-CNN and its descendants."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_images, require_positive
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor

# Dragon's layer has no field for the samples along each side of a bin.
_SAMPLING_RATIO = 2


def _any_regions(shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Only the number of regions counts until the first pass."""
    images, regions = shapes
    return [images, (regions[0] if regions else 1, 5)]


def _grid(ctx: LayerContext, x: Tensor) -> tuple[tuple[int, int], float]:
    require_images(ctx, x)
    require_positive(ctx, "roi_pooling_param", "pooled_h", "pooled_w", "spatial_scale")
    p = ctx.proto.roi_pooling_param
    return (p.pooled_h, p.pooled_w), p.spatial_scale


@layer("ROIPooling", bottoms=2, tops=1, constants=[1], first_shapes=_any_regions)
def roi_pooling(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    return ops.roi_pool(x, rois, *_grid(ctx, x))


@layer("ROIAlign", bottoms=2, tops=1, constants=[1], first_shapes=_any_regions)
def roi_align(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    return ops.roi_align(x, rois, *_grid(ctx, x), _SAMPLING_RATIO)


@layer("PSROIPooling", bottoms=2, tops=1, constants=[1], first_shapes=_any_regions)
def psroi_pooling(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    require_images(ctx, x)
    require_positive(ctx, "psroi_pooling_param", "output_dim", "group_size", "spatial_scale")
    p = ctx.proto.psroi_pooling_param
    message = f"{p.output_dim} outputs in {p.group_size}x{p.group_size} bins do not fit shape {{}}"
    fix = "give the bottom output_dim * group_size ** 2 channels"
    require_equal(x.shape[1], p.output_dim * p.group_size**2, message, x.shape, fix=fix)
    return ops.psroi_pool(x, rois, p.group_size, p.spatial_scale)
