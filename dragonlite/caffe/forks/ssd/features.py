"""The layers that prepare features for SSD's heads."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.batch_norm import filler_of
from dragonlite.caffe.forks.checks import require_channels
from dragonlite.caffe.forks.gradients import valued_as
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along
from dragonlite.proto import Message


@layer("Permute", bottoms=1, tops=1)
def permute(ctx: LayerContext, x: Tensor) -> Tensor:
    order = list(ctx.proto.permute_param.order)
    if len(set(order)) < len(order) or max(order, default=-1) >= x.ndim:
        message = f"order {order} does not fit a bottom with {x.ndim} axes"
        raise ctx.error(message, "permute_param.order", "name each axis once at most, from 0")
    return x.transpose(order + [axis for axis in range(x.ndim) if axis not in order])


def scale_and_axes(ctx: LayerContext, x: Tensor, p: Message) -> tuple[Tensor, tuple[int, ...]]:
    """Normalize's parameter, laid along the channels, and the axes that its norm is over."""
    require_channels(ctx, x)
    filler = filler_of(p, "scale_filler")
    scale = ctx.add_blob(() if p.channel_shared else (x.shape[1],), filler, value=1)
    return along(scale, 1, x.ndim), tuple(range(1, x.ndim)) if p.across_spatial else (1,)


def normalized_and_scaled(ctx: LayerContext, x: Tensor, p: Message) -> Tensor:
    scale, axes = scale_and_axes(ctx, x, p)
    return ops.l2_norm(x, axes, p.eps) * scale


@layer("Normalize", bottoms=1, tops=1)
def normalize(ctx: LayerContext, x: Tensor) -> Tensor:
    """SSD's L2 normalisation, with a learned scale.

    The bottom's diff is the fork's, which is the true gradient only if all scales are equal: the
    fork applies the scale after the gradient of the norm, where it belongs before.
    """
    p = ctx.proto.norm_param
    scale, axes = scale_and_axes(ctx, x, p)
    unit = ops.l2_norm(valued_as(x, x * ops.stop_gradient(scale)), axes, p.eps)
    scaled = ops.stop_gradient(unit) * scale
    return valued_as(scaled, scaled + unit)
