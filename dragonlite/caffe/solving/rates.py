"""Learning rate policies."""

from __future__ import annotations

import sys

import numpy as np

from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.errors import did_you_mean

_POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid")


class LearningRates:
    """The rate at each iteration."""

    def __init__(self, settings: SolverSettings):
        self._settings = settings
        #: How many times the rate has dropped. Snapshots keep it.
        self.current_step = 0

    def check(self) -> None:
        settings, p = self._settings, self._settings.proto
        if p.lr_policy not in _POLICIES:
            fix = did_you_mean(p.lr_policy, _POLICIES) or f"set it to one of {', '.join(_POLICIES)}"
            raise settings.error("lr_policy", f"unknown lr_policy {p.lr_policy!r}", fix)
        needed = {"step": "stepsize", "poly": "max_iter"}.get(p.lr_policy)
        if needed and getattr(p, needed) <= 0:
            message = f"lr_policy {p.lr_policy!r} needs a {needed}"
            raise settings.error("lr_policy", message, f"set {needed} above 0")

    def rate(self, iteration: int) -> float:
        self.check()
        p = self._settings.proto
        with np.errstate(all="ignore"):
            return float(p.base_lr * self._factor(iteration, np.float64(p.gamma)))

    def until_a_drop(self, iteration: int) -> int:
        """How many iterations from this one on leave `current_step` as this one does."""
        p = self._settings.proto
        if p.lr_policy == "step":
            return int(p.stepsize - iteration % p.stepsize)
        if p.lr_policy == "multistep" and self.current_step < len(p.stepvalue):
            return int(p.stepvalue[self.current_step] - iteration)
        return sys.maxsize

    def ahead(self, first: int, count: int) -> list[float]:
        """The rates for so many iterations from `first`, among which there is no drop."""
        p = self._settings.proto
        if p.lr_policy in ("fixed", "step", "multistep"):
            return [self.rate(first)] * count
        base, gamma = p.base_lr, np.float64(p.gamma)
        with np.errstate(all="ignore"):
            return [base * self._factor(first + step, gamma) for step in range(count)]

    def _factor(self, iteration: int, gamma: np.float64) -> np.float64 | float:
        p = self._settings.proto
        match p.lr_policy:
            case "step":
                self.current_step = iteration // int(p.stepsize)
                return gamma**self.current_step
            case "multistep":
                if (
                    self.current_step < len(p.stepvalue)
                    and iteration >= p.stepvalue[self.current_step]
                ):
                    self.current_step += 1
                return gamma**self.current_step
            case "exp":
                return gamma**iteration
            case "inv":
                return np.float64((1 + gamma * iteration) ** -p.power)
            case "poly":  # beyond max_iter Caffe's rate is NaN or negative
                return float(max(1 - iteration / p.max_iter, 0) ** p.power)
            case "sigmoid":
                return float(1 / (1 + np.exp(-gamma * (iteration - p.stepsize))))
        return 1.0
