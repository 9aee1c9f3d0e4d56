"""Dragon's L2 and focal losses."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.rcnn.loss import total_of, weighted_errors
from dragonlite.core.sizes import product, replaced
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange
from dragonlite.ops.loss import read_labels

# The label that SigmoidWithFocalLoss leaves out, unless `ignore_label` names another.
_IGNORED = -1


@layer("L2Loss", bottoms=(1, 3), tops=1, loss=True, constants=[2])
def l2_loss(ctx: LayerContext, x: Tensor, *others: Tensor) -> Tensor:
    """Half the squared error. A second bottom has targets, and a third weights the errors."""
    errors, _ = weighted_errors(x, others)
    return total_of(ctx, errors * errors * 0.5)


@layer("SigmoidWithFocalLoss", bottoms=2, tops=1, loss=True, constants=[1])
def sigmoid_with_focal_loss(ctx: LayerContext, logits: Tensor, truth: Tensor) -> Tensor:
    """The focal loss, with a sigmoid for each class.

    With a `neg_id` of 0, label 0 is the background and has no output of its own.
    """
    p, settings = ctx.proto.focal_loss_param, ctx.proto.loss_param
    axis = normalize_axis(ctx.proto.softmax_param.axis, logits.ndim)
    shape, classes, first = replaced(logits.shape, axis, 1), logits.shape[axis], int(not p.neg_id)
    message = "scores of shape {} need {} labels, not shape {}"
    fix = "give one class number for each prediction"
    count = product(shape)
    require_equal(truth.size, count, message, logits.shape, count, truth.shape, fix=fix)
    ignored = settings.ignore_label if settings.HasField("ignore_label") else _IGNORED
    fix = "give the scores more outputs, or set ignore_label"
    check = CheckedIndices(classes + first, ignored, "label", "classes", fix)
    labels = check.whole_numbers(truth.reshape(shape))
    counted = ops.not_equal(labels, ignored)
    objects = ops.equal(along(arange(classes) + first, axis, logits.ndim), labels) & counted
    losses = ops.sigmoid_focal_loss(logits, objects, p.alpha, p.gamma, "none")
    return total_of(ctx, ops.where(counted, losses, 0), objects)


@layer("SoftmaxWithFocalLoss", bottoms=2, tops=1, loss=True, constants=[1], softmax=True)
def softmax_with_focal_loss(ctx: LayerContext, scores: Tensor, truth: Tensor) -> Tensor:
    p, settings = ctx.proto.focal_loss_param, ctx.proto.loss_param
    axis = normalize_axis(ctx.proto.softmax_param.axis, scores.ndim)
    ignored = settings.ignore_label if settings.HasField("ignore_label") else None
    labels = read_labels(scores, truth, axis, ignored)
    losses = ops.softmax_focal_loss(
        scores, truth, None, p.gamma, axis=axis, ignore_label=ignored, reduction="none"
    ).reshape(labels.numbers.shape)
    objects = (labels.numbers > p.neg_id) & labels.counted
    return total_of(ctx, losses * ops.where(objects, p.alpha, 1 - p.alpha), objects)
