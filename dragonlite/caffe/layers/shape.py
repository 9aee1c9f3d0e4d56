"""Layers that only move elements."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.layers.context import LayerContext
from dragonlite.caffe.layers.registry import layer
from dragonlite.graph.tensor import Tensor


@layer("Split", bottoms=1, tops=(1, None))
def split(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    return [x] * ctx.top_count


@layer("Flatten", bottoms=1, tops=1)
def flatten(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.flatten_param
    return ops.flatten(x, p.axis, p.end_axis)


@layer("Concat", bottoms=(1, None), tops=1)
def concat(ctx: LayerContext, *xs: Tensor) -> Tensor:
    p = ctx.proto.concat_param
    if p.HasField("axis") and p.HasField("concat_dim"):
        raise ctx.error("it has both axis and concat_dim", "concat_param.concat_dim", "keep axis")
    return ops.concat(xs, p.concat_dim if p.HasField("concat_dim") else p.axis)
