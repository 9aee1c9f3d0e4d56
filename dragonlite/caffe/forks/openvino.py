"""OpenVINO's reading of Caffe, where it differs from that of Intel's training toolbox."""

from __future__ import annotations

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.deeplab import interpolated
from dragonlite.graph.tensor import Tensor


@layer("Interp", bottoms=(1, 2), tops=1, constants=[1])
def interp(ctx: LayerContext, x: Tensor, like: Tensor | None = None) -> Tensor:
    p = ctx.proto.interp_param
    return interpolated(
        ctx, x, like, lambda size: ((size - 1) // p.shrink_factor + 1) * p.zoom_factor
    )
