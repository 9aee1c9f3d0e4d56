"""The second half of a training step: from gradients to new weights."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from dragonlite.backends.base import Backend
from dragonlite.core.sizes import symbol
from dragonlite.core.storage import Storage
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import leaves
from dragonlite.runtime.executable import Executable, Part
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

    def take_back(self) -> None:
        """Undo `prepare`, for an update that has been undone."""


@runtime_checkable
class SavableRule(Protocol):
    def _saved(self) -> SavedRule | None:
        """None if its rule is not one of ours."""


class UpdatePlan:
    """With `leave_steps`, each gradient's storage ends up holding the step, as in Caffe."""

    def __init__(
        self,
        rule: UpdateRule,
        weights: Sequence[Storage],
        gradients: Sequence[Storage],
        leave_steps: bool,
    ):
        self._rule = rule
        self.weights, self._gradients, self._leave_steps = weights, gradients, leave_steps
        self._build()

    def _build(self) -> None:
        rule, weights, gradients = self._rule, self.weights, self._gradients
        self._form = rule.form
        # With symbols for all sizes, weights of every shape share one compiled kernel.
        shapes = [tuple(symbol("size", max(n, 1)) for n in weight.shape) for weight in weights]
        old, slopes = (
            [Tensor.leaf(shape, s.dtype, s) for shape, s in zip(shapes, storages, strict=True)]
            for storages in (weights, gradients)
        )
        amounts, state = rule.steps(old, slopes)
        in_place = state | (dict(zip(slopes, amounts, strict=True)) if self._leave_steps else {})
        updates = {w: w - amount for w, amount in zip(old, amounts, strict=True)} | in_place
        #: The weights, and the rule's own state.
        self.updated = [*weights, *(x.storage for x in state if x.storage)]
        inputs = leaves([*old, *slopes, *updates.values()])
        self._sources = [x.storage for x in inputs if x.storage]
        self._executable = Executable(Part(inputs, [], updates, in_place))

    def __call__(self, backend: Backend) -> None:
        if self._rule.form != self._form:
            self._build()
        self._rule.ranks.average(self._gradients, backend)
        self._rule.prepare()
        self._executable(backend, self._sources, [])
