"""caffe-yolov3 (ChenYingpeng/caffe-yolov3), which runs converted Darknet models."""

from __future__ import annotations

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.pooling import pooling
from dragonlite.caffe.catalog.window import window_setting
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.graph.tensor import Tensor


@layer("Mish", bottoms=1, tops=1)
def mish(ctx: LayerContext, x: Tensor) -> Tensor:
    return x * ops.tanh(ops.softplus(x))


@layer("Pooling", bottoms=1, tops=1)
def darknet_pooling(ctx: LayerContext, x: Tensor) -> Tensor:
    """Pooling, with Darknet's size for the top of a max pooling.

    That has one more row and column where the kernel and the stride differ by an odd number.
    """
    p = ctx.proto.pooling_param
    if p.global_pooling or p.pool != p.MAX or x.ndim != 4:
        return pooling(ctx, x)[0]
    kernel, stride = (
        window_setting(ctx, "pooling_param", name, 2) for name in ("kernel_size", "stride")
    )
    more = [(0, step * ((size - step) % 2)) for size, step in zip(kernel, stride, strict=True)]
    padded = ops.pad(x, [(0, 0), (0, 0), *more], value=float(np.finfo(np.float32).min))
    return pooling(ctx, padded)[0]
