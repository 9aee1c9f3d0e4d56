"""Pooling, in windows and in pyramids."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.catalog.window import window_setting
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.graph.tensor import Tensor
from dragonlite.ops import pool
from dragonlite.ops.random import substream
from dragonlite.proto import Message

# A taller pyramid has more bins than an int32 can number.
_MAX_PYRAMID_HEIGHT = 16


def _require_images(ctx: LayerContext, x: Tensor) -> None:
    if x.ndim < 3:
        message = f"it needs a bottom of (batch, channels, height, width), but that has {x.shape}"
        raise ctx.error(message, "bottom", "reshape the bottom to 3 or more axes")


def pooled(
    ctx: LayerContext, p: Message, x: Tensor, geometry: pool.Geometry, level: int = 0
) -> Tensor:
    if p.pool == p.MAX:
        return pool.max_pool_with_index(x, geometry)[0]
    if p.pool == p.AVE:
        return pool.averaged(x, geometry)
    if ctx.training:
        return pool.sampled_pool(x, geometry, substream(ctx.random_stream(), level))
    return pool.expected_pool(x, geometry)


@layer("Pooling", bottoms=1, tops=(1, 2))
def pooling(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    block, rank = "pooling_param", x.ndim - 2
    p = ctx.proto.pooling_param
    _require_images(ctx, x)
    stride, pad = (window_setting(ctx, block, name, rank) for name in ("stride", "pad"))
    kernel = None if p.global_pooling else window_setting(ctx, block, "kernel_size", rank)
    sized = any(p.HasField(name) for name in ("kernel_size", "kernel_h", "kernel_w"))
    if p.global_pooling and (sized or any(pad) or max(stride) > 1):
        message = "global pooling has no kernel size, padding or stride"
        raise ctx.error(message, f"{block}.global_pooling", "remove them, or global_pooling")
    ceil_mode = p.ceil_mode if p.HasField("ceil_mode") else p.round_mode == p.CEIL
    if p.HasField("round_mode") and ceil_mode != (p.round_mode == p.CEIL):
        raise ctx.error("ceil_mode and round_mode disagree", f"{block}.ceil_mode", "keep one")
    geometry = pool.pool_geometry(x, kernel, stride, pad, ceil_mode)
    if ctx.top_count == 1:
        return [pooled(ctx, p, x, geometry)]
    if p.pool != p.MAX:
        raise ctx.error("only MAX pooling has a second top, its mask", "top", "remove that top")
    y, index = pool.max_pool_with_index(x, geometry)
    return [y, index.astype(x.dtype)]


@layer("SPP", bottoms=1, tops=1)
def spp(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.spp_param
    _require_images(ctx, x)
    if not 1 <= p.pyramid_height <= _MAX_PYRAMID_HEIGHT:
        message, fix = f"pyramid_height is {p.pyramid_height}", f"use 1 to {_MAX_PYRAMID_HEIGHT}"
        raise ctx.error(message, "spp_param.pyramid_height", fix)
    levels = [
        pooled(ctx, p, x, pool.pyramid_geometry(x, 2**level), level)
        for level in range(p.pyramid_height)
    ]
    # Caffe flattens the levels only if there are several to join.
    return ops.concat([ops.flatten(y) for y in levels], 1) if levels[1:] else levels[0]
