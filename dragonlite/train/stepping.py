"""An updater or a solver, as the update rule of the toolkit's own graphs."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from dragonlite import ops
from dragonlite.caffe.solving.solver import Solver, parts_of
from dragonlite.errors import ArgumentError, DTypeError
from dragonlite.graph.gradient import gradients_or_zeros
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model, training_of
from dragonlite.nn.updaters import Updater
from dragonlite.runtime.ranks import Ranks
from dragonlite.runtime.update import SparseHistory, Steps
from dragonlite.train.passes import records_of

Optimizer: TypeAlias = Updater | Solver

#: Updaters that came empty. They take every parameter, also that of a layer that is added later.
_filled: weakref.WeakSet[Updater] = weakref.WeakSet()


def updater_of(opt: Optimizer | None) -> Updater:
    if not isinstance(opt, Updater | Solver):
        raise DTypeError(
            f"opt must be an updater or a solver, not {type(opt).__name__}",
            fix="give the net's solver, or an updater such as dragonlite.updaters.Adam()",
        )
    return parts_of(opt).updater if isinstance(opt, Solver) else opt


def check_fit(opt: Optimizer | None, model: Model) -> None:
    """Raise unless `run_data` can train `model` with `opt`."""
    held = {weight.resolved() for weight in updater_of(opt).appended}
    if held and held.isdisjoint(training_of(model)):
        raise ArgumentError(
            "opt trains none of this model's parameters",
            fix="give a solver with solver.net, and each model an updater of its own",
        )
    if isinstance(opt, Solver):
        parts = parts_of(opt)
        parts.rates.check()
        fix = "set iter_size to 1 and use larger batches, or call solver.step"
        message = "run_data updates after every batch"
        parts.settings.require(opt.param.iter_size == 1, "iter_size", message, fix)


class Descent:
    """`opt`'s rule, rates and history, on the gradients of `loss` with their L1 norm limited."""

    def __init__(self, opt: Optimizer | None, model: Model, loss: Tensor, limit: float | None):
        self._opt, self._updater, self._loss, self._limit = opt, updater_of(opt), loss, limit
        self._clipped = records_of(model).clipped
        self._pairs: list[tuple[Tensor, Tensor]] = []
        if not self._updater.appended:
            _filled.add(self._updater)
        if self._updater in _filled:
            held = self._updater.appended
            training = {x: said for x, said in training_of(model).items() if x not in held}
            for x, gradient in zip(training, gradients_or_zeros(loss, list(training)), strict=True):
                self._updater.append((x, gradient), training[x].lr_mult, training[x].decay_mult)

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight with its gradient of `loss`. The updater's own belong to another graph."""
        weights = [weight.resolved() for weight, _ in self._updater.pairs]
        if weights != [weight for weight, _ in self._pairs]:
            self._pairs = list(zip(weights, gradients_or_zeros(self._loss, weights), strict=True))
        return self._pairs

    @property
    def iteration(self) -> int:
        return self._updater.iteration

    @iteration.setter
    def iteration(self, count: int) -> None:
        self._updater.iteration = count

    @property
    def form(self) -> Hashable:
        return self._updater.form

    @property
    def ranks(self) -> Ranks:
        return self._updater.ranks

    def steps(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> Steps:
        if self._limit is None:
            return self._updater.steps(weights, gradients)
        first, *others = (abs(gradient).sum() for gradient in gradients)
        norm = sum(others, first)
        scale = ops.where(norm > self._limit, self._limit / norm, 1)
        steps = self._updater.steps(weights, [x * scale.astype(x.dtype) for x in gradients])
        count = Tensor.leaf((), self._clipped.dtype, self._clipped)
        steps.state[count] = count + (norm > self._limit)
        return steps

    def prepare(self) -> None:
        if isinstance(self._opt, Solver):
            self._updater.base_lr = self._opt.lr
        self._updater.prepare()

    def _sparse_history(self, number: int) -> SparseHistory | None:
        return self._updater._sparse_history(number)
