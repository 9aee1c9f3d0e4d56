"""NVIDIA's BatchNorm, which has its own scale and shift, and DetectNet's L1Loss."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.catalog.loss import shaped_like
from dragonlite.caffe.catalog.norm import batch_norm
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.batch_norm import by_averages, by_batch, filler_of, scale_and_shift
from dragonlite.caffe.forks.checks import require_channels
from dragonlite.graph.tensor import Tensor
from dragonlite.proto import Message

_LEAST_EPS = 1e-5
# For so many passes, the averages are simply the last batch's statistics.
_WARM_UP = 2


def has_scale_and_bias(p: Message) -> bool:
    """Whether a `batch_norm_param` asks for NVIDIA's five blobs."""
    return bool(p.scale_bias or p.HasField("scale_filler") or p.HasField("bias_filler"))


@layer("BatchNorm", bottoms=1, tops=1, batch_norm=True, gains_only=True)
def scaled_batch_norm(ctx: LayerContext, x: Tensor) -> Tensor:
    if not has_scale_and_bias(ctx.proto.batch_norm_param):
        return batch_norm(ctx, x)
    require_channels(ctx, x)
    p, shape = ctx.proto.batch_norm_param, (x.shape[1],)
    mean, variance = (ctx.add_blob(shape, gradient=False) for _ in range(2))
    ctx.add_blob((1,), value=1, gradient=False)  # BVLC's weight of the sums; unused here
    scale = ctx.add_blob(shape, filler_of(p, "scale_filler"), value=1)
    shift = ctx.add_blob(shape, p.bias_filler)
    eps = max(p.eps, _LEAST_EPS)
    if ctx.uses_stored_statistics(p.use_global_stats or None):  # the fork never learns in TEST
        return scale_and_shift(by_averages(x, mean, variance, eps), scale, shift)
    passes = ctx.carried((1,))
    ctx.update(passes, ops.minimum(passes + 1, _WARM_UP))
    keep = (passes >= _WARM_UP).astype(x.dtype) * p.moving_average_fraction
    return scale_and_shift(by_batch(ctx, x, mean, variance, eps, keep), scale, shift)


@layer("L1Loss", bottoms=2, tops=1, loss=True)
def l1_loss(ctx: LayerContext, a: Tensor, b: Tensor) -> Tensor:
    return ops.abs(a - shaped_like(a, b)).sum() / a.shape[0]
