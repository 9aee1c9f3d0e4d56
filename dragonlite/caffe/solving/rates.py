"""Learning rate policies."""

from __future__ import annotations

import sys

import numpy as np

from dragonlite.caffe.formats.weights import Plateau
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.errors import did_you_mean
from dragonlite.proto import Message

_POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid", "plateau", "multifixed")


def warm_up_rate(p: Message, iteration: int) -> float:
    return float(p.warmup_start_lr + (p.base_lr - p.warmup_start_lr) * iteration / p.warmup_iter)


class LearningRates:
    """The learning rate at each iteration, by the solver's `lr_policy`.

    `plateau` comes from SSD's fork, `multifixed` and the warm-up from Intel's, and the ramp-up and
    `min_lr` from NVIDIA's.
    """

    def __init__(self, settings: SolverSettings):
        self._settings = settings
        #: How many times the rate has dropped. Snapshots keep it.
        self.current_step = 0
        self.plateau = Plateau()

    def check(self) -> None:
        settings, p = self._settings, self._settings.proto
        if p.lr_policy not in _POLICIES:
            fix = did_you_mean(p.lr_policy, _POLICIES) or f"set it to one of {', '.join(_POLICIES)}"
            raise settings.error("lr_policy", f"unknown lr_policy {p.lr_policy!r}", fix)
        needed = {"step": "stepsize", "poly": "max_iter"}.get(p.lr_policy)
        if needed and getattr(p, needed) <= 0:
            message = f"lr_policy {p.lr_policy!r} needs a {needed}"
            raise settings.error("lr_policy", message, f"set {needed} above 0")
        if p.lr_policy == "multifixed" and not 0 < len(p.stagelr) == len(p.stageiter):
            message = "lr_policy 'multifixed' lacks some stagelr or stageiter"
            raise settings.error("lr_policy", message, "give as many of one as of the other")

    def follow_loss(self, iteration: int, smoothed: float) -> None:
        """For `plateau`: note the loss, and drop the rate after a window with no gain."""
        windows, (lowest, since) = self._settings.proto.plateau_winsize, self.plateau
        if smoothed < lowest:  # kept as float32, so that a resumed run decides alike
            lowest, since = float(np.float32(smoothed)), iteration
        if self.current_step < len(windows) and iteration >= since + windows[self.current_step]:
            self.current_step, since = self.current_step + 1, iteration
        self.plateau = Plateau(lowest, since)

    def rate(self, iteration: int) -> float:
        """The rate at `iteration`. As in Caffe, this also advances `current_step`."""
        self.check()
        with np.errstate(all="ignore"):
            return self._rate(iteration)

    def _rate(self, iteration: int) -> float:
        p = self._settings.proto
        if iteration < p.warmup_iter:
            rate = warm_up_rate(p, iteration)
        elif iteration < p.rampup_interval:
            rate = p.rampup_lr + (p.base_lr - p.rampup_lr) * (iteration / p.rampup_interval) ** 2
        elif p.lr_policy == "multifixed":
            stages = zip(p.stagelr, p.stageiter, strict=True)
            rate = next((x for x, last in stages if iteration <= last), p.stagelr[-1])
        else:
            floor = p.min_lr if p.lr_policy == "poly" else 0
            rate = (p.base_lr - floor) * self._factor(iteration, np.float64(p.gamma)) + floor
        return float(max(rate, p.min_lr) if p.min_lr else rate)

    def until_a_drop(self, iteration: int) -> int:
        """How many iterations from `iteration` come before the rate drops or the warm-up ends."""
        p = self._settings.proto
        if iteration < (warm := max(p.warmup_iter, p.rampup_interval)):
            return int(warm - iteration)
        if p.lr_policy == "step":
            return int(p.stepsize - iteration % p.stepsize)
        if p.lr_policy == "multistep" and self.current_step < len(p.stepvalue):
            return int(p.stepvalue[self.current_step] - iteration)
        return sys.maxsize

    def ahead(self, first: int, count: int) -> list[float]:
        """The rates of `count` iterations from `first`. The rate must not drop among them."""
        p = self._settings.proto
        is_warm = first >= max(p.warmup_iter, p.rampup_interval)
        if p.lr_policy in ("fixed", "step", "multistep") and is_warm:
            return [self.rate(first)] * count
        with np.errstate(all="ignore"):
            return [self._rate(first + step) for step in range(count)]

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
            case "plateau":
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
