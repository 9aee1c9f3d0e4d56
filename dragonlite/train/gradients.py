"""Looking at a model's gradients, and clipping them."""

from __future__ import annotations

import math

import numpy as np

from dragonlite import ops
from dragonlite.core.memory import Array
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.errors import ArgumentError, GraphError, caution
from dragonlite.graph.gradient import gradients_or_zeros
from dragonlite.graph.primitives.views import Full
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model, descendants, is_learning, parameters_of, training_of
from dragonlite.ops.settings import number
from dragonlite.runtime.function import Function, function
from dragonlite.train.batches import BatchSource, float_type_of, next_batch
from dragonlite.train.passes import pass_for, require_model
from dragonlite.train.scoring import LAST_STEP, Criterion, score


def grad_check(
    net: Model, batcher: BatchSource, criterion: Criterion | None = None
) -> dict[str, Array]:
    """Each parameter's gradient on the next batch, in the TEST phase. The model is left alone.

    To test that gradients are right, use `finite_difference_check`.
    """

    def build(batch: list[Tensor]) -> Function:
        loss = score(net._predict(batch[:-1], batch[-1]), batch[-1], criterion).loss
        return function(batch, gradients_or_zeros(loss, list(parameters_of(net).values())))

    run = pass_for(net, "TEST", (grad_check, criterion), build)
    values = run(next_batch(batcher, float_type_of(net)))
    return dict(zip(parameters_of(net), values, strict=True))


def time_grads(
    net: Model, cell: Model, batcher: BatchSource, criterion: Criterion | None = None
) -> list[Array]:
    """How far back the last step's loss reaches: its gradient at `cell`'s h, earliest step first.

    `cell` is a part of `net`: a model that is called once for each step, an RNN, LSTM or GRU (of
    which the last layer is taken), or a recurrent Caffe layer. The phase is TEST.
    """
    require_model(cell)

    def build(batch: list[Tensor]) -> Function:
        probes: list[Tensor] = []
        cell._probes = probes
        try:
            prediction = net._predict(batch[:-1], batch[-1])
        finally:
            del cell._probes
        if not probes:
            message = f"the model never calls this {cell._kind()}"
            raise ArgumentError(message, fix="give one of its own parts as the cell")
        loss = score(prediction, batch[-1], criterion, LAST_STEP).loss
        if isinstance(probes[-1].op, Full):  # one for each scan, with all its steps
            return function(
                batch, ops.concat(gradients_or_zeros(loss, probes[-_directions(cell) :]), 2)
            )
        return function(batch, gradients_or_zeros(loss, probes))

    # A part that is built again has lost its probes, so any change starts afresh.
    run = pass_for(net, "TEST", (time_grads, id(cell), criterion, revisions.latest), build)
    return list(run(next_batch(batcher, float_type_of(net))))


def _directions(cell: Model) -> int:
    counts = [getattr(part, "num_directions", 0) for _, part in descendants(cell)]
    return next((count for count in reversed(counts) if count), 1)


def clip_global_norm(net: Model, clip: float) -> float:
    """Scale the stored gradients down to an L2 norm, together, of `clip`. Returns the old norm.

    They are a net's diffs, or the named gradients that a function last computed.
    """
    require_model(net)
    if number(clip, "clip") <= 0:
        raise ArgumentError(f"clip is {clip}", fix="make it positive")
    gradients = _stored_gradients(net)
    norm = math.sqrt(sum(np.square(x.read(), dtype=np.float64).sum() for x in gradients))
    if not math.isfinite(norm):
        caution(f"the gradients' norm is {norm}, so they were not clipped")
    elif (scale := clip / (norm + 1e-8)) < 1:
        for gradient in gradients:
            gradient.write(gradient.read() * scale)
    return norm


def _stored_gradients(net: Model) -> list[Storage]:
    learning = {x: said for x, said in training_of(net).items() if is_learning(x, said)}
    found = {x: said.gradient for x, said in learning.items() if said.gradient is not None}
    for workspace in {x.workspace for x in learning if x.workspace and x not in found}:
        for gradient in (workspace[name] for name in workspace.names()):
            if gradient.gradient_of and gradient.storage:
                found.setdefault(gradient.gradient_of[1].resolved(), gradient)
    storages = [storage for x in learning if x in found and (storage := found[x].storage)]
    if learning and not storages:
        raise GraphError(
            "none of the model's parameters has a stored gradient",
            fix="take dragonlite.grad of a cost for named parameters, and compute the cost first",
        )
    return storages
