"""Rules that turn gradients into steps. They build graphs; a function or a solver runs them."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Never, TypedDict, Unpack

import numpy as np

from dragonlite.base.attributes import CheckedSettings
from dragonlite.core.memory import Array
from dragonlite.core.revisions import revisions
from dragonlite.core.storage import Storage
from dragonlite.errors import DTypeError, FormatError, GraphError
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import equal, sign, sqrt, where
from dragonlite.ops.array import element, full
from dragonlite.runtime.mpi import world
from dragonlite.runtime.ranks import ALONE
from dragonlite.runtime.update import SavedRule, SavedWeight, SparseHistory, Steps

__all__ = ["SGD", "AdaDelta", "AdaGrad", "Adam", "AdamW", "Nesterov", "RMSProp", "Updater"]


class _Settings(TypedDict, total=False):
    weight_decay: float
    regularization: str
    clip_gradient: float | None
    scale_gradient: float


class _Options(_Settings, total=False):
    parallel: bool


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
        **options: Never,
    ):
        for unknown in options:
            raise DTypeError(
                f"{type(self).__name__} has no option {unknown!r}",
                fix=f"it takes {', '.join(setting_names(type(self)))} and parallel",
            )
        if isinstance(base_lr, Iterable) and not isinstance(base_lr, np.ndarray):
            raise GraphError(
                f"an updater's first argument is its rate, not a {type(base_lr).__name__}",
                fix=f"write {type(self).__name__}(0.01), then append((w, dw)) for each weight",
            )
        if regularization not in ("L1", "L2"):
            raise GraphError(f"unknown regularization {regularization!r}", fix="use 'L2' or 'L1'")
        self.base_lr = base_lr
        self.weight_decay = weight_decay
        self.regularization = regularization
        self.clip_gradient = clip_gradient
        self.scale_gradient = scale_gradient
        #: Has `rank`, this process's number, and `size`.
        self.ranks = world() if parallel else ALONE
        #: How many updates have been made.
        self.iteration = 0
        #: Weights whose gradients count in the clipped norm even while `lr_mult` is 0.
        self.always_counted: Container[Tensor] = ()
        #: Weights whose elements of 0 have been pruned, and stay 0.
        self._keeps_zeros: Container[Tensor] = ()
        self.appended: dict[Tensor, _Entry] = {}
        self._active: tuple[int, list[_Entry], list[float]] = -1, [], []
        self._history: dict[Tensor, list[Storage]] = {}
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
        return self.clip_gradient is None, self.regularization, frozen

    def reset(self) -> None:
        """Forget the momentum and all other history."""
        self.iteration = 0
        for storage in itertools.chain.from_iterable(self._history.values()):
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
        if effect is None or self.weight_decay * entry.decay_mult:
            return None
        return SparseHistory(self.history(entry.weight) if lr_mult else [], effect == "keeps")

    def _on_unread_rows(self) -> Literal["keeps", "clears"] | None:
        """What a step does to the history of a weight with no gradient; None if that may move."""
        return None

    def _shared_numbers(self, iteration: int) -> list[float]:
        limit = np.inf if self.clip_gradient is None else self.clip_gradient
        return [limit, self.scale_gradient, *self._settings(iteration)]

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
        numbers = self._shared_numbers(self.iteration)
        for entry, lr_mult in self._entries():
            numbers += [self.base_lr * lr_mult, self.weight_decay * entry.decay_mult]
        if numbers != self._stored:
            self._stored = []  # in case of Ctrl-C
            self._numbers.write(np.array(numbers))
            self._stored = numbers

    def steps(self, weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> Steps:
        count = 2 + len(self._settings(self.iteration))
        total = count + 2 * len(weights)
        dtype = np.result_type(*(w.dtype for w in weights))
        if (self._numbers.shape, self._numbers.dtype) != ((total,), dtype):  # graphs share them
            self._numbers, self._stored = Storage((total,), dtype), []
        vector = Tensor.leaf((total,), self._numbers.dtype, self._numbers)
        limit, scale, *settings = (element(vector, i) for i in range(count))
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
        return steps

    def _own_rate(self, rate: Tensor, w: Tensor, g: Tensor, settings: list[Tensor]) -> Tensor:
        """The rate for one weight, which is `rate` unless the rule looks at its values."""
        return rate

    def _saved(self) -> SavedRule | None:
        kind = type(self).__name__
        if _SAVED_KINDS.get(kind) is not type(self):
            return None
        settings = {name: getattr(self, name) for name in setting_names(type(self))}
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


class SGD(Updater):
    """h = momentum * h + rate * g, and then w -= h."""

    def __init__(self, base_lr: float = 0.01, momentum: float = 0.9, **options: Unpack[_Options]):
        super().__init__(base_lr, **options)
        self.momentum = momentum

    def _settings(self, iteration: int) -> list[float]:
        return [self.momentum]

    def _on_unread_rows(self) -> Literal["clears"] | None:
        return None if self.momentum else "clears"

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        velocity = settings[0] * history[0] + rate * g
        return [velocity, velocity]


class Nesterov(SGD):
    """SGD that steps from where the momentum is about to lead."""

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        (old,), (momentum,) = history, settings
        velocity = momentum * old + rate * g
        return [(1 + momentum) * velocity - momentum * old, velocity]


class AdaGrad(Updater):
    """h += g * g, and then w -= rate * g / (sqrt(h) + eps)."""

    def __init__(self, base_lr: float = 0.01, eps: float = 1e-8, **options: Unpack[_Options]):
        super().__init__(base_lr, **options)
        self.eps = eps

    def _settings(self, iteration: int) -> list[float]:
        return [self.eps]

    def _on_unread_rows(self) -> Literal["keeps"] | None:
        return "keeps" if self.eps > 0 else None

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        squares = history[0] + g * g
        return [rate * g / (sqrt(squares) + settings[0]), squares]


class RMSProp(Updater):
    """AdaGrad on a moving average of g * g, which keeps the share `decay` at each step."""

    def __init__(
        self,
        base_lr: float = 0.01,
        decay: float = 0.9,
        eps: float = 1e-8,
        **options: Unpack[_Options],
    ):
        super().__init__(base_lr, **options)
        self.decay = decay
        self.eps = eps

    def _settings(self, iteration: int) -> list[float]:
        return [self.decay, 1 - self.decay, self.eps]

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        keep, take, eps = settings
        squares = keep * history[0] + take * g * g
        return [rate * g / (sqrt(squares) + eps), squares]


class AdaDelta(RMSProp):
    """Scales g by the ratio of the recent steps' size to the recent gradients'."""

    slots = 2

    def __init__(
        self,
        base_lr: float = 1.0,
        decay: float = 0.95,
        eps: float = 1e-6,
        **options: Unpack[_Options],
    ):
        super().__init__(base_lr, decay, eps, **options)

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        keep, take, eps = settings
        squares = keep * history[0] + take * g * g
        step = g * sqrt((history[1] + eps) / (squares + eps))
        return [rate * step, squares, keep * history[1] + take * step * step]


class Adam(Updater):
    """w -= rate * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps), as in Caffe."""

    slots = 2
    _ages = True

    def __init__(
        self,
        base_lr: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        **options: Unpack[_Options],
    ):
        super().__init__(base_lr, **options)
        self.beta1 = beta1
        self.beta2 = beta2
        self.eps = eps

    def _settings(self, iteration: int) -> list[float]:
        beta1, beta2, t = self.beta1, self.beta2, iteration + 1
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise GraphError(
                f"Adam's betas are {beta1} and {beta2}", fix="keep both from 0 to below 1"
            )
        correction = math.sqrt(1 - beta2**t) / (1 - beta1**t)
        return [beta1, 1 - beta1, beta2, 1 - beta2, self.eps, correction]

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        keep_mean, take_mean, keep_square, take_square, eps, correction = settings
        mean = keep_mean * history[0] + take_mean * g
        squares = keep_square * history[1] + take_square * g * g
        return [rate * correction * mean / (sqrt(squares) + eps), mean, squares]


class AdamW(Adam):
    """Adam, with w -= rate * weight_decay * w kept apart from the moments."""

    decoupled = True


# Saved functions hold these names, and those of the settings.
_SAVED_KINDS: dict[str, type[Updater]] = {
    kind.__name__: kind for kind in (SGD, Nesterov, AdaGrad, RMSProp, AdaDelta, Adam, AdamW)
}


def setting_names(kind: type[Updater]) -> list[str]:
    own = [name for name in inspect.signature(kind).parameters if name != "options"]
    return own + list(_Settings.__annotations__)


def restored_updater(saved: SavedRule, pairs: Sequence[tuple[Tensor, Tensor]]) -> Updater:
    kind = _SAVED_KINDS.get(saved.kind)
    if kind is None or set(saved.settings) != set(setting_names(kind)):
        raise FormatError(f"no updater {saved.kind!r} has the settings {sorted(saved.settings)}")
    settings: dict[str, Any] = saved.settings
    for name, value in settings.items():
        optional = name == "clip_gradient" and value is None
        if not (optional or name == "regularization" or isinstance(value, int | float)):
            raise FormatError(f"the updater's {name} is not a number")
    updater = kind(**settings)
    updater.iteration = saved.iteration
    for (weight, gradient), (lr_mult, decay_mult, history) in zip(
        pairs, saved.weights, strict=True
    ):
        assert weight.storage is not None
        if [(x.shape, x.dtype) for x in history] != [
            (weight.storage.shape, weight.dtype)
        ] * kind.slots:
            raise FormatError("the updater's history does not fit its weights")
        updater.append((weight, gradient), lr_mult, decay_mult)
        updater._history[weight] = history
    updater.always_counted = {
        w for (w, _), x in zip(pairs, saved.weights, strict=True) if not x.lr_mult
    }
    return updater
