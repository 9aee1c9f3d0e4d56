"""Learning-rate schedules. Each maps the count of updates so far to a factor for `base_lr`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from dragonlite.base.attributes import CheckedSettings
from dragonlite.ops.settings import number, one_of, whole_number

__all__ = ["Cosine", "Plateau", "Steps", "WarmUp"]

Schedule: TypeAlias = Callable[[int], float]


def state_of_schedule(schedule: Any) -> Any:
    return schedule.state_dict() if hasattr(schedule, "state_dict") else None


class _Schedule(CheckedSettings):
    def state_dict(self) -> dict[str, Any]:
        """The state to save. It is empty for a schedule that depends only on the update count."""
        return {}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave."""


class WarmUp(_Schedule):
    """A factor that rises linearly to 1 over `steps` updates. The schedule `then` follows."""

    def __init__(self, steps: int, then: Schedule | None = None):
        self.steps, self.then = whole_number(steps, "steps", 0), then

    def __call__(self, step: int) -> float:
        if step < self.steps:
            return (step + 1) / self.steps
        return 1.0 if self.then is None else self.then(step - self.steps)

    def state_dict(self) -> dict[str, Any]:
        return {"then": state_of_schedule(self.then)}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        load_schedule(self.then, values["then"])


class Cosine(_Schedule):
    """A factor that falls from 1 to `floor` along half a cosine over `steps` updates, and stays."""

    def __init__(self, steps: int, floor: float = 0.0):
        self.steps, self.floor = whole_number(steps, "steps", 1), number(floor, "floor", 0)

    def __call__(self, step: int) -> float:
        share = (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2
        return self.floor + (1 - self.floor) * share


class Steps(_Schedule):
    """Step decay: multiplies the rate by `factor` every `at` updates, or at each listed count."""

    def __init__(self, at: int | Sequence[int], factor: float = 0.1):
        self.at = (
            [whole_number(x, "a step", 0) for x in at]
            if isinstance(at, Iterable)
            else whole_number(at, "the steps", 1)
        )
        self.factor = number(factor, "factor", 0)

    def __call__(self, step: int) -> float:
        return self.factor ** (
            step // self.at if isinstance(self.at, int) else sum(x <= step for x in self.at)
        )


class Plateau(_Schedule):
    """Multiplies the rate by `factor` after more than `patience` observations with no new best.

    A new best is lower, or with `mode="max"` higher, by a share `threshold`.
    """

    def __init__(
        self,
        factor: float = 0.1,
        patience: int = 10,
        mode: str = "min",
        threshold: float = 1e-4,
        floor: float = 0.0,
    ):
        self.factor, self.patience = (
            number(factor, "factor", 0, 1),
            whole_number(patience, "patience", 0),
        )
        self.mode, self.threshold = (
            one_of(mode, "mode", ("min", "max")),
            number(threshold, "threshold", 0),
        )
        self.floor = number(floor, "floor", 0)
        self._present = 1.0
        self._best: float | None = None
        self._waited = 0

    def observe(self, value: float) -> None:
        """Take a new figure, such as an epoch's validation loss."""
        value, best = float(value) * (1 if self.mode == "min" else -1), self._best
        if value < (math.inf if best is None else best - abs(best) * self.threshold):
            self._best, self._waited = value, 0
        elif self._waited == self.patience:
            self._present, self._waited = max(self._present * self.factor, self.floor), 0
        else:
            self._waited += 1

    def __call__(self, step: int) -> float:
        return self._present

    def state_dict(self) -> dict[str, Any]:
        return {"factor": self._present, "best": self._best, "waited": self._waited}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        self._present, self._best, self._waited = values["factor"], values["best"], values["waited"]


def load_schedule(schedule: Any, values: Any) -> None:
    if values and hasattr(schedule, "load_state_dict"):
        schedule.load_state_dict(values)
