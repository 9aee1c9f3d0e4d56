"""Turns SIGINT, SIGHUP and SIGTERM into requests, which a solver meets between iterations."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum, auto

from dragonlite.caffe import Solver
from dragonlite.caffe.solving.solver import REQUESTS


class Effect(StrEnum):
    STOP = auto()
    SNAPSHOT = auto()
    NONE = auto()


@contextmanager
def handling_signals(solver: Solver, sigint: Effect, sighup: Effect) -> Iterator[None]:
    """Pass signals to `solver` as requests. A second Ctrl-C after a stop request aborts.

    After SIGTERM the exit status is that signal's, so that a scheduler knows there is more to do.
    """
    requests: dict[int, str] = {signal.SIGINT: sigint.value, signal.SIGTERM: "suspend"}
    if hasattr(signal, "SIGHUP"):  # Windows has none
        requests[signal.SIGHUP] = sighup.value
    received: set[int] = set()

    def handle(number: int, frame: object) -> None:
        request = requests[number]
        if number == signal.SIGINT and request == Effect.STOP and number in received:
            raise KeyboardInterrupt
        received.add(number)
        if request != Effect.NONE:
            solver.request = max(solver.request, request, key=REQUESTS.index)

    with ExitStack() as restore:
        for number in requests:
            restore.callback(signal.signal, number, signal.signal(number, handle))
        yield
    if signal.SIGTERM in received:
        raise SystemExit(128 + signal.SIGTERM)
