"""The second half of a training step: from gradients to new weights."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from dragonlite.backends.base import Accelerator, Backend
from dragonlite.core.dtypes import BOOL, FLOAT64
from dragonlite.core.sizes import symbol
from dragonlite.core.storage import Storage
from dragonlite.errors import GraphError, ShapeError
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import leaves
from dragonlite.ops.arithmetic import where
from dragonlite.ops.array import full
from dragonlite.runtime.job import Job, Part
from dragonlite.runtime.loss_scaling import DynamicLossScale
from dragonlite.runtime.ranks import Ranks
from dragonlite.runtime.sparse import Rows, SparseRows

_PENDING = operator.attrgetter("pending")


class Steps(NamedTuple):
    #: What to subtract from each weight.
    amounts: list[Tensor]
    #: The next value of each leaf that holds the rule's own state.
    state: dict[Tensor, Tensor]


class SparseHistory(NamedTuple):
    """The history of a weight whose rows stay as they are wherever the gradient is 0."""

    storages: list[Storage]
    #: Whether its own rows stay there too. Otherwise they become 0, and their past does not matter.
    persists: bool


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

    def _sparse_history(self, number: int) -> SparseHistory | None:
        """The history of one of `pairs`, if a step may leave out the rows whose gradient is 0."""


@runtime_checkable
class SavableRule(Protocol):
    def _saved(self) -> SavedRule | None:
        """The updater as data, or None if its rule is not one of ours."""


class SeveralRules:
    """Rules for different weights, which make their steps together."""

    def __init__(self, rules: Sequence[UpdateRule]):
        self.rules = rules
        if len({rule.ranks.size for rule in rules}) > 1:
            raise GraphError(
                "only some of the updaters are parallel", fix="make all of them so, or none"
            )
        self._leads = [0] * len(rules)

    @property
    def iteration(self) -> int:
        """The first rule's iteration.

        Setting it keeps the others as far from it as when it was last read.
        """
        first = self.rules[0].iteration
        self._leads = [rule.iteration - first for rule in self.rules]
        return first

    @iteration.setter
    def iteration(self, count: int) -> None:
        for rule, lead in zip(self.rules, self._leads, strict=True):
            rule.iteration = count + lead

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = [pair for rule in self.rules for pair in rule.pairs]
        if twice := [x for x, count in Counter(x for x, _ in pairs).items() if count > 1]:
            message = f"{twice[0].label} is in two of a function's updaters"
            raise GraphError(message, fix="give each weight to one, or make two functions")
        return pairs

    @property
    def form(self) -> Hashable:
        return tuple([rule.form for rule in self.rules])

    @property
    def ranks(self) -> Ranks:
        return self.rules[0].ranks

    def steps(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> Steps:
        steps = Steps([], {})
        for rule in self.rules:
            if count := len(rule.pairs):
                own = slice(len(steps.amounts), len(steps.amounts) + count)
                amounts, state = rule.steps(weights[own], gradients[own])
                steps = Steps(steps.amounts + amounts, steps.state | state)
        return steps

    def prepare(self) -> None:
        for rule in self.rules:
            rule.prepare()

    def _sparse_history(self, number: int) -> SparseHistory | None:
        places = [(rule, index) for rule in self.rules for index in range(len(rule.pairs))]
        return places[number][0]._sparse_history(places[number][1])


class _RowUpdate:
    """Stands in for a weight, its gradient and its history, with only the rows that were read."""

    def __init__(self, weight: Storage, gradient: Storage, rows: Rows, history: SparseHistory):
        self._indices, self.gradient = rows.indices, gradient
        #: Those whose other rows stay.
        self.persistent = [weight, *(history.storages if history.persists else ())]
        self.stand_ins = {x: Storage(rows.values.shape, x.dtype) for x in history.storages}
        self.stand_ins |= {x: Storage.of(x.read()[rows.indices]) for x in self.persistent}
        self.stand_ins[gradient] = Storage.of(rows.values)

    def write_back(self, leave_steps: bool) -> None:
        for whole, rows in self.stand_ins.items():
            if whole in self.persistent:
                whole.write_rows(self._indices, rows.read())
            elif leave_steps or whole is not self.gradient:
                SparseRows(whole, Storage.of(self._indices), rows).leave()


class UpdatePlan:
    """One program that updates all the weights, and the rule's history in place.

    With `leave_steps`, each gradient's storage ends up holding the step, as in Caffe. The program
    adds 1 to `runs`, which tells after an interrupt whether it ran. A gradient that is not finite
    sets the error word `failed`. While that holds True, the program changes nothing else. In
    float16, such a gradient only skips the update and lowers the `scale`, as long as that can fall.

    Where a gradient is a few rows of a table and the rule allows it, the same program runs on
    copies of those rows, which `finish` then writes back.
    """

    def __init__(
        self,
        rule: UpdateRule,
        pairs: Sequence[tuple[Tensor, Tensor]],
        leave_steps: bool,
        runs: Storage,
        failed: Storage,
        scale: DynamicLossScale,
    ):
        self.weights, self.gradients = _storages(pairs)
        self._form, self._leave_steps = rule.form, leave_steps
        self._scale, self._is_scaled = scale, scale.is_used
        self._row_updates: list[_RowUpdate] = []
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
        if scale.is_used and gradients:
            finite, fails, scale_state = scale.adjusted(gradients, word)
        else:
            finite = all_finite(gradients) if gradients else full(True, (), BOOL)
            fails, scale_state = ~finite, {}
        stop = word | ~finite
        updates = {x: where(stop, x, new) for x, new in updates.items()} | scale_state
        updates |= {word: word | fails, count: count + 1}
        inputs = leaves([*old, *gradients, *updates.values()])
        self._sources = [x.storage for x in inputs if x.storage]
        self.executable = Job(Part(inputs, [], updates, updates.keys() - old)).executable()

    def serves(self, rule: UpdateRule, pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
        """Whether it still fits: settings may change, and nets swap storages to share weights."""
        same_storages = _storages(pairs) == (self.weights, self.gradients)
        return same_storages and (self._form, self._is_scaled) == (rule.form, self._scale.is_used)

    def pick_rows(self, rule: UpdateRule, backend: Backend) -> list[Storage]:
        """Choose the weights that the next call updates by rows, and give the others."""
        self._row_updates = []
        if not any(map(_PENDING, self.gradients)) or isinstance(backend, Accelerator):
            return self.weights
        for n, (weight, gradient) in enumerate(zip(self.weights, self.gradients, strict=True)):
            rows = gradient.pending
            if (
                isinstance(rows, SparseRows)
                and rows.is_few
                and (history := rule._sparse_history(n))
            ):
                self._row_updates.append(_RowUpdate(weight, gradient, rows.summed(), history))
        by_rows = {update.persistent[0] for update in self._row_updates}
        return [weight for weight in self.weights if weight not in by_rows]

    @property
    def needs_python(self) -> bool:
        return bool(self._row_updates)

    def __call__(self, backend: Backend) -> None:
        sources = self._sources
        for update in self._row_updates:
            sources = [update.stand_ins.get(x, x) for x in sources]
        self.executable(backend, sources, [])

    def finish(self) -> None:
        """Complete an update that has run and was not refused. This is safe to repeat."""
        for update in self._row_updates:
            update.write_back(self._leave_steps)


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
