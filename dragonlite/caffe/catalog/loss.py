"""Losses and accuracy."""

from __future__ import annotations

import math

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.formats.weights import read_blob_file
from dragonlite.core.dtypes import BOOL, INT32
from dragonlite.core.sizes import Dim, larger, product
from dragonlite.errors import blaming
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.elementwise import StraightThrough
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import sqrt_flat_at_zero
from dragonlite.ops.array import full
from dragonlite.ops.loss import picked, read_labels
from dragonlite.proto import Message

# Caffe takes no probability as smaller than the least normal float32.
LARGEST_LOSS = -math.log(np.finfo(np.float32).tiny)
# InfogainLoss and MultinomialLogisticLoss have a higher floor.
_LEAST_PROBABILITY = 1e-20
# As in Caffe, ContrastiveLoss's gradient fades out below this distance, where direction is noise.
_SOFTENING = 1e-4


def ignored_label(p: Message) -> int | None:
    return int(p.ignore_label) if p.HasField("ignore_label") else None


def normalized(
    ctx: LayerContext, total: Tensor, counted: Tensor, batch: Dim, default: str = "VALID"
) -> Tensor:
    """A loss's `total`, divided as `loss_param.normalization` says.

    `counted` is true for each prediction whose label is not the ignored one.
    """
    p = ctx.proto.loss_param
    mode = getattr(p, default)
    if p.HasField("normalization"):
        mode = p.normalization
    elif p.HasField("normalize"):
        mode = p.VALID if p.normalize else p.BATCH_SIZE
    if mode == p.VALID:
        return total / ops.maximum(counted.sum(), 1)
    if mode == p.PRE_FIXED:  # R-FCN's
        return total / max(float(p.pre_fixed_normalizer), 1)
    return total / larger({p.FULL: counted.size, p.BATCH_SIZE: batch, p.NONE: 1}[mode], 1)


def shaped_like(a: Tensor, b: Tensor) -> Tensor:
    """The targets `b`, reshaped like `a`. Raises unless batch sizes and counts agree."""
    message = "its bottoms have shapes {} and {}, which differ in batch size or in count"
    require_at_least(min(a.ndim, b.ndim), 1, message, a.shape, b.shape)
    for mine, theirs in ((a.shape[0], b.shape[0]), (a.size, b.size)):
        require_equal(
            mine, theirs, message, a.shape, b.shape, fix="give one target for each output"
        )
    return b.reshape(a.shape)


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix with one row for each item of the batch."""
    return x.reshape((product(x.shape[:1]), product(x.shape[1:])))


def softmax_losses(
    ctx: LayerContext, scores: Tensor, truth: Tensor, class_weights: Tensor | None = None
) -> list[Tensor]:
    """SoftmaxWithLoss's loss and probabilities, and then each prediction's own loss."""
    axis = normalize_axis(ctx.proto.softmax_param.axis, scores.ndim)
    labels = read_labels(scores, truth, axis, ignored_label(ctx.proto.loss_param))
    logs = ops.log_softmax(scores, axis)
    losses = -picked(logs, labels, axis)
    capped = StraightThrough()(ops.minimum(losses, LARGEST_LOSS), losses)
    if class_weights is not None:
        capped = capped * take_unchecked(class_weights, labels.numbers, 0)
    loss = normalized(ctx, capped.sum(), labels.counted, product(scores.shape[:axis]))
    return [loss, *map(ops.stop_gradient, (ops.exp(logs), capped.reshape(truth.shape)))]


@layer("SoftmaxWithLoss", bottoms=2, tops=(1, 2), loss=True, constants=[1], softmax=True)
def softmax_with_loss(ctx: LayerContext, scores: Tensor, truth: Tensor) -> list[Tensor]:
    return softmax_losses(ctx, scores, truth)[: ctx.top_count]


@layer("InfogainLoss", bottoms=(2, 3), tops=(1, 2), loss=True, constants=[1, 2])
def infogain_loss(
    ctx: LayerContext, scores: Tensor, truth: Tensor, gains: Tensor | None = None
) -> list[Tensor]:
    p = ctx.proto.infogain_loss_param
    if gains is None:
        if not p.source:
            fix = "set source to a binaryproto file, or add a third bottom"
            raise ctx.error("it has no gain matrix", "infogain_loss_param", fix)
        with blaming(ctx.origin("infogain_loss_param.source")):
            gains = ctx.constant(lambda: read_blob_file(p.source))
    axis = normalize_axis(p.axis, scores.ndim)
    classes = scores.shape[axis]
    message = "the gain matrix has shape {}, but there are {} classes"
    fix = "give it a row and a column for each class"
    require_equal(gains.size, classes * classes, message, gains.shape, classes, fix=fix)
    labels = read_labels(scores, truth, axis, ignored_label(ctx.proto.loss_param))
    numbers = labels.numbers.reshape(scores.shape[:axis] + scores.shape[axis + 1 :])
    rows = take_unchecked(gains.reshape((classes, classes)), numbers, 0)
    weights = rows.transpose((*range(axis), rows.ndim - 1, *range(axis, rows.ndim - 1)))
    logs = ops.log_softmax(scores, axis)
    capped = StraightThrough()(ops.maximum(logs, math.log(_LEAST_PROBABILITY)), logs)
    total = -ops.where(labels.counted, weights * capped, 0).sum()
    loss = normalized(ctx, total, labels.counted, product(scores.shape[:axis]))
    return [loss, ops.stop_gradient(ops.exp(logs))][: ctx.top_count]


@layer("MultinomialLogisticLoss", bottoms=2, tops=1, loss=True, constants=[1])
def multinomial_logistic_loss(ctx: LayerContext, chances: Tensor, truth: Tensor) -> Tensor:
    rows = as_rows(chances)
    chance = picked(rows, read_labels(rows, truth, 1, None), 1)
    return -ops.log(StraightThrough()(ops.maximum(chance, _LEAST_PROBABILITY), chance)).mean()


@layer("SigmoidCrossEntropyLoss", bottoms=2, tops=1, loss=True, constants=[1])
def sigmoid_cross_entropy_loss(ctx: LayerContext, logits: Tensor, truth: Tensor) -> Tensor:
    targets, ignored = shaped_like(logits, truth), ignored_label(ctx.proto.loss_param)
    losses = ops.sigmoid_cross_entropy(logits, targets, reduction="none")
    counted = full(True, logits.shape, BOOL)
    if ignored is not None:
        counted = ops.not_equal(targets.astype(INT32), ignored)
        losses = ops.where(counted, losses, 0)
    return normalized(ctx, losses.sum(), counted, logits.shape[0], default="BATCH_SIZE")


@layer("HingeLoss", bottoms=2, tops=1, loss=True, constants=[1])
def hinge_loss(ctx: LayerContext, scores: Tensor, truth: Tensor) -> Tensor:
    p, rows = ctx.proto.hinge_loss_param, as_rows(scores)
    margins = ops.relu(ops.where(read_labels(rows, truth, 1, None).chosen, 1 - rows, 1 + rows))
    return (margins * margins if p.norm == p.L2 else margins).sum() / rows.shape[0]


@layer("EuclideanLoss", bottoms=2, tops=1, loss=True)
def euclidean_loss(ctx: LayerContext, a: Tensor, b: Tensor) -> Tensor:
    error = a - shaped_like(a, b)
    return (error * error).sum() / (2 * a.shape[0])


@layer("ContrastiveLoss", bottoms=3, tops=1, loss=True, constants=[2])
def contrastive_loss(ctx: LayerContext, a: Tensor, b: Tensor, similar: Tensor) -> Tensor:
    p, gap = ctx.proto.contrastive_loss_param, as_rows(a - shaped_like(a, b))
    pairs = gap.shape[0]
    message = "there are {} pairs, but the third bottom has shape {}"
    fix = "give one number for each pair: 1 if it is similar, else 0"
    require_equal(similar.size, pairs, message, pairs, similar.shape, fix=fix)
    square = (gap * gap).sum(1)
    if p.legacy_version:
        too_near = ops.relu(p.margin - square)
    else:
        distance = sqrt_flat_at_zero(square)
        # This has the gradient distance / (distance + softening).
        softened = distance - _SOFTENING * ops.log(distance + _SOFTENING)
        too_near = ops.pow(ops.relu(p.margin - StraightThrough()(distance, softened)), 2)
    return ops.where(similar.reshape((pairs,)).astype(INT32), square, too_near).sum() / (2 * pairs)


@layer("Accuracy", bottoms=2, tops=(1, 2), constants=[0, 1], accuracy=True)
def accuracy(ctx: LayerContext, scores: Tensor, truth: Tensor) -> list[Tensor]:
    p = ctx.proto.accuracy_param
    axis = normalize_axis(p.axis, scores.ndim)
    message = f"top_k is {p.top_k}, but there are only {{}} classes"
    require_at_least(scores.shape[axis], p.top_k, message, scores.shape[axis], fix="lower top_k")
    labels = read_labels(scores, truth, axis, ignored_label(p))
    # The true class counts itself, and loses its ties. With NaN it does not even do that.
    rank = (scores >= picked(scores, labels, axis)).astype(scores.dtype).sum(axis, keepdims=True)
    right = labels.counted & (rank <= p.top_k) & (rank > 0)
    others = [other for other in range(scores.ndim) if other != axis]
    overall = right.sum() / ops.maximum(labels.counted.sum(), 1)
    by_class = (right & labels.chosen).sum(others) / ops.maximum(labels.chosen.sum(others), 1)
    return [overall, by_class][: ctx.top_count]
