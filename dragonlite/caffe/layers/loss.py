"""Losses and accuracy."""

from __future__ import annotations

import math

import numpy as np

from dragonlite import ops
from dragonlite.caffe.layers.context import LayerContext
from dragonlite.caffe.layers.registry import layer
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.sizes import larger, product
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import StraightThrough
from dragonlite.ops.loss import Labels, picked, read_labels
from dragonlite.proto import Message

# Caffe takes no probability as smaller than the least normal float32.
_LARGEST_LOSS = -math.log(np.finfo(np.float32).tiny)


def _ignored(p: Message) -> int | None:
    return int(p.ignore_label) if p.HasField("ignore_label") else None


def _normalized(
    ctx: LayerContext, total: Tensor, scores: Tensor, labels: Labels, axis: int
) -> Tensor:
    p = ctx.proto.loss_param
    mode = p.normalization
    if p.HasField("normalize") and not p.HasField("normalization"):
        mode = p.VALID if p.normalize else p.BATCH_SIZE
    if mode == p.VALID:
        return total / ops.maximum(labels.counted.sum(), 1)
    counts = {p.FULL: labels.counted.size, p.BATCH_SIZE: product(scores.shape[:axis]), p.NONE: 1}
    return total / larger(counts[mode], 1)


@layer("SoftmaxWithLoss", bottoms=2, tops=(1, 2), loss=True, constants=[1])
def softmax_with_loss(ctx: LayerContext, scores: Tensor, truth: Tensor) -> list[Tensor]:
    axis = normalize_axis(ctx.proto.softmax_param.axis, scores.ndim)
    labels = read_labels(scores, truth, axis, _ignored(ctx.proto.loss_param))
    logs = ops.log_softmax(scores, axis)
    losses = -picked(logs, labels, axis)
    capped = StraightThrough()(ops.minimum(losses, _LARGEST_LOSS), losses)
    loss = _normalized(ctx, capped.sum(), scores, labels, axis)
    return [loss, ops.stop_gradient(ops.exp(logs))][: ctx.top_count]


@layer("EuclideanLoss", bottoms=2, tops=1, loss=True)
def euclidean_loss(ctx: LayerContext, a: Tensor, b: Tensor) -> Tensor:
    message = "its bottoms have shapes {} and {}, which differ in batch size or in count"
    require_at_least(min(a.ndim, b.ndim), 1, message, a.shape, b.shape)
    for mine, theirs in ((a.shape[0], b.shape[0]), (a.size, b.size)):
        require_equal(
            mine, theirs, message, a.shape, b.shape, fix="give one target for each output"
        )
    error = a - b.reshape(a.shape)
    return (error * error).sum() / (2 * a.shape[0])


@layer("Accuracy", bottoms=2, tops=(1, 2), constants=[0, 1])
def accuracy(ctx: LayerContext, scores: Tensor, truth: Tensor) -> list[Tensor]:
    p = ctx.proto.accuracy_param
    axis = normalize_axis(p.axis, scores.ndim)
    message = f"top_k is {p.top_k}, but there are only {{}} classes"
    require_at_least(scores.shape[axis], p.top_k, message, scores.shape[axis], fix="lower top_k")
    labels = read_labels(scores, truth, axis, _ignored(p))
    # The true class counts itself, and loses its ties. With NaN it does not even do that.
    rank = (scores >= picked(scores, labels, axis)).astype(scores.dtype).sum(axis, keepdims=True)
    right = labels.counted & (rank <= p.top_k) & (rank > 0)
    others = [other for other in range(scores.ndim) if other != axis]
    overall = right.sum() / ops.maximum(labels.counted.sum(), 1)
    by_class = (right & labels.chosen).sum(others) / ops.maximum(labels.chosen.sum(others), 1)
    return [overall, by_class][: ctx.top_count]
