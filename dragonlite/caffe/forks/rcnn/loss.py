"""Fast R-CNN's smooth L1 loss."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import smooth_l1
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.core.sizes import larger, product
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full


def total_of(ctx: LayerContext, losses: Tensor, objects: Tensor | None = None) -> Tensor:
    """The sum of `losses`, divided as `loss_param.normalization` says.

    VALID, the default, divides by the number of `objects`, or without them by the batch size.
    """
    p = ctx.proto.loss_param
    mode = p.normalization
    if p.HasField("normalize"):
        mode = p.BATCH_SIZE if not p.normalize else p.FULL if objects is None else p.VALID
    if mode == p.VALID and objects is not None:
        return losses.sum() / ops.maximum(objects.sum(), 1)
    if mode == p.PRE_FIXED:
        return losses.sum() / max(float(p.pre_fixed_normalizer), 1)
    count = {p.FULL: losses.size, p.NONE: 1}.get(mode, product(losses.shape[:1]))
    return losses.sum() / larger(count, 1)


def weighted_errors(x: Tensor, others: tuple[Tensor, ...]) -> tuple[Tensor, list[Tensor]]:
    """`(x - targets) * weights`, and the bottoms after those two, all in the shape of `x`.

    `others` are the bottoms after `x`. It may stop before the weights, or before the targets.
    """
    for other in others:
        message = "its bottoms have shapes {} and {}, which differ in count"
        fix = "give a target, and any weights, for each output"
        require_equal(x.size, other.size, message, x.shape, other.shape, fix=fix)
    targets, *weights = [other.reshape(x.shape) for other in others] or [full(0, x.shape, x.dtype)]
    return (x - targets) * weights[0] if weights else x - targets, weights[1:]


@layer("SmoothL1Loss", bottoms=(2, 4), tops=1, loss=True, constants=[2, 3])
def smooth_l1_loss(ctx: LayerContext, x: Tensor, *others: Tensor) -> Tensor:
    """The smooth L1 loss. After the targets may come weights for errors, then for losses."""
    require_positive(ctx, "smooth_l1_loss_param", "sigma")
    errors, loss_weights = weighted_errors(x, others)
    beta = 1 / ctx.proto.smooth_l1_loss_param.sigma**2
    losses = smooth_l1(errors, beta)
    return total_of(ctx, losses * loss_weights[0] if loss_weights else losses)
