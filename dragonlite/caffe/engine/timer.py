"""`Timer`: pycaffe's stopwatch."""

from __future__ import annotations

import time

from dragonlite.caffe.engine.mode import current_backend


class Timer:
    """A stopwatch. On a GPU it waits for the queued work, as it starts and as it stops."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        """Start from zero, unless it is running."""
        if self._started is None:
            self._started = _now()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds, self._started = _now() - self._started, None

    @property
    def ms(self) -> float:
        """The length of the last run. Reading this stops the timer."""
        self.stop()
        return 1000 * self._seconds


def _now() -> float:
    current_backend().synchronize()
    return time.perf_counter()
