"""Normalisation layers."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.core.sizes import larger, product
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, full
from dragonlite.ops.norm import standardize


@layer("BatchNorm", bottoms=1, tops=1, batch_norm=True, gains_only=True)
def batch_norm(ctx: LayerContext, x: Tensor, parts: int = 1) -> Tensor:
    """BatchNorm. Intel's fork cuts the batch into `parts`, and normalises each by itself."""
    p = ctx.proto.batch_norm_param
    shape = x.shape
    if x.ndim < 2:
        x = x.reshape((x.size, 1))
    # Sums of the batches' statistics, and the weight of those sums.
    means, variances = (ctx.add_blob((x.shape[1],), gradient=False) for _ in range(2))
    weight = ctx.add_blob((1,), gradient=False)

    if ctx.uses_stored_statistics(p.use_global_stats if p.HasField("use_global_stats") else None):
        share = ops.where(ops.equal(weight, 0), 0, 1 / weight)
        scale = 1 / ops.sqrt(variances * share + p.eps)
        return ((x - along(means * share, 1, x.ndim)) * along(scale, 1, x.ndim)).reshape(shape)

    axes = (0, *range(2, x.ndim))
    if parts > 1:
        x, axes = x.reshape((parts, x.shape[0] // parts, *x.shape[1:])), tuple(a + 1 for a in axes)
    y, mean, variance = standardize(x, axes, p.eps)
    count = product(x.shape[axis] for axis in axes)
    if parts > 1:
        mean, variance = mean.mean(0), variance.mean(0)
    unbiased = variance * (full(count, variance.shape, x.dtype) / larger(count - 1, 1))
    keep = p.moving_average_fraction
    ctx.update(means, means * keep + mean.reshape(means.shape))
    ctx.update(variances, variances * keep + unbiased.reshape(variances.shape))
    ctx.update(weight, weight * keep + 1)
    return y.reshape(shape)


@layer("LRN", bottoms=1, tops=1)
def lrn(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.lrn_param
    if p.local_size % 2 == 0:
        raise ctx.error(f"local_size is {p.local_size}", "lrn_param.local_size", "make it odd")
    within = p.norm_region == p.WITHIN_CHANNEL  # there, Caffe ignores k
    return ops.lrn(x, p.local_size, p.alpha, p.beta, 1.0 if within else p.k, within)


@layer("MVN", bottoms=1, tops=1)
def mvn(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.mvn_param
    x = x.reshape(x.shape + (1,) * (4 - x.ndim))  # Caffe's top has at least 4 axes
    axes = tuple(range(1 if p.across_channels else 2, x.ndim))
    return ops.mvn(x, axes, p.eps) if p.normalize_variance else x - x.mean(axes, keepdims=True)
