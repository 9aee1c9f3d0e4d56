"""CRNN (yalecyu/crnn.caffe), which pads its rows of labels with the blank."""

from __future__ import annotations

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.caffe.forks.sequences import as_scores, mean_loss, share_right, without_blanks
from dragonlite.core.dtypes import FLOAT32
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange
from dragonlite.ops.ctc import greedy_labels


@layer("ContinuationIndicator", bottoms=0, tops=1)
def continuation_indicator(ctx: LayerContext) -> Tensor:
    p = ctx.proto.continuation_indicator_param
    require_positive(ctx, "continuation_indicator_param", "time_step", "batch_size")
    marks = (along(arange(p.time_step), 0, 2) > 0).astype(FLOAT32)
    return marks.broadcast_to((p.time_step, p.batch_size))


@layer("CtcLoss", bottoms=2, tops=1, loss=True, constants=[1], recurrent=True)
def ctc_loss(ctx: LayerContext, x: Tensor, labels: Tensor) -> Tensor:
    p, scores = ctx.proto.ctc_loss_param, as_scores(x)
    for name, size in (("time_step", scores.shape[0]), ("alphabet_size", scores.shape[2])):
        if stated := getattr(p, name):
            message = f"{name} is {stated}, but the scores have shape {{}}"
            require_equal(size, stated, message, x.shape, fix="make them agree")
    return mean_loss(scores, without_blanks(labels, scores.shape[1], p.blank_label), p.blank_label)


@layer("LabelsequenceAccuracy", bottoms=2, tops=1, constants=[0, 1], accuracy=True)
def labelsequence_accuracy(ctx: LayerContext, x: Tensor, labels: Tensor) -> Tensor:
    """The share of sequences that are decoded exactly.

    Unlike CtcLoss, it takes scores of shape (sequences, steps, classes).
    """
    blank, scores = ctx.proto.labelsequence_accuracy_param.blank_label, as_scores(x)
    found = greedy_labels(scores.transpose((1, 0, 2)), blank)
    return share_right(found, without_blanks(labels, scores.shape[0], blank))
