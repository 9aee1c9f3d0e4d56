"""Layers that sum or rank along axes."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.core.sizes import product
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.tensor import Tensor


@layer("Reduction", bottoms=1, tops=1)
def reduction(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.reduction_param
    axes = range(normalize_axis(p.axis, x.ndim), x.ndim)
    if p.operation == p.ASUM:
        x = ops.abs(x)
    elif p.operation == p.SUMSQ:
        x = x * x
    coeff: float = p.coeff
    return (x.mean(axes) if p.operation == p.MEAN else x.sum(axes)) * coeff


@layer("ArgMax", bottoms=1, tops=1, discontinuous=True)
def arg_max(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.argmax_param
    if not p.top_k:
        raise ctx.error("top_k is 0", "argmax_param.top_k", "make it 1 or more")
    if p.HasField("axis"):
        values, indices = ops.top_k(x, p.top_k, p.axis, last_wins=True)
        return values if p.out_max_val else indices.astype(x.dtype)
    rows = x.reshape((product(x.shape[:1]), 1, product(x.shape[1:])))
    values, indices = ops.top_k(rows, p.top_k, last_wins=True)
    y = ops.concat([indices, values], 1) if p.out_max_val else indices.astype(x.dtype)
    return y.reshape(y.shape + (1,) * (x.ndim - 3))
