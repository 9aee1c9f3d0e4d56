"""Pooling regions of interest."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_images, require_positive
from dragonlite.core.sizes import Shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import arange, full
from dragonlite.ops.sampling import bilinear_at


def any_regions(shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The bottoms' shapes for the first build, when the regions' may be a placeholder."""
    images, regions = shapes
    return [images, (regions[0] if regions else 1, 5)]


def one_row_per_region(shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The bottoms' shapes for the first build, all with as many rows as the first bottom.

    Until the first pass, the Python layers that make them declare arbitrary counts.
    """
    return [shapes[0], *(shapes[0][:1] + shape[1:] for shape in shapes[1:])]


def bins_of(ctx: LayerContext, x: Tensor) -> tuple[tuple[int, int], float]:
    """The (height, width) in bins and the spatial scale, from `roi_pooling_param`."""
    require_images(ctx, x)
    require_positive(ctx, "roi_pooling_param", "pooled_h", "pooled_w", "spatial_scale")
    p = ctx.proto.roi_pooling_param
    return (p.pooled_h, p.pooled_w), p.spatial_scale


@layer("ROIPooling", bottoms=2, tops=1, constants=[1], first_shapes=any_regions)
def roi_pooling(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    return ops.roi_pool(x, rois, *bins_of(ctx, x))


def grid_samples(x: Tensor, images: Tensor, corners: Tensor, steps: Shape, points: Shape) -> Tensor:
    """Bilinear samples of each region, on a grid of `points` that starts at its first corner.

    The grid's spacing is the region's size over `steps`. A point more than half a pixel outside the
    image gives 0.
    """
    places, inside = [], []
    for side in (0, 1):
        start, end = corners[:, side, None], corners[:, side + 2, None]
        last = full(x.shape[3 - side] - 1, (), x.dtype)
        place = start + arange(points[1 - side]) * ((end - start) / steps[1 - side])
        place = place[:, None] if side == 0 else place[:, :, None]
        inside.append((place >= -0.5) & (place <= last + 0.5))
        places.append(ops.clip(place, 0, last))
    return ops.where(
        (inside[0] & inside[1])[:, None], bilinear_at(x, places[0], places[1], images), 0
    )
