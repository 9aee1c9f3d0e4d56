"""The graph of a batch's loss and accuracy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from dragonlite import ops
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import Dim, Shape, Size, example, product
from dragonlite.errors import DTypeError, ShapeError
from dragonlite.graph.checks import CheckedIndices, with_requirements
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.nn.model import Prediction
from dragonlite.ops.array import full
from dragonlite.ops.loss import warn_if_transposed

#: The loss of scores (rows, classes) and their labels, as a mean over the rows.
Criterion: TypeAlias = Callable[[Tensor, Tensor], Tensor]

LAST_STEP = -1


@dataclass(frozen=True)
class Score:
    loss: Tensor
    #: How many labels count, and how many of them got the highest score. NaN if not classes.
    count: Tensor
    hits: Tensor


def score(
    prediction: Prediction, labels: Tensor, criterion: Criterion | None, start: int = 0
) -> Score:
    """The loss and the accuracy's counts for the time steps from `start` on.

    A model's own loss covers all steps, so it is used only if `start` is 0 and there is no
    `criterion`.
    """
    scores, ignored = _classes_last(prediction.scores, prediction), prediction.ignore_label
    *places, classes = scores.shape
    given = _numbers(labels.shape)
    are_values = _alike(labels.shape, prediction.scores.shape)
    are_classes = classes != 1 and not are_values and _one_for_each(labels.shape, tuple(places))
    if are_classes:
        warn_if_transposed(labels.shape, tuple(places))
        labels = labels.reshape(places)
    elif are_values:
        labels = _classes_last(labels.reshape(prediction.scores.shape), prediction)
    own = prediction.loss if criterion is None and not start else None
    if own is None and not are_classes and (criterion is None or (start and not are_values)):
        raise ShapeError(
            f"scores of shape {_numbers(prediction.scores.shape)} "
            f"do not fit labels of shape {given}",
            fix="give one class number for each row of scores, or a criterion of your own",
        )
    if start:
        axis = prediction.time_axis
        if len(places) < 2:
            raise ShapeError(
                f"scores of shape {_numbers(prediction.scores.shape)} have no time steps",
                fix="time_grads and min_context need scores of shape (batch, steps, classes)",
            )
        scores, labels = _steps_from(scores, axis, start), _steps_from(labels, axis, start)
    rows = product(scores.shape[:-1])
    scores = scores.reshape((rows, classes))
    if are_classes or are_values:
        labels = labels.reshape((rows,) if are_classes else (rows, classes))

    default = functools.partial(ops.softmax_cross_entropy, ignore_label=ignored)
    loss = (criterion or default)(scores, labels) if own is None else own
    if not isinstance(loss, Tensor):
        message = f"the criterion gave {type(loss).__name__}, not a tensor"
        raise DTypeError(message, fix="compute the loss with dragonlite.ops")
    count, hits = full(rows, (), INT64), full(math.nan, (), FLOAT32)
    if are_classes:
        right = ops.equal(ops.argmax(scores, 1), labels.astype(INT64))
        if (ignored := _ignored_by(loss, scores) if ignored is None else ignored) is not None:
            counted = ops.not_equal(labels, ignored)
            count, right = counted.sum(), right & counted
        hits = right.sum()
    return Score(loss.mean(), count, hits)


def _ignored_by(loss: Tensor, scores: Tensor) -> int | None:
    """The label that a criterion leaves out, as its own check of the labels says."""
    checks = (x.op for x in ancestors([loss], {scores}) if isinstance(x.op, CheckedIndices))
    return next((check.ignored for check in checks if check.ignored is not None), None)


def _numbers(shape: Shape) -> tuple[int, ...]:
    """`shape` with each symbol's value in the batch that the graph is built for."""
    return tuple(map(example, shape))


def _alike(a: Shape, b: Shape) -> bool:
    """Whether two shapes can be equal, ignoring axes of size 1. Symbols are checked at binding."""
    squeezed = [[dim for dim in shape if dim != 1] for shape in (a, b)]
    return any(
        len(x) == len(y)
        and all(m == n or Size in (type(m), type(n)) for m, n in zip(x, y, strict=True))
        for x, y in ((a, b), squeezed)
    )


def _one_for_each(labels: Shape, places: Shape) -> bool:
    return _alike(labels, places) or example(product(labels)) == example(product(places))


def _classes_last(x: Tensor, prediction: Prediction) -> Tensor:
    if x.ndim < 2:  # one number for each item
        return x.reshape((x.size, 1))
    axis = normalize_axis(prediction.class_axis, x.ndim)
    return x.transpose([*range(axis), *range(axis + 1, x.ndim), axis])


@with_requirements
def _steps_from(x: Tensor, axis: int, start: int) -> Tensor:
    steps: Dim = x.shape[axis]
    if start == LAST_STEP:
        return narrow(x, axis, steps - 1, 1)
    message = f"min_context is {start}, but the batch has only {{}} time steps"
    require_at_least(steps, start + 1, message, steps, fix="keep it below the number of steps")
    return narrow(x, axis, start, steps - start)
