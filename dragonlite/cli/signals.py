"""Turns SIGINT and SIGHUP into requests, which a solver meets between iterations."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum, auto

from dragonlite.caffe import Solver


class Effect(StrEnum):
    STOP = auto()
    SNAPSHOT = auto()
    NONE = auto()


@contextmanager
def handling_signals(solver: Solver, sigint: Effect, sighup: Effect) -> Iterator[None]:
    """A Ctrl-C aborts if an earlier one has asked the solver to stop."""
    effects: dict[int, Effect] = {signal.SIGINT: sigint}
    if hasattr(signal, "SIGHUP"):  # Windows has none
        effects[signal.SIGHUP] = sighup
    interrupted = False

    def handle(number: int, frame: object) -> None:
        nonlocal interrupted
        effect = effects[number]
        if number == signal.SIGINT and effect is Effect.STOP:
            if interrupted:
                raise KeyboardInterrupt
            interrupted = True
        if effect is not Effect.NONE and solver.request != Effect.STOP:
            solver.request = effect.value

    with ExitStack() as restore:
        for number in effects:
            restore.callback(signal.signal, number, signal.signal(number, handle))
        yield
