"""PSPNet (hszhao/PSPNet), whose other layers are DeepLab's."""

from __future__ import annotations

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.batch_norm import by_averages, by_batch, scale_and_shift
from dragonlite.caffe.forks.checks import require_channels
from dragonlite.graph.tensor import Tensor


@layer("BN", bottoms=1, tops=1, batch_norm=True, gains_only=True)
def bn(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    p, shape = ctx.proto.bn_param, (1, x.shape[1], 1, 1)
    scale = ctx.add_blob(shape, p.slope_filler, gradient=not p.frozen)
    shift = ctx.add_blob(shape, p.bias_filler, gradient=not p.frozen)
    mean = ctx.add_blob(shape, gradient=False)
    variance = ctx.add_blob(shape, value=float(p.frozen), gradient=False)
    if p.frozen or ctx.uses_stored_statistics(None):
        return scale_and_shift(by_averages(x, mean, variance, p.eps), scale, shift)
    return scale_and_shift(by_batch(ctx, x, mean, variance, p.eps, p.momentum), scale, shift)
