"""Losses and accuracy.

A loss's `reduction` is "mean", "sum", "batch_mean" (the sum over the batch size) or "none".
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from dragonlite.core.dtypes import BOOL
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Shape, constant_shape, example, larger, product, replaced
from dragonlite.errors import warn
from dragonlite.graph.checks import CheckedIndices, graph_function
from dragonlite.graph.op import Composite, Spec, normalize_axis
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating, log_softmax, sigmoid, softplus
from dragonlite.ops.arithmetic import equal, exp, log, maximum, not_equal, where
from dragonlite.ops.array import along, arange, full, per_channel, squeeze
from dragonlite.ops.settings import number, one_of, whole_number

# The least base of a focal weight: at 0, a gamma below 1 would have an infinite gradient.
_LEAST_MISS = 1e-12


@dataclass(frozen=True)
class _OnePerPrediction(Composite, saved_as="one_per_prediction"):
    """Reshapes labels to one for each prediction, with an error that speaks of labels."""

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
    """Check `labels` against the classes on `axis` of `scores`, and turn them into masks."""
    classes = scores.shape[axis]
    given, labels = labels, _OnePerPrediction(scores.shape, axis)(labels)
    if not ((origin := current_origin()) and origin.layer):
        warn_if_transposed(given.shape, scores.shape[:axis] + scores.shape[axis + 1 :])
    fix = "number the labels from 0, give the scores more outputs, or set ignore_label"
    numbers = CheckedIndices(classes, ignore_label, "label", "classes", fix).whole_numbers(labels)
    chosen = equal(along(arange(classes), axis, scores.ndim), numbers)
    if ignore_label is None:
        return Labels(chosen, full(True, numbers.shape, BOOL), numbers)
    counted = not_equal(numbers, ignore_label)
    return Labels(chosen & counted, counted, numbers)


def warn_if_transposed(labels: Shape, predictions: Shape) -> None:
    """Warn if the labels' shape looks like a transpose of the predictions'.

    Labels may have any shape of the right size, as in Caffe, so this cannot be an error.
    """
    given, wanted = ([dim for dim in shape if dim != 1] for shape in (labels, predictions))
    swapped = Counter(given) == Counter(wanted) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(given, wanted, strict=False)
    )
    if len(given) == len(wanted) > 1 and given != wanted and swapped:
        shown = [tuple(map(example, shape)) for shape in (labels, predictions)]
        warn(
            f"the labels have shape {shown[0]}, but the predictions {shown[1]}, so they are paired "
            "in the wrong order",
            "transpose the labels; or, if this order is meant, flatten them",
        )


def picked(scores: Tensor, labels: Labels, axis: int) -> Tensor:
    """Each prediction's score for its label, or 0 where that is ignored."""
    return where(labels.chosen, scores, 0).sum(axis, keepdims=True)


def reduced(losses: Tensor, reduction: str, counted: Tensor | None = None) -> Tensor:
    """`losses` after the reduction. A mean is over what is `counted`, and is 0 if nothing is."""
    if one_of(reduction, "reduction", ("mean", "sum", "batch_mean", "none")) == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction == "batch_mean":
        return losses.sum() / larger(product(losses.shape[:1]), 1)
    if counted is None:
        return losses.sum() / larger(losses.size, 1)
    count = counted.sum()
    return losses.sum() / where(count > 0, count, 1)


def _targets_for(x: Tensor, targets: Tensor) -> Tensor:
    """`targets` in the dtype of `x`, whose shape they must have.

    They are not broadcast, since (n, 1) against (n,) would silently compare every pair.
    """
    message = "the predictions have shape {}, but the targets have shape {}"
    fix = "give one target for each prediction, in the same shape"
    require_same_shape(x.shape, targets.shape, message, x.shape, targets.shape, fix=fix)
    return targets.astype(x.dtype)


@graph_function
def nll_loss(
    log_probs: Tensor,
    labels: Tensor,
    axis: int = 1,
    ignore_label: int | None = None,
    reduction: str = "mean",
    *,
    class_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log_probs[label], for each label that is not ignored.

    Each class's term is multiplied by its weight, and a mean is over the labels' weights. A share
    `label_smoothing` of each label goes to all the classes alike.
    """
    axis = normalize_axis(axis, log_probs.ndim)
    masks = read_labels(log_probs, labels, axis, ignore_label)
    logs, counted = floating(log_probs), masks.counted
    if class_weights is not None:
        weights = per_channel(class_weights.astype(logs.dtype), logs, axis, "class_weights")
        logs, counted = logs * weights, picked(weights, masks, axis)
    losses = -picked(logs, masks, axis)
    if share := number(label_smoothing, "label_smoothing", 0, 1):
        losses = (
            losses * (1 - share) - where(masks.counted, logs.mean(axis, keepdims=True), 0) * share
        )
    return reduced(squeeze(losses, axis), reduction, counted)


@graph_function
def softmax_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    axis: int = 1,
    ignore_label: int | None = None,
    reduction: str = "mean",
    *,
    class_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the log softmax of `logits`."""
    return nll_loss(
        log_softmax(logits, axis),
        labels,
        axis,
        ignore_label,
        reduction,
        class_weights=class_weights,
        label_smoothing=label_smoothing,
    )


@graph_function
def dense_softmax_cross_entropy(
    logits: Tensor, targets: Tensor, axis: int = 1, reduction: str = "mean"
) -> Tensor:
    """-sum(targets * log softmax(logits)) along `axis`, for targets that are probabilities."""
    logs = log_softmax(logits, axis)
    return reduced(-(_targets_for(logs, targets) * logs).sum(axis), reduction)


@graph_function
def sigmoid_cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """The cross-entropy of each sigmoid(logit) with its target probability."""
    logits = floating(logits)
    positive = logits > 0
    # Folding onto the negative side keeps the two terms from cancelling.
    linear = logits * (positive.astype(logits.dtype) - _targets_for(logits, targets))
    return reduced(softplus(where(positive, -logits, logits)) + linear, reduction)


def _focused(losses: Tensor, miss: Tensor, gamma: float) -> Tensor:
    """`losses` times the focal weight `miss ** gamma`, where `miss` is 1 - p."""
    return losses * maximum(miss, _LEAST_MISS) ** number(gamma, "gamma", 0)


@graph_function
def sigmoid_focal_loss(
    logits: Tensor,
    targets: Tensor,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    reduction: str = "mean",
) -> Tensor:
    """`sigmoid_cross_entropy` times (1 - p) ** gamma, where p is the chance given to the target.

    Positives are weighted by `alpha` and negatives by 1 - `alpha`, unless it is None.
    """
    logits = floating(logits)
    targets = _targets_for(logits, targets)
    miss = sigmoid(-logits) * targets + sigmoid(logits) * (1 - targets)
    losses = _focused(sigmoid_cross_entropy(logits, targets, "none"), miss, gamma)
    if alpha is not None:
        alpha = number(alpha, "alpha", 0, 1)
        losses = losses * (targets * alpha + (1 - targets) * (1 - alpha))
    return reduced(losses, reduction)


@graph_function
def softmax_focal_loss(
    logits: Tensor,
    labels: Tensor,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    background: int = 0,
    axis: int = 1,
    ignore_label: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`softmax_cross_entropy` times (1 - p) ** gamma, where p is the chance given to the label.

    The label `background` is weighted by 1 - `alpha` and others by `alpha`, unless it is None.
    """
    axis = normalize_axis(axis, logits.ndim)
    masks = read_labels(logits, labels, axis, ignore_label)
    logs = picked(log_softmax(logits, axis), masks, axis)
    losses = _focused(-logs, 1 - exp(logs), gamma)
    if alpha is not None:
        alpha = number(alpha, "alpha", 0, 1)
        losses = where(equal(masks.numbers, background), losses * (1 - alpha), losses * alpha)
    return reduced(squeeze(losses, axis), reduction, masks.counted)


def _errors(x: Tensor, targets: Tensor) -> Tensor:
    return floating(x) - _targets_for(floating(x), targets)


@graph_function
def l1_loss(x: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    return reduced(abs(_errors(x, targets)), reduction)


@graph_function
def l2_loss(x: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """Half the squared error."""
    return reduced(_errors(x, targets) ** 2 * 0.5, reduction)


@graph_function
def mse_loss(x: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    return reduced(_errors(x, targets) ** 2, reduction)


@graph_function
def kl_div(log_probs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """targets * (log(targets) - log_probs). The divergence itself is its "batch_mean"."""
    targets = _targets_for(floating(log_probs), targets)
    absent = equal(targets, 0)
    return reduced(
        targets * where(absent, 0, log(where(absent, 1, targets)) - log_probs), reduction
    )


@graph_function
def smooth_l1_loss(
    x: Tensor, targets: Tensor, beta: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """error ** 2 / (2 * beta) while the error is below `beta`, and then |error| - beta / 2."""
    error, beta = _errors(x, targets), number(beta, "beta", 0)
    near = error * error * (0.5 / beta if beta else 0)
    return reduced(where(abs(error) < beta, near, abs(error) - beta / 2), reduction)


@graph_function
def accuracy(
    scores: Tensor, labels: Tensor, top_k: int = 1, axis: int = 1, ignore_label: int | None = None
) -> Tensor:
    """The share of labels that are among the `top_k` scores. As in Caffe, a label loses ties."""
    axis, top_k = normalize_axis(axis, scores.ndim), whole_number(top_k, "top_k", 1)
    message = f"top_k is {top_k}, but there are only {{}} classes"
    require_at_least(scores.shape[axis], top_k, message, scores.shape[axis], fix="lower top_k")
    masks = read_labels(scores, labels, axis, ignore_label)
    rank = (scores >= picked(scores, masks, axis)).sum(axis, keepdims=True)  # 0 for NaN
    return reduced(masks.counted & (rank <= top_k) & (rank > 0), "mean", masks.counted)
