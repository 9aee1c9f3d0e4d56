"""Fast R-CNN's smooth L1 loss, and Dragon's L2 and focal losses."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.core.sizes import larger, product, replaced
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.loss import read_labels

# The label that SigmoidWithFocalLoss leaves out, unless `ignore_label` names another.
_IGNORED = -1


def _total(ctx: LayerContext, losses: Tensor, objects: Tensor | None = None) -> Tensor:
    """The sum of `losses`, divided as `loss_param.normalization` says.

    VALID, the default, divides by the number of `objects`, or without them by the batch size.
    """
    p = ctx.proto.loss_param
    mode = p.normalization
    if p.HasField("normalize"):
        mode = p.BATCH_SIZE if not p.normalize else p.FULL if objects is None else p.VALID
    if mode == p.VALID and objects is not None:
        return losses.sum() / ops.maximum(objects.sum(), 1)
    count = {p.FULL: losses.size, p.NONE: 1}.get(mode, product(losses.shape[:1]))
    return losses.sum() / larger(count, 1)


def _aligned(x: Tensor, others: tuple[Tensor, ...]) -> list[Tensor]:
    for other in others:
        message = "its bottoms have shapes {} and {}, which differ in count"
        fix = "give a target, and any weights, for each output"
        require_equal(x.size, other.size, message, x.shape, other.shape, fix=fix)
    return [other.reshape(x.shape) for other in others]


@layer("SmoothL1Loss", bottoms=(2, 4), tops=1, loss=True, constants=[2, 3])
def smooth_l1_loss(ctx: LayerContext, x: Tensor, *others: Tensor) -> Tensor:
    """The smooth L1 loss. After the targets may come weights for errors, then for losses."""
    require_positive(ctx, "smooth_l1_loss_param", "sigma")
    targets, *weights = _aligned(x, others)
    errors = (x - targets) * weights[0] if weights else x - targets
    beta = 1 / ctx.proto.smooth_l1_loss_param.sigma**2
    losses = ops.smooth_l1_loss(errors, full(0, x.shape, x.dtype), beta, "none")
    return _total(ctx, losses * weights[1] if weights[1:] else losses)


@layer("L2Loss", bottoms=(1, 3), tops=1, loss=True, constants=[2])
def l2_loss(ctx: LayerContext, x: Tensor, *others: Tensor) -> Tensor:
    """Half the squared error. A second bottom has targets, and a third weights the errors."""
    targets, *weights = _aligned(x, others) or [full(0, x.shape, x.dtype)]
    errors = (x - targets) * weights[0] if weights else x - targets
    return _total(ctx, errors * errors * 0.5)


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
    return _total(ctx, ops.where(counted, losses, 0), objects)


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
    return _total(ctx, losses * ops.where(objects, p.alpha, 1 - p.alpha), objects)
