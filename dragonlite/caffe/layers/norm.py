"""Normalisation layers."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.layers.context import LayerContext
from dragonlite.caffe.layers.registry import layer
from dragonlite.graph.sizes import larger, product
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, full
from dragonlite.ops.norm import standardize


@layer("BatchNorm", bottoms=1, tops=1)
def batch_norm(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.batch_norm_param
    shape = x.shape
    if x.ndim < 2:
        x = x.reshape((x.size, 1))
    # Sums of the batches' statistics, and the weight of those sums.
    means, variances = (ctx.add_blob((x.shape[1],), gradient=False) for _ in range(2))
    weight = ctx.add_blob((1,), gradient=False)

    if p.use_global_stats if p.HasField("use_global_stats") else not ctx.training:
        share = ops.where(ops.equal(weight, 0), 0, 1 / weight)
        scale = 1 / ops.sqrt(variances * share + p.eps)
        return ((x - along(means * share, 1, x.ndim)) * along(scale, 1, x.ndim)).reshape(shape)

    axes = (0, *range(2, x.ndim))
    y, mean, variance = standardize(x, axes, p.eps)
    count = product(x.shape[axis] for axis in axes)
    unbiased = variance * (full(count, variance.shape, x.dtype) / larger(count - 1, 1))
    keep = p.moving_average_fraction
    ctx.update(means, means * keep + mean.reshape(means.shape))
    ctx.update(variances, variances * keep + unbiased.reshape(variances.shape))
    ctx.update(weight, weight * keep + 1)
    return y.reshape(shape)
