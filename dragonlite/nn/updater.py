"""What all updaters share: their weights, rates, decay, clipping and history."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Never, Self, TypedDict, cast

import numpy as np

from dragonlite.base.attributes import CheckedSettings
from dragonlite.base.interrupts import to_the_end
from dragonlite.core.memory import Array
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.errors import ArgumentError, DTypeError, GraphError, ShapeError
from dragonlite.graph.checks import require_tensor
from dragonlite.graph.gradient import gradients_or_zeros
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model, Training, training_of
from dragonlite.nn.schedules import Schedule, load_schedule, state_of_schedule
from dragonlite.ops.arithmetic import equal, sign, sqrt, where
from dragonlite.ops.array import element, full
from dragonlite.ops.settings import number, one_of, whole_number
from dragonlite.runtime.mpi import world
from dragonlite.runtime.ranks import ALONE
from dragonlite.runtime.update import SavedRule, SavedWeight, SparseHistory, Steps


class _Settings(TypedDict, total=False):
    weight_decay: float
    regularization: str
    clip_gradient: float | None
    scale_gradient: float
    arithmetic: str


class Options(_Settings, total=False):
    parallel: bool
    schedule: Schedule | None
    accumulate: int
    average: float | str | None


@dataclass(frozen=True)
class _Entry:
    weight: Tensor
    gradient: Tensor
    stated_lr_mult: float
    decay_mult: float

    @property
    def lr_mult(self) -> float:
        assigned = self.weight.resolved().lr_mult
        return self.stated_lr_mult if assigned is None else assigned


class Updater(CheckedSettings):
    """What all rules share. In Caffe's order: clip, scale, add the decay, apply the rule.

    `clip_gradient`, if not None, limits the L2 norm of all the gradients together.
    `regularization` is "L2" or "L1". The numbers may be changed between steps, with no recompiling.
    With `parallel`, gradients are first averaged over the processes that mpiexec started.

    `schedule(updates so far)` multiplies the rate. With `accumulate`, only every so many steps
    make an update, by the mean of their gradients. `average` keeps a moving average of the weights
    with this decay, or their plain "mean". `arithmetic` is "caffe" or "pytorch".
    """

    #: How many arrays of history the rule keeps for each weight.
    slots: ClassVar[int] = 1
    #: Whether the decay shrinks the weights directly, and is kept from the rule.
    decoupled: ClassVar[bool] = False
    #: Whether the rule's own numbers depend on the iteration.
    _ages: ClassVar[bool] = False

    def __init__(
        self,
        base_lr: float = 0.01,
        *,
        weight_decay: float = 0.0,
        regularization: str = "L2",
        clip_gradient: float | None = None,
        scale_gradient: float = 1.0,
        parallel: bool = False,
        schedule: Schedule | None = None,
        accumulate: int = 1,
        average: float | str | None = None,
        arithmetic: str = "caffe",
        **options: Never,
    ):
        for unknown in options:
            raise DTypeError(
                f"{type(self).__name__} has no option {unknown!r}",
                fix=(
                    f"it takes {', '.join(setting_names(type(self)))}, "
                    "schedule, accumulate, average and parallel"
                ),
            )
        if isinstance(base_lr, Iterable) and not isinstance(base_lr, np.ndarray):
            raise GraphError(
                f"an updater's first argument is its rate, not a {type(base_lr).__name__}",
                fix=f"write {type(self).__name__}(0.01), then minimize(loss, model)",
            )
        if regularization not in ("L1", "L2"):
            raise GraphError(f"unknown regularization {regularization!r}", fix="use 'L2' or 'L1'")
        self.base_lr = base_lr
        self.weight_decay = weight_decay
        self.regularization = regularization
        self.clip_gradient = clip_gradient
        self.scale_gradient = scale_gradient
        if not (schedule is None or callable(schedule)):
            raise DTypeError(
                f"a schedule cannot be {schedule!r}", fix="use one of dragonlite.schedules"
            )
        self.schedule = schedule
        self.accumulate = whole_number(accumulate, "accumulate", 1)
        self.average = (
            average if average in (None, "mean") else number(cast(float, average), "average", 0, 1)
        )
        self.arithmetic = one_of(arithmetic, "arithmetic", ("caffe", "pytorch"))
        #: Has `rank`, this process's number, and `size`.
        self.ranks = world() if parallel else ALONE
        #: How many steps have been made.
        self.iteration = 0
        #: Weights whose gradients count in the clipped norm even while `lr_mult` is 0.
        self.always_counted: Container[Tensor] = ()
        #: Weights whose elements of 0 have been pruned, and stay 0.
        self._keeps_zeros: Container[Tensor] = ()
        self.appended: dict[Tensor, _Entry] = {}
        self._active: tuple[int, list[_Entry], list[float]] = -1, [], []
        self._history: dict[Tensor, list[Storage]] = {}
        #: Each weight's sum of gradients and its average, by those words, once they are needed.
        self._extras: dict[Tensor, dict[str, Storage]] = {}
        #: From `load_state_dict`, by position, for weights that are yet to be appended.
        self._awaited: dict[int, Mapping[str, Any]] = {}
        self._shows_averages = False
        self._numbers = Storage()
        self._stored: list[float] = []

    def _remedy_for(self, name: str) -> str:
        return f"its settings are {', '.join(setting_names(type(self)))}"

    def append(
        self, pair: tuple[Tensor, Tensor], lr_mult: float = 1, decay_mult: float = 1
    ) -> None:
        """Train a weight, given as (weight, gradient), with multiples of the rate and the decay."""
        if not isinstance(pair, Sequence) or [isinstance(x, Tensor) for x in pair] != [True, True]:
            raise GraphError("append takes one pair of tensors", fix="write append((w, dw))")
        if pair[0] in self.appended:
            raise GraphError(f"{pair[0].label} is in the updater already", fix="add its gradients")
        self.appended[pair[0]] = _Entry(*pair, lr_mult, decay_mult)
        revisions.advance()
        if (saved := self._awaited.pop(len(self.appended) - 1, None)) is not None:
            self._load_weight(pair[0], saved)

    def minimize(
        self,
        loss: Tensor,
        parameters: Model | Tensor | Iterable[Tensor] | Mapping[Any, Tensor],
        lr_mult: float = 1,
        decay_mult: float = 1,
    ) -> Self:
        """Append each of a model's parameters, or of these, with its gradient.

        Returns the updater.
        """
        require_tensor(loss, "the loss")
        if isinstance(parameters, Model):
            training = training_of(parameters)
        else:
            listed = parameters.values() if isinstance(parameters, Mapping) else parameters
            training = dict.fromkeys([listed] if isinstance(listed, Tensor) else listed, Training())
        if not training or not all(isinstance(x, Tensor) for x in training):
            message, fix = "minimize was given no variables", "give a model, or its parameters()"
            raise DTypeError(message, origin=current_origin(), fix=fix)
        gradients = gradients_or_zeros(loss, list(training), needs_one=True)
        for (weight, own), gradient in zip(training.items(), gradients, strict=True):
            self.append((weight, gradient), own.lr_mult * lr_mult, own.decay_mult * decay_mult)
        return self

    @property
    def rate(self) -> float:
        """The rate of the next update: `base_lr`, times the schedule's factor."""
        if self.schedule is None:
            return self.base_lr
        return self.base_lr * self.schedule(self.iteration // self.accumulate)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """In the block, each weight has its `average` for a value."""
        if self.average is None:
            raise GraphError("the updater keeps no average", fix="make it with average=0.999")
        known = self._extras.items() if self.iteration >= self.accumulate else ()
        averages = {weight._held(): own["average"] for weight, own in known if "average" in own}
        trained = {weight: weight.read().copy() for weight in averages}
        shown, self._shows_averages = self._shows_averages, True
        try:
            _write({weight: average.read() for weight, average in averages.items()})
            yield
        finally:
            to_the_end(lambda: _write(trained))
            self._shows_averages = shown

    def state_dict(self) -> dict[str, Any]:
        """All that its next steps depend on.

        Weights go by the order in which they were appended.
        """
        self._require_trained_weights()
        weights: list[Mapping[str, Any]] = []
        for weight in (x.resolved() for x in self.appended):
            own = {name: x.read().copy() for name, x in self._extras.get(weight, {}).items()}
            weights.append(
                own | {"history": [x.read().copy() for x in self._history.get(weight, ())]}
            )
        return {
            "kind": type(self).__name__,
            "settings": {
                name: getattr(self, name)
                for name in setting_names(type(self))
                if hasattr(self, name)
            },
            "iteration": self.iteration,
            "schedule": state_of_schedule(self.schedule),
            "weights": weights + list(self._awaited.values()),
        }

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave. An empty updater keeps the history for its later weights."""
        saved, weights = values["weights"], [x.resolved() for x in self.appended]
        if values["kind"] != type(self).__name__ or (
            weights and saved and len(saved) != len(weights)
        ):
            raise ArgumentError(
                (
                    f"the state is {values['kind']}'s for {len(saved)} weights, "
                    f"not {type(self).__name__}'s for {len(weights)}"
                ),
                fix="make the updater as it was made then",
            )
        for weight, own in zip(weights, saved, strict=False):
            _require_fit(weight, own)
        self.reset()
        vars(self).update(values["settings"], iteration=values["iteration"])
        load_schedule(self.schedule, values["schedule"])
        self._awaited = {} if weights else dict(enumerate(saved))
        for weight, own in zip(weights, saved, strict=False):
            self._load_weight(weight, own)

    def _load_weight(self, weight: Tensor, saved: Mapping[str, Any]) -> None:
        _require_fit(weight, saved)
        for storage, array in zip(
            self.history(weight) if saved["history"] else (), saved["history"], strict=True
        ):
            storage.write(array)
        for name in saved.keys() - {"history"}:
            self._extra(weight, name).write(saved[name])

    def _extra(self, weight: Tensor, name: str) -> Storage:
        value, own = weight._held(), self._extras.setdefault(weight.resolved(), {})
        if name not in own:
            own[name] = (
                Storage.of(value.read()) if name == "average" else Storage(value.shape, value.dtype)
            )
        return own[name]

    def _require_trained_weights(self) -> None:
        if self._shows_averages:
            raise GraphError(
                "the weights hold their averages now", fix="leave the averaged() block first"
            )

    def _entries(self) -> Iterator[tuple[_Entry, float]]:
        """Those in use, each with its `lr_mult`."""
        if self._active[0] != (revision := revisions.latest):
            entries = self.appended.values()
            used = [x for x in entries if x.lr_mult or x.weight in self.always_counted]
            self._active = revision, used, [entry.lr_mult for entry in used]
        return zip(*self._active[1:], strict=True)

    @property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight and its gradient, but for those whose `lr_mult` is 0."""
        return [(entry.weight, entry.gradient) for entry, _ in self._entries()]

    @property
    def form(self) -> Hashable:
        frozen = tuple([not lr_mult for _, lr_mult in self._entries()])
        return (
            self.clip_gradient is None,
            self.regularization,
            frozen,
            self.arithmetic,
            self.accumulate > 1,
            self.average is None,
        )

    def reset(self) -> None:
        """Forget the momentum and all other history."""
        self.iteration = 0
        extras = (own.values() for own in self._extras.values())
        for storage in itertools.chain(*self._history.values(), *extras):
            storage.clear()

    def history(self, weight: Tensor) -> list[Storage]:
        weight = weight.resolved()
        if weight not in self._history:
            value = weight.storage
            assert value is not None
            self._history[weight] = [Storage(value.shape, value.dtype) for _ in range(self.slots)]
        return self._history[weight]

    def _sparse_history(self, number: int) -> SparseHistory | None:
        (entry, lr_mult), effect = list(self._entries())[number], self._on_unread_rows()
        dense = self.accumulate > 1 or self.average is not None
        if effect is None or dense or self.weight_decay * entry.decay_mult:
            return None
        return SparseHistory(self.history(entry.weight) if lr_mult else [], effect == "keeps")

    def _on_unread_rows(self) -> Literal["keeps", "clears"] | None:
        """What a step does to the history of a weight with no gradient; None if that may move."""
        return None

    def _shared_numbers(self, iteration: int) -> list[float]:
        limit = np.inf if self.clip_gradient is None else self.clip_gradient
        updates, waiting = divmod(iteration, self.accumulate)
        due = waiting + 1 == self.accumulate
        decay = updates / (updates + 1) if isinstance(self.average, str) else self.average or 0
        share = due * (1 - decay if updates else 1)  # an average starts with the first update
        return [
            limit,
            self.scale_gradient,
            1 / self.accumulate,
            due,
            share,
            *self._settings(updates),
        ]

    def _numbers_ahead(self, rates: Sequence[float]) -> tuple[Storage, Array]:
        """Where `prepare` stores its numbers, and what it would for the steps with these rates."""
        self._stored = []
        lr_mults, decays = np.array(
            [(x, entry.decay_mult) for entry, x in self._entries()], float
        ).T
        own = np.empty((len(rates), len(lr_mults), 2))
        own[..., 0], own[..., 1] = np.outer(rates, lr_mults), self.weight_decay * decays
        steps = range(self.iteration, self.iteration + (len(rates) if self._ages else 1))
        shared = np.array([self._shared_numbers(step) for step in steps], float)
        shared = np.broadcast_to(shared, (len(rates), shared.shape[1]))
        return self._numbers, np.hstack([shared, own.reshape(len(rates), -1)])

    def prepare(self) -> None:
        self._require_trained_weights()
        numbers, rate = self._shared_numbers(self.iteration), self.rate
        for entry, lr_mult in self._entries():
            numbers += [rate * lr_mult, self.weight_decay * entry.decay_mult]
        if numbers != self._stored:
            self._stored = []  # in case of Ctrl-C
            self._numbers.write(np.array(numbers))
            self._stored = numbers

    def steps(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> Steps:
        count = len(self._shared_numbers(self.iteration))
        total = count + 2 * len(weights)
        dtype = np.result_type(*(w.dtype for w in weights))
        if (self._numbers.shape, self._numbers.dtype) != ((total,), dtype):  # graphs share them
            self._numbers, self._stored = Storage((total,), dtype), []
        vector = Tensor.leaf((total,), self._numbers.dtype, self._numbers)
        limit, scale, each, due, share, *settings = (element(vector, i) for i in range(count))

        def extras(name: str) -> list[Tensor]:
            pairs = zip(weights, self._entries(), strict=True)
            return [
                Tensor.leaf(w.shape, w.dtype, self._extra(x.weight, name)) for w, (x, _) in pairs
            ]

        sums = {}
        if self.accumulate > 1:
            sums = {old: old + g for old, g in zip(extras("sum"), gradients, strict=True)}
            gradients = [total * each.astype(total.dtype) for total in sums.values()]
        if self.clip_gradient is not None:
            norm = sqrt(
                sum((g * g).sum() for g in gradients[1:]) + (gradients[0] * gradients[0]).sum()
            )
            scale = scale * where(norm > limit, limit / norm, 1)

        steps = Steps([], {})
        for index, (entry, lr_mult) in enumerate(self._entries()):
            w, g = weights[index], gradients[index]
            if not lr_mult:  # stored momentum must not move it
                steps.amounts.append(full(0, w.shape, w.dtype))
                continue
            rate, decay = (element(vector, count + 2 * index + i) for i in range(2))
            rate = self._own_rate(rate, w, g * scale, settings)
            pull = decay * (w if self.regularization == "L2" else sign(w))
            g = g * scale if self.decoupled else g * scale + pull
            old = [Tensor.leaf(w.shape, w.dtype, s) for s in self.history(entry.weight)]
            amount, *new = (x.astype(w.dtype) for x in self._rule(g, rate, old, settings))
            amount = amount + (rate * pull).astype(w.dtype) if self.decoupled else amount
            pruned = entry.weight in self._keeps_zeros
            steps.amounts.append(where(equal(w, 0), 0, amount) if pruned else amount)
            steps.state.update(zip(old, new, strict=True))
        if sums:
            state = {old: where(due, new, old) for old, new in steps.state.items()}
            state |= {old: where(due, 0, total) for old, total in sums.items()}
            steps = Steps([where(due, amount, 0) for amount in steps.amounts], state)
        if self.average is not None:
            for mean, w, amount in zip(extras("average"), weights, steps.amounts, strict=True):
                steps.state[mean] = mean + (w - amount - mean) * share.astype(w.dtype)
        return steps

    def _own_rate(self, rate: Tensor, w: Tensor, g: Tensor, settings: list[Tensor]) -> Tensor:
        """The rate for one weight, which is `rate` unless the rule looks at its values."""
        return rate

    def _saved(self) -> SavedRule | None:
        kind = type(self).__name__
        if type(self).__module__ != "dragonlite.nn.updaters":
            return None
        if self.schedule is not None or self.accumulate > 1 or self.average is not None:
            message = (
                "the function cannot be saved: its updater has a schedule, accumulate or average"
            )
            raise GraphError(message, fix="use dragonlite.save_checkpoint")
        settings = {name: getattr(self, name) for name in setting_names(type(self))}
        if self.arithmetic == "caffe":  # so that a release without the setting can read the file
            del settings["arithmetic"]
        weights = [
            SavedWeight(lr_mult, entry.decay_mult, self.history(entry.weight))
            for entry, lr_mult in self._entries()
        ]
        return SavedRule(kind, settings, self.iteration, weights)

    def _settings(self, iteration: int) -> list[float]:
        """The rule's own numbers for the step after so many."""
        raise NotImplementedError

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        """The step, then the new history."""
        raise NotImplementedError


def _write(values: Mapping[Storage, Array]) -> None:
    for storage, array in values.items():
        storage.write(array)


def _require_fit(weight: Tensor, saved: Mapping[str, Any]) -> None:
    for array in (*saved["history"], *(saved[name] for name in saved.keys() - {"history"})):
        if array.shape != weight._held().shape:
            message = (
                f"{weight.label} has shape {weight._held().shape}, but its history {array.shape}"
            )
            raise ShapeError(message, fix="append the same weights, in the same order")


def setting_names(kind: type[Updater]) -> list[str]:
    own = [name for name in inspect.signature(kind).parameters if name != "options"]
    return own + list(_Settings.__annotations__)
