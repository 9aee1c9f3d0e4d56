"""Connectionist temporal classification: the forward recursion, as a scan in log space."""

from __future__ import annotations

import math

from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import Dim, smaller
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import CheckedIndices, graph_function
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.views import Pad, narrow
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import log_softmax
from dragonlite.ops.arithmetic import equal, exp, log, maximum, not_equal, stop_gradient, where
from dragonlite.ops.array import arange, concat, full, stack
from dragonlite.ops.loss import reduced
from dragonlite.ops.ranking import argmax, argsort
from dragonlite.ops.scan import scan
from dragonlite.ops.settings import whole_number

# The log of a chance of 0. It is finite, since infinity minus infinity would give NaN.
_NEVER = -1e30
_PADDING = -1


class CheckedLabels(CheckedIndices, saved_as="checked_labels"):
    """The range check for CTC's labels. `ignored` is the blank, which no label may be."""

    def infer(self, *inputs: Tensor) -> Spec:
        if self.ignored is None:
            raise self.invalid("it has no blank")
        return super().infer(*inputs)

    @property
    def harmless(self) -> int:
        return int(self.ignored == 0)

    def good(self, indices: Tensor) -> Tensor:
        assert self.ignored is not None
        return (indices > -1) & (indices < self.count) & not_equal(indices, self.ignored)


def checked_lengths(given: Tensor, batch: Dim, most: Dim, name: str) -> Tensor:
    """One length for each sequence of the batch, as int64, checked to be from 0 to `most`."""
    message = f"the {name}s have shape {{}}, but the batch has {{}} sequences"
    require_same_shape(given.shape, (batch,), message, given.shape, batch)
    fix = "give lengths that do not exceed the padded length"
    return CheckedIndices(most + 1, None, name, "possible lengths", fix).whole_numbers(given)


def _shifted(x: Tensor, distance: int) -> Tensor:
    """`x` with each row moved `distance` to the right, and zeros moving in."""
    shift = smaller(distance, x.shape[1])
    return Pad((0, shift), x.shape)(narrow(x, 1, 0, x.shape[1] - shift))


def _log_total(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """log(exp(a) + exp(b) + exp(c)), without overflow."""
    top = stop_gradient(maximum(maximum(a, b), c))
    return top + log(exp(a - top) + exp(b - top) + exp(c - top))


@graph_function
def ctc_loss(
    logits: Tensor,
    labels: Tensor,
    input_lengths: Tensor | None = None,
    label_lengths: Tensor | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """-log of the chance that (T, N, C) `logits` spell each row of (N, L) `labels`.

    Without `label_lengths`, a short row is padded with -1. The mean is over the batch. A row that
    its input is too short to spell has no gradient, and a loss of infinity or, with
    `zero_infinity`, of 0.
    """
    if logits.ndim != 3 or labels.ndim != 2:
        raise ShapeError(
            f"ctc_loss got logits of shape {logits.shape} and labels of shape {labels.shape}",
            fix="give (time, batch, classes) and (batch, labels)",
        )
    (steps, batch, classes), longest = logits.shape, labels.shape[1]
    message = "logits of shape {} and labels of shape {} differ in batch size"
    require_equal(batch, labels.shape[0], message, logits.shape, labels.shape)
    message = f"the blank is class {blank}, and labels need another, but there are {{}} classes"
    require_at_least(classes, max(whole_number(blank, "blank", 0) + 1, 2), message, classes)
    if label_lengths is None:
        lengths = not_equal(labels, _PADDING).sum(1)
    else:
        lengths = checked_lengths(label_lengths, batch, longest, "label length")
    durations = full(steps, (batch,), INT64)
    if input_lengths is not None:
        durations = checked_lengths(input_lengths, batch, steps, "input length")
    fix = "use the classes other than the blank, and pad short rows with -1 at the end"
    labels = where(arange(longest) < lengths[:, None], labels, int(blank == 0))
    labels = CheckedLabels(classes, blank, "label", "classes", fix).whole_numbers(labels)

    # A path runs through the labels with a blank before, between and after them.
    blanks = full(blank, labels.shape, INT64)
    pairs = stack([labels, blanks], 2).reshape((labels.shape[0], 2 * longest))
    place = arange(2 * longest + 1)
    states = where(place > 0, Pad((0, 1), (batch, 2 * longest + 1))(pairs), blank)
    may_skip = (place > 1) & not_equal(states, _shifted(states, 2))
    emissions = maximum(Gather(2)(log_softmax(logits, 2), states[None]), _NEVER)

    def step(emitted: Tensor, running: Tensor, reached: Tensor) -> list[Tensor]:
        moved = where(place > 0, _shifted(reached, 1), _NEVER)
        skipped = where(may_skip, _shifted(reached, 2), _NEVER)
        return [where(running, _log_total(reached, moved, skipped) + emitted, reached)]

    running = arange(steps)[:, None, None] < durations[:, None]
    start = where(place > 0, _NEVER, full(0, states.shape, emissions.dtype))
    reached = scan(step, [emissions, running], [start]).final(0)
    last = 2 * lengths[:, None]
    ends = where(equal(place, last) | equal(place, last - 1), reached, _NEVER)
    top = stop_gradient(ends.max(1, keepdims=True))
    total = top[:, 0] + log(exp(ends - top).sum(1))
    return reduced(where(total < _NEVER / 2, 0.0 if zero_infinity else math.inf, -total), reduction)


@graph_function
def ctc_decode(logits: Tensor, input_lengths: Tensor | None = None, blank: int = 0) -> Tensor:
    """What the likeliest path through (T, N, C) `logits` spells: int64 (N, T), padded with -1."""
    require_equal(
        logits.ndim, 3, "ctc_decode needs (time, batch, classes), got shape {}", logits.shape
    )
    (steps, batch, _), live = logits.shape, None
    if input_lengths is not None:
        live = arange(steps)[:, None] < checked_lengths(input_lengths, batch, steps, "input length")
    blank, classes = whole_number(blank, "blank", 0), logits.shape[2]
    require_at_least(classes, blank + 1, f"the blank is class {blank}, but there are {{}}", classes)
    return greedy_labels(logits, blank, live=live)


def compacted(rows: Tensor, kept: Tensor) -> Tensor:
    """Each row's `kept` elements at its start, in order, and then -1."""
    order = argsort(kept.astype(FLOAT32), descending=True)
    return Gather(1)(where(kept, rows, _PADDING), order)


def greedy_labels(
    scores: Tensor, blank: Dim, merges: bool = True, live: Tensor | None = None
) -> Tensor:
    """The likeliest class at each `live` step of (T, N, C) `scores`, less blanks and repeats.

    The result is int64, of shape (N, T), and padded with -1.
    """
    best = argmax(scores, 2).T
    kept = not_equal(best, blank) if live is None else not_equal(best, blank) & live.T
    if merges:
        before = concat([full(_PADDING, (best.shape[0], 1), INT64), best[:, :-1]], 1)
        kept = kept & not_equal(best, before)
    return compacted(best, kept)
