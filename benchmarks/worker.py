"""One contender on one workload, in a process of its own."""

from __future__ import annotations

import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from contenders import CONTENDERS
from timing import peak_megabytes, time_round
from workloads import Array, Workload

CHECKED_STEPS = 4
# Idle thread pools spin for a while, which would slow the next contender.
PAUSE_SECONDS = 0.15


class Worker:
    def __init__(self, name: str, workload: Workload):
        self.name = name
        #: The seconds a step in each round so far.
        self.rounds: list[float] = []
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, workload, theirs), daemon=True)
        self._process.start()
        theirs.close()
        #: The outputs of the first steps, end to end.
        self.results: Array = self._receive()

    def run_round(self) -> None:
        time.sleep(PAUSE_SECONDS)
        self._pipe.send(True)
        self.rounds.append(self._receive())

    def close(self) -> float:
        """Gives the most megabytes that the process has held."""
        self._pipe.send(False)
        peak: float = self._receive()
        self._process.join()
        return peak

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            raise SystemExit(f"{self.name} stopped without an answer") from None


def _serve(name: str, workload: Workload, pipe: Connection) -> None:
    step, batches = CONTENDERS[name].build(workload), workload.batches(CHECKED_STEPS)
    # On one batch a loss changes only through the updates, so equal losses vouch for those too.
    checked = [step(batches[0] if workload.trains else batch) for batch in batches]
    pipe.send(
        np.concatenate([outputs[key].ravel() for outputs in checked for key in sorted(outputs)])
    )
    while pipe.recv():
        pipe.send(time_round(step, batches))
    pipe.send(peak_megabytes())
