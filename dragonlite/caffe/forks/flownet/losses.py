"""FlowNet's losses. An error that is NaN counts as 0."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.catalog.loss import shaped_like
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_images
from dragonlite.caffe.forks.gradients import passes_so_far
from dragonlite.core.dtypes import FLOAT32
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import sqrt_flat_at_zero
from dragonlite.ops.array import full
from dragonlite.proto import Message


def _errors(
    ctx: LayerContext, p: Message, x: Tensor, truth: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The errors, and what to divide their total loss by."""
    require_images(ctx, x)
    errors = x if truth is None else x - shaped_like(x, truth)
    known = ops.equal(errors, errors)
    entries = ops.maximum(known.astype(FLOAT32).sum(), 1) / x.shape[1]
    count = entries if p.normalize_by_num_entries else full(x.shape[0], (), FLOAT32)
    return ops.where(known, errors, 0), count


def _across_channels(p: Message, x: Tensor) -> Tensor:
    return x.mean(1) if p.l2_prescale_by_channels else x.sum(1)


@layer("L1Loss", bottoms=(1, 2), tops=1, loss=True)
def l1_loss(ctx: LayerContext, x: Tensor, truth: Tensor | None = None) -> Tensor:
    p = ctx.proto.l1_loss_param
    errors, count = _errors(ctx, p, x, truth)
    if not p.l2_per_location:
        return ops.where(ops.abs(errors) < p.plateau, 0, ops.abs(errors)).sum() / count
    squares = _across_channels(p, errors * errors)
    return (
        sqrt_flat_at_zero(ops.where(squares < p.plateau**2, 0, squares) + p.epsilon).sum() / count
    )


@layer("LpqLoss", bottoms=(1, 2), tops=1, loss=True)
def lpq_loss(ctx: LayerContext, x: Tensor, truth: Tensor | None = None) -> Tensor:
    p = ctx.proto.lpq_loss_param
    starts = list(p.pq_episode_starts_at_iter) or [0]
    if not len(starts) == len(p.p) == len(p.q) or starts[0] or starts != sorted(set(starts)):
        fix = "give a p and a q for each pq_episode_starts_at_iter, which rise from 0"
        raise ctx.error("its episodes are incomplete", "lpq_loss_param", fix)
    errors, count = _errors(ctx, p, x, truth)
    inner, outer = p.p[0], p.q[0]
    if starts[1:]:
        passes = passes_so_far(ctx)
        for start, later_p, later_q in zip(starts[1:], p.p[1:], p.q[1:], strict=True):
            inner = ops.where(passes >= start, later_p, inner)
            outer = ops.where(passes >= start, later_q, outer)
    sums = _across_channels(p, ops.pow(ops.abs(errors) + p.p_epsilon, inner))
    return ops.pow(sums + p.q_epsilon, outer).sum() / count
