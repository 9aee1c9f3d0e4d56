"""Layers that only move elements."""

from __future__ import annotations

import itertools

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.core.sizes import Dim, replaced
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.views import Slice
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor


@layer("Split", bottoms=1, tops=(1, None), aliases_bottom=True)
def split(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    return [x] * ctx.top_count


@layer("Flatten", bottoms=1, tops=1)
def flatten(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.flatten_param
    return ops.flatten(x, p.axis, p.end_axis)


def _axis(ctx: LayerContext, block: str, old_name: str) -> int:
    p = getattr(ctx.proto, block)
    if p.HasField("axis") and p.HasField(old_name):
        raise ctx.error(f"it has both axis and {old_name}", f"{block}.{old_name}", "keep axis")
    return int(getattr(p, old_name) if p.HasField(old_name) else p.axis)


@layer("Concat", bottoms=(1, None), tops=1)
def concat(ctx: LayerContext, *xs: Tensor) -> Tensor:
    return ops.concat(xs, _axis(ctx, "concat_param", "concat_dim"))


@layer("Slice", bottoms=1, tops=(1, None))
def slice_layer(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    points, field = list(ctx.proto.slice_param.slice_point), "slice_param.slice_point"
    if points and len(points) != ctx.top_count - 1:
        message = f"it has {len(points)} slice_point for {ctx.top_count} tops"
        raise ctx.error(message, field, "give one fewer than there are tops, or none")
    if any(a >= b for a, b in itertools.pairwise([0, *points])):
        raise ctx.error(f"slice_point {points} leaves a top empty", field, "make them rise from 1")
    return ops.split(x, points or ctx.top_count, _axis(ctx, "slice_param", "slice_dim"))


@layer("Reshape", bottoms=1, tops=1)
def reshape(ctx: LayerContext, x: Tensor) -> Tensor:
    p, field = ctx.proto.reshape_param, "reshape_param.shape"
    start = p.axis if p.axis >= 0 else x.ndim + 1 + p.axis  # -1 is after the last axis
    stop = x.ndim if p.num_axes == -1 else start + p.num_axes
    if not 0 <= start <= stop <= x.ndim:
        message = f"axis {p.axis} and num_axes {p.num_axes} do not fit a bottom with {x.ndim} axes"
        raise ctx.error(message, "reshape_param.axis", "choose axes that the bottom has")
    given = list(p.shape.dim)
    if [dim for dim in given if dim < 0] not in ([], [-1]):
        fix = "use -1 once at most, and no other negative size"
        raise ctx.error(f"shape {given} does not determine the top's", field, fix)
    if 0 in given[x.ndim - start :]:
        message = f"a 0 in shape {given} copies an axis that the bottom, with {x.ndim}, lacks"
        raise ctx.error(message, field, "give that size, or -1")
    dims: list[Dim] = [dim or x.shape[start + i] for i, dim in enumerate(given)]
    return x.reshape((*x.shape[:start], *dims, *x.shape[stop:]))


@layer("Tile", bottoms=1, tops=1)
def tile(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.tile_param
    if p.tiles < 1:
        raise ctx.error(f"tiles is {p.tiles}", "tile_param.tiles", "make it 1 or more")
    return ops.tile(x, replaced((1,) * x.ndim, normalize_axis(p.axis, x.ndim), p.tiles))


@layer("Crop", bottoms=2, tops=1)
def crop(ctx: LayerContext, x: Tensor, like: Tensor) -> Tensor:
    p = ctx.proto.crop_param
    axis = normalize_axis(p.axis, x.ndim)
    count, offsets = x.ndim - axis, tuple(p.offset) or (0,)
    if like.ndim < x.ndim:
        message = f"the first bottom has {x.ndim} axes, but the second only {like.ndim}"
        raise ctx.error(message, "bottom", "give a second bottom with as many axes")
    if len(offsets) not in (1, count):
        message = f"it has {len(offsets)} offsets for {count} axes"
        raise ctx.error(message, "crop_param.offset", "give one for all, or one for each")
    starts = (0,) * axis + offsets * (count // len(offsets))
    shape = x.shape[:axis] + like.shape[axis : x.ndim]
    for start, size, room in zip(starts, shape, x.shape, strict=True):
        message = "a crop of shape {} at {} does not fit in the first bottom, of shape {}"
        fix = "give the larger blob first, lower the offset, or pad an earlier layer"
        require_at_least(room, start + size, message, shape, starts, x.shape, fix=fix)
    return Slice(starts, shape)(x)


@layer("BatchReindex", bottoms=2, tops=1, constants=[1])
def batch_reindex(ctx: LayerContext, x: Tensor, order: Tensor) -> Tensor:
    if x.ndim < 1 or order.ndim != 1:
        message = f"its bottoms have shapes {x.shape} and {order.shape}"
        raise ctx.error(message, "bottom", "give a batch, then indices with one axis")
    check = CheckedIndices(x.shape[0], counted="items in the batch")
    return take_unchecked(x, check.whole_numbers(order), 0)


@layer("Silence", bottoms=(1, None), tops=0, silences=True)
def silence(ctx: LayerContext, *xs: Tensor) -> list[Tensor]:
    return []
