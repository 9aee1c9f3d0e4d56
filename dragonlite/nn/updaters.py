"""The rules that turn gradients into steps. They build graphs; a function or a solver runs them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, Unpack

from dragonlite.errors import FormatError, GraphError
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.updater import Options, Updater, setting_names
from dragonlite.ops.arithmetic import sqrt
from dragonlite.runtime.update import SavedRule

__all__ = ["SGD", "AdaDelta", "AdaGrad", "Adam", "AdamW", "Nesterov", "RMSProp", "Updater"]


class SGD(Updater):
    """h = momentum * h + rate * g, and then w -= h. PyTorch applies the rate to h instead."""

    def __init__(self, base_lr: float = 0.01, momentum: float = 0.9, **options: Unpack[Options]):
        super().__init__(base_lr, **options)
        self.momentum = momentum

    def _settings(self, iteration: int) -> list[float]:
        return [self.momentum]

    def _on_unread_rows(self) -> Literal["clears"] | None:
        return None if self.momentum else "clears"

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        if self.arithmetic == "pytorch":
            velocity = settings[0] * history[0] + g
            return [rate * velocity, velocity]
        velocity = settings[0] * history[0] + rate * g
        return [velocity, velocity]


class Nesterov(SGD):
    """SGD that steps from where the momentum is about to lead."""

    def _rule(
        self, g: Tensor, rate: Tensor, history: list[Tensor], settings: list[Tensor]
    ) -> list[Tensor]:
        (old,), (momentum,) = history, settings
        if self.arithmetic == "pytorch":
            velocity = momentum * old + g
            return [rate * (g + momentum * velocity), velocity]
        velocity = momentum * old + rate * g
        return [(1 + momentum) * velocity - momentum * old, velocity]


class AdaGrad(Updater):
    """h += g * g, and then w -= rate * g / (sqrt(h) + eps)."""

    def __init__(self, base_lr: float = 0.01, eps: float = 1e-8, **options: Unpack[Options]):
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
        **options: Unpack[Options],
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
        **options: Unpack[Options],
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
        **options: Unpack[Options],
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
        # PyTorch adds eps after correcting v, and Caffe before.
        eps = self.eps * (math.sqrt(1 - beta2**t) if self.arithmetic == "pytorch" else 1)
        return [beta1, 1 - beta1, beta2, 1 - beta2, eps, correction]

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


def restored_updater(saved: SavedRule, pairs: Sequence[tuple[Tensor, Tensor]]) -> Updater:
    kind = _SAVED_KINDS.get(saved.kind)
    if kind is None or {"arithmetic", *saved.settings} != set(setting_names(kind)):
        raise FormatError(f"no updater {saved.kind!r} has the settings {sorted(saved.settings)}")
    settings: dict[str, Any] = saved.settings
    for name, value in settings.items():
        optional = name == "clip_gradient" and value is None
        if not (
            optional or name in ("regularization", "arithmetic") or isinstance(value, int | float)
        ):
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
