"""Losses, and the handling of labels that they share with accuracy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.memory import Array
from dragonlite.graph.op import BOOL, Composite, Spec, normalize_axis
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.sizes import Shape, constant_shape, product, replaced
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating, log_softmax, softplus
from dragonlite.ops.arithmetic import equal, maximum, not_equal, where
from dragonlite.ops.array import along, arange, full


@dataclass(frozen=True)
class _OnePerPrediction(Composite):
    """A reshape that explains itself in terms of labels."""

    scores: Shape
    axis: int

    @property
    def shape(self) -> Shape:
        return replaced(self.scores, self.axis, 1)

    def infer(self, labels: Tensor) -> Spec:
        require_equal(
            labels.size,
            product(self.shape),
            f"scores of shape {{}}, with classes on axis {self.axis}, need {{}} labels; "
            "got shape {}",
            *(self.scores, product(self.shape), labels.shape),
            fix="give the scores first, then one class number (not a one-hot row) per prediction",
        )
        return Spec(self.shape, labels.dtype)

    def reference(self, labels: Array) -> Array:
        return labels.reshape(constant_shape(self.shape))

    def expand(self, labels: Tensor) -> Tensor:
        return labels.reshape(self.shape)

    def grad(self, dy: Tensor, y: Tensor, labels: Tensor) -> list[Tensor | None]:
        return [None]


class Labels(NamedTuple):
    """Labels as masks, so that no kernel ever uses one as an index."""

    #: Shaped like the scores; true at the class of each prediction that counts.
    chosen: Tensor
    #: Shaped like the scores, with one class; false where the label is the ignored one.
    counted: Tensor
    #: Shaped like `counted`: the labels as int64, the ignored one included.
    numbers: Tensor


def read_labels(scores: Tensor, labels: Tensor, axis: int, ignore_label: int | None) -> Labels:
    classes = scores.shape[axis]
    labels = _OnePerPrediction(scores.shape, axis)(labels)
    fix = "number the labels from 0, give the scores more outputs, or set ignore_label"
    numbers = CheckedIndices(classes, ignore_label, "label", "classes", fix).whole_numbers(labels)
    chosen = equal(along(arange(classes), axis, scores.ndim), numbers)
    if ignore_label is None:
        return Labels(chosen, full(True, numbers.shape, BOOL), numbers)
    counted = not_equal(numbers, ignore_label)
    return Labels(chosen & counted, counted, numbers)


def picked(scores: Tensor, labels: Labels, axis: int) -> Tensor:
    """Each prediction's score for its label, or 0 where that is ignored."""
    return where(labels.chosen, scores, 0).sum(axis, keepdims=True)


@deferrable
def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, axis: int = 1, ignore_label: int | None = None
) -> Tensor:
    """The mean of -log softmax(logits)[label] over the labels that are not ignored."""
    axis = normalize_axis(axis, logits.ndim)
    masks = read_labels(logits, labels, axis, ignore_label)
    total = -picked(log_softmax(logits, axis), masks, axis).sum()
    return total / maximum(masks.counted.sum(), 1)


@deferrable
def sigmoid_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of each sigmoid(logit) with its target probability, not summed."""
    logits = floating(logits)
    positive = logits > 0
    # Folding onto the negative side keeps the two terms from cancelling.
    linear = logits * (positive.astype(logits.dtype) - targets)
    return softplus(where(positive, -logits, logits)) + linear
