"""What a solver shows every `display` iterations: the smoothed loss, its speed and its outputs."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable

import numpy as np

from dragonlite.caffe.engine.net import Net
from dragonlite.caffe.solving.progress import Progress
from dragonlite.caffe.solving.testing import outputs_of
from dragonlite.proto import Message
from dragonlite.runtime.ranks import ALONE


class Display:
    def __init__(self, param: Message, net: Net):
        self._param, self._net = param, net
        self.progress, self.ranks = Progress(), ALONE
        self.start(0, ())

    def start(self, iteration: int, losses: Iterable[float]) -> None:
        """Begin a run of steps, whose smoothing goes on from `losses`."""
        self.losses = deque(losses, maxlen=self._param.average_loss)
        self._last = time.perf_counter(), iteration

    def smoothed_loss(self, latest: float) -> float:
        """The mean over the last `average_loss` iterations, and over the ranks."""
        losses = [*self.losses, latest][-self._param.average_loss :]
        total = np.array([sum(losses) / len(losses)])
        self.ranks.add_up(total)
        return float(total[0]) / self.ranks.size

    def show(self, iteration: int, loss: float, rate: float) -> None:
        (then, done), now = self._last, time.perf_counter()
        speed = (iteration - done) / (now - then or 1)
        timing = f"{speed:g} iter/s, {now - then:g}s/{self._param.display} iters"
        self._last = now, iteration
        outputs = outputs_of(self._net)
        self.progress.displayed(iteration, timing, self.smoothed_loss(loss), outputs, rate)
