"""What the forks' CTC layers share. Scores have the shape (steps, sequences, classes)."""

from __future__ import annotations

import math

from dragonlite import ops
from dragonlite.caffe.forks.checks import require_shape
from dragonlite.caffe.forks.gradients import valued_as
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Dim, larger, product
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.ctc import compacted


def as_scores(x: Tensor) -> Tensor:
    fix = "give (steps, sequences, classes)"
    require_at_least(x.ndim, 3, "the scores have shape {}", x.shape, fix=fix)
    return require_shape(x, x.shape[:3], "the scores", fix)


def leading(mask: Tensor) -> Tensor:
    """For a mask of (steps, sequences), the count of steps before each sequence's first False."""
    steps = mask.shape[0]
    return -ops.where(mask, -steps, -along(arange(steps), 0, 2)).max(0)


def durations(marks: Tensor, scores: Tensor) -> Tensor:
    """Each sequence's length, from indicators that are 0 at its first step and after its last."""
    fix = "give an indicator for each step and sequence"
    marks = require_shape(marks, scores.shape[:2], "the indicators", fix)
    return leading(ops.not_equal(marks, 0) | (along(arange(marks.shape[0]), 0, 2) < 1))


def without_blanks(labels: Tensor, count: Dim, blank: int) -> Tensor:
    """Rows of labels in which the blank stands for nothing, as rows that are padded with -1."""
    fix = "give a row of labels for each sequence"
    rows = require_shape(labels, (count, product(labels.shape[1:])), "the labels", fix)
    return compacted(rows, ops.not_equal(rows, blank) & (rows >= 0))


def by_steps(labels: Tensor, scores: Tensor) -> Tensor:
    """Labels of shape (steps, sequences) as a row for each sequence, padded with -1.

    A sequence ends at its first negative label.
    """
    fix = "give a label, or -1, for each step and sequence"
    labels = require_shape(labels, scores.shape[:2], "the labels", fix)
    return ops.where(along(arange(labels.shape[0]), 0, 2) < leading(labels >= 0), labels, -1).T


def mean_loss(scores: Tensor, labels: Tensor, blank: int, lengths: Tensor | None = None) -> Tensor:
    """The mean CTC loss of the sequences that can be spelt at all.

    As in every fork, the gradient is that of their sum.
    """
    losses = ops.ctc_loss(scores, labels, lengths, blank=blank, reduction="none")
    possible = losses < math.inf
    total = ops.where(possible, losses, 0).sum()
    return valued_as(total / ops.maximum(possible.sum(), 1), total)


def decoded_top(labels: Tensor) -> Tensor:
    return labels.astype(FLOAT32).reshape((*labels.shape, 1, 1))


def share_right(found: Tensor, labels: Tensor) -> Tensor:
    """The share of the rows of `found` that equal those of `labels`, apart from -1 padding."""
    width = larger(found.shape[1], labels.shape[1])
    a, b = (
        ops.concat([x.astype(FLOAT32), full(-1, (x.shape[0], width + 1 - x.shape[1]), FLOAT32)], 1)
        for x in (found, labels)
    )
    return ops.equal(ops.not_equal(a, b).sum(1), 0).astype(FLOAT32).mean()
