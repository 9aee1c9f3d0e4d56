"""Running a model over a batcher."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from dragonlite.core.memory import Array
from dragonlite.errors import ArgumentError, warn
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model
from dragonlite.ops.settings import number, whole_number
from dragonlite.runtime.function import Function, function
from dragonlite.train.batches import (
    BatchSource,
    epoch_of,
    float_type_of,
    next_batch,
)
from dragonlite.train.passes import pass_for, records_of
from dragonlite.train.scoring import Criterion, score
from dragonlite.train.stepping import Descent, Optimizer, check_fit, updater_of

_MARKS = 10
_DEFAULT_CLIP = 10.0
# If the default limit scales down this share of an epoch's steps, it sets the learning rate.
_MOST_CLIPPED = 0.9


def run_minibatch(net: Model, batcher: BatchSource, trainable: bool = False) -> tuple[Array, Array]:
    """The next batch's scores and labels. `trainable` picks the TRAIN phase, and trains nothing."""

    def build(batch: list[Tensor]) -> Function:
        return function(batch, net._predict(batch[:-1], batch[-1]).scores)

    run = pass_for(net, "TRAIN" if trainable else "TEST", run_minibatch, build)
    batch = next_batch(batcher, float_type_of(net))
    return run(batch), batch[-1]


def run_data(
    net: Model,
    opt: Optimizer | None,
    batcher: BatchSource | Iterable[Any],
    criterion: Criterion | None = None,
    trainable: bool = False,
    verbose: bool = False,
    grad_clip: float | None = _DEFAULT_CLIP,
    min_context: int = 0,
) -> tuple[float, float]:
    """One epoch. Returns the loss and the accuracy, as means over all its labels.

    `batcher` may also be any iterable of (x, y), such as PyTorch's DataLoader.

    With `trainable`, `opt` updates after each batch, on gradients whose L1 norm together is at
    most `grad_clip`. It is a solver or an updater; an empty updater gets the model's parameters.
    Without, the phase is TEST and the first `min_context` time steps are not scored.

    With no `criterion`, the loss is a net's own, or else the softmax cross-entropy.
    """
    records = records_of(net)
    epoch, expected = epoch_of(batcher, float_type_of(net))
    start = whole_number(min_context, "min_context", 0) * (not trainable)
    if grad_clip is not None and number(grad_clip, "grad_clip") <= 0:
        raise ArgumentError(f"grad_clip is {grad_clip}", fix="make it positive, or None")
    if trainable:
        check_fit(opt, net)
        records.updater = updater_of(opt)
    else:
        if isinstance(opt, Optimizer) and not updater_of(opt).iteration:
            warn(
                "run_data was given an opt that has never trained, but only evaluates",
                "to train, pass trainable=True; to evaluate, pass None as opt",
            )
        opt = grad_clip = None

    def build(batch: list[Tensor]) -> Function:
        found = score(net._predict(batch[:-1], batch[-1]), batch[-1], criterion, start)
        descent = Descent(opt, net, found.loss, grad_clip) if trainable else None
        return function(batch, [found.loss, found.hits, found.count], updater=descent)

    purpose = run_data, opt, criterion, grad_clip, start
    run = pass_for(net, "TRAIN" if trainable else "TEST", purpose, build)
    losses, hits, labels, batches, shown = 0.0, 0.0, 0, 0, 0
    records.clipped.zero()
    for batches, batch in enumerate(epoch, 1):
        loss, right, count = (x.item() for x in run(batch))
        if count:
            losses, hits, labels = losses + loss * count, hits + right, labels + count
        if verbose and expected:
            marks = min(batches * _MARKS // expected, _MARKS)
            print("#" * (marks - shown), end="", flush=True)
            shown = marks
    if verbose and batches:
        print("#" * (_MARKS - shown), flush=True)
    if not batches and isinstance(batcher, Iterator):
        warn("run_data was given an iterator with no batches left", "make a new one for each epoch")
    if grad_clip == _DEFAULT_CLIP and records.clipped.read() > _MOST_CLIPPED * batches:
        warn(
            f"the default grad_clip, an L1 norm of {_DEFAULT_CLIP:g} for all gradients together, "
            "scaled down nearly every step, which slows the learning",
            "pass grad_clip=None, or a limit of your own",
        )
    return (losses / labels, hits / labels) if labels else (0.0, 0.0)
