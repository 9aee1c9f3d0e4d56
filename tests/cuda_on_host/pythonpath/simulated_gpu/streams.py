"""Streams whose work runs as late as CUDA allows, so that a missing wait gives a wrong answer."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from . import faults

Work = Callable[[], object]

# A real queue is finite too. Without a limit, a loop that never waits would fill the memory.
QUEUE_DEPTH = 1024
# Polling must succeed in the end, but CuPy polls once after every upload, which must not.
POLLS_BEFORE_PROGRESS = 32

_busy: dict["Stream", None] = {}  # streams with queued work, the most recently used last
_running: list["Stream"] = []


@dataclass
class Capture:
    """The work recorded for a graph, in the order in which it was issued."""

    work: list[Work] = field(default_factory=list)
    streams: list["Stream"] = field(default_factory=list)
    invalidated: bool = False

    def join(self, stream: "Stream") -> None:
        if stream.capture is not self:
            stream.capture = self
            self.streams.append(stream)

    def end(self) -> None:
        while self.streams:
            self.streams.pop().capture = None


class Stream:
    def __init__(self, non_blocking: bool = False, priority: int = 0) -> None:
        self.non_blocking = non_blocking
        self.priority = priority
        self.capture: Capture | None = None
        self.issued = 0
        self.finished = 0
        self._queue: deque[Work] = deque()
        self._polls = itertools.count(1)

    def enqueue(self, work: Work) -> None:
        if self.capture:
            self.capture.work.append(work)
            return
        for other in self._implicit_dependencies():
            self._append(lambda other=other, position=other.issued: other.run_until(position))
        self._append(work)
        self.run_until(self.issued - QUEUE_DEPTH)

    def run_until(self, position: int) -> None:
        while self.finished < position:
            work = self._queue.popleft()
            _running.append(self)
            try:
                work()
            except faults.Fault as fault:
                faults.defer(fault)
            finally:
                _running.pop()
                self.finished += 1
        if not self._queue:
            _busy.pop(self, None)

    def finish(self) -> None:
        if self is DEFAULT:
            self.enqueue(lambda: None)  # waiting for it also waits for the blocking streams
        self.run_until(self.issued)

    def poll(self, position: int) -> bool:
        if self.finished < position and next(self._polls) % POLLS_BEFORE_PROGRESS == 0:
            self.run_until(position)
        return self.finished >= position

    def _append(self, work: Work) -> None:
        self._queue.append(work)
        self.issued += 1
        _busy.pop(self, None)
        _busy[self] = None

    def _implicit_dependencies(self) -> list["Stream"]:
        """The default stream and the blocking streams wait for each other."""
        if self is DEFAULT:
            return [other for other in list(_busy) if other is not self and not other.non_blocking]
        return [DEFAULT] if DEFAULT in _busy and not self.non_blocking else []


DEFAULT = Stream()


@dataclass
class Event:
    """A position in a stream. One that was never recorded has already happened."""

    stream: Stream = DEFAULT
    position: int = 0
    capture: Capture | None = None
    time: float = 0.0

    def record(self, stream: Stream) -> None:
        self.capture = stream.capture
        if not self.capture:
            stream.enqueue(self._note_time)
            self.stream, self.position = stream, stream.issued

    def hold_back(self, waiter: Stream) -> None:
        if self.capture and self.capture.streams:
            self.capture.join(waiter)
        else:
            stream, position = self.stream, self.position  # a later record must not move the wait
            waiter.enqueue(lambda: stream.run_until(position))

    def _note_time(self) -> None:
        self.time = time.perf_counter()


def finish_all() -> None:
    # Latest first: a consumer that did not wait for its producer then runs before it.
    for stream in reversed(list(_busy)):
        stream.run_until(stream.issued)


def is_running() -> bool:
    return bool(_running)
