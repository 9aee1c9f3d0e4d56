"""The second half of a training step: from gradients to new weights."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from dragonlite.backends.base import Backend
from dragonlite.core.dtypes import FLOAT64
from dragonlite.core.sizes import symbol
from dragonlite.core.storage import Storage
from dragonlite.errors import ShapeError
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import leaves
from dragonlite.ops.arithmetic import where
from dragonlite.runtime.job import Job, Part
from dragonlite.runtime.ranks import Ranks


class Steps(NamedTuple):
    #: What to subtract from each weight.
    amounts: list[Tensor]
    #: The next value of each leaf that holds the rule's own state.
    state: dict[Tensor, Tensor]


class SavedWeight(NamedTuple):
    lr_mult: float
    decay_mult: float
    history: list[Storage]


class SavedRule(NamedTuple):
    """An updater as data, with an entry of `weights` for each of its `pairs`."""

    kind: str
    settings: dict[str, object]
    iteration: int
    weights: list[SavedWeight]


class UpdateRule(Protocol):
    """What an updater offers. It runs nothing itself."""

    #: How many updates have been made. A `Step` counts them.
    iteration: int

    @property
    def pairs(self) -> Sequence[tuple[Tensor, Tensor]]:
        """Each weight to update, and its gradient. A change advances `revisions`."""

    @property
    def form(self) -> Hashable:
        """The settings that `steps` builds into its graph."""

    @property
    def ranks(self) -> Ranks:
        """The processes over which the gradients are averaged."""

    def steps(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> Steps:
        """The graph of one update, on stand-ins for `pairs`."""

    def prepare(self) -> None:
        """Called before each update, to store the rates that its graph reads."""


@runtime_checkable
class SavableRule(Protocol):
    def _saved(self) -> SavedRule | None:
        """None if its rule is not one of ours."""


class UpdatePlan:
    """One program that updates all the weights, and the rule's history in place.

    With `leave_steps`, each gradient's storage ends up holding the step, as in Caffe. The program
    adds 1 to `runs`, which tells after an interrupt whether it ran. A gradient that is not finite
    sets the error word `failed`. While that holds True, the program changes nothing else.
    """

    def __init__(
        self,
        rule: UpdateRule,
        pairs: Sequence[tuple[Tensor, Tensor]],
        leave_steps: bool,
        runs: Storage,
        failed: Storage,
    ):
        self.weights, self.gradients = _storages(pairs)
        self._form = rule.form
        for (x, _), weight, gradient in zip(pairs, self.weights, self.gradients, strict=True):
            if (weight.shape, weight.dtype) != (gradient.shape, gradient.dtype):
                raise ShapeError(
                    f"{x.label} is {weight.dtype} {weight.shape}, but its gradient is "
                    f"{gradient.dtype} {gradient.shape}",
                    fix="append each weight with its own gradient",
                )
        # With symbols for all sizes, weights of every shape share one compiled kernel.
        old = [any_size_of(weight) for weight in self.weights]
        gradients = [
            Tensor.leaf(w.shape, w.dtype, x) for w, x in zip(old, self.gradients, strict=True)
        ]
        amounts, history = rule.steps(old, gradients) if pairs else Steps([], {})
        updates = {w: w - amount for w, amount in zip(old, amounts, strict=True)} | history
        updates |= dict(zip(gradients, amounts, strict=True)) if leave_steps else {}
        word, count = (Tensor.leaf((), x.dtype, x) for x in (failed, runs))
        stop = word | ~all_finite(gradients) if gradients else word
        updates = {x: where(stop, x, new) for x, new in updates.items()}
        updates |= {word: stop, count: count + 1}
        inputs = leaves([*old, *gradients, *updates.values()])
        self._sources = [x.storage for x in inputs if x.storage]
        self.executable = Job(Part(inputs, [], updates, updates.keys() - old)).executable()

    def serves(self, rule: UpdateRule, pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
        """False once a setting has changed, or nets have swapped storages to share weights."""
        same_storages = _storages(pairs) == (self.weights, self.gradients)
        return same_storages and self._form == rule.form

    def __call__(self, backend: Backend) -> None:
        self.executable(backend, self._sources, [])


def _storages(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[list[Storage], list[Storage]]:
    return [w.storage for w, _ in pairs if w.storage], [g.storage for _, g in pairs if g.storage]


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    """False if any element is NaN or infinite, either of which spreads to the sum of them all."""
    first, *others = (x.sum().astype(FLOAT64) for x in tensors)
    return abs(sum(others, first)) < math.inf


def any_size_of(storage: Storage) -> Tensor:
    """A leaf for `storage`, with a symbol for each of its sizes."""
    shape = tuple(symbol("size", max(n, 1)) for n in storage.shape)
    return Tensor.leaf(shape, storage.dtype, storage)
