"""Reading batches ahead, in a background thread."""

from __future__ import annotations

import threading
import weakref
from queue import SimpleQueue

from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.source import Batch, BatchSource, closed_error
from dragonlite.errors import NetError

# How long stopping waits for a batch that is being read. A source that is stuck for longer, on a
# dead network disk for instance, is left to its daemon thread, so the process can still exit.
_STOP_SECONDS = 2.0


class Prefetcher:
    """Gives the batches of `source` in their order, with up to `depth` of them read in advance.

    The source now belongs to the thread: nothing else may use it.
    """

    def __init__(self, source: BatchSource, depth: int) -> None:
        self.shapes = source.shapes
        self._failure: BaseException | None = None
        # The thread must not refer to this object, or it would never be collected.
        self._worker = _Worker(source)
        self._stop = weakref.finalize(self, self._worker.stop)
        self._depth = max(depth, 1)
        self._place = self._ahead = source.place
        #: How many of the coming answers were asked for before the place was last set.
        self._stale = 0
        self._ask(self._depth)
        self._worker.start()

    @property
    def place(self) -> Place:
        """That of the next batch to be given, however far the thread has read."""
        return self._place

    @place.setter
    def place(self, place: Place) -> None:
        if place != self._place or self._failure:
            self._stale += self._depth
            self._place, self._ahead, self._failure = place, place, None
            self._ask(self._depth)

    def _ask(self, count: int) -> None:
        for _ in range(count):
            self._worker.requests.put(self._ahead)
            self._ahead = self._ahead.following()

    def next_batch(self) -> Batch:
        """An error comes in place of the batch that it spoiled. The next call tries that again."""
        if not self._stop.alive:
            raise closed_error()
        if self._failure:
            self.place = self._place
        while self._failure is None:
            if not self._worker.is_alive() and self._worker.results.empty():
                raise NetError(
                    "the thread that reads batches did not survive a fork of this process",
                    fix="build the net in the process that runs it",
                )
            result = self._worker.results.get()
            if not self._stop.alive:
                raise closed_error()
            if self._stale:
                self._stale -= 1
                continue
            self._ask(1)
            if not isinstance(result, BaseException):
                self._place = self._place.following()
                return result
            self._failure = result
        raise self._failure

    def close(self) -> None:
        self._stop()


class _Worker(threading.Thread):
    """Answers each place with its batch or its error, until it is stopped."""

    def __init__(self, source: BatchSource) -> None:
        super().__init__(name="dragonlite-prefetch", daemon=True)
        self._source = source
        self._stopping = False
        # Unlike Queue, SimpleQueue is safe to use from the garbage collector.
        self.requests: SimpleQueue[Place | None] = SimpleQueue()
        self.results: SimpleQueue[Batch | BaseException] = SimpleQueue()

    def run(self) -> None:
        try:
            while (place := self.requests.get()) and not self._stopping:
                try:
                    self._source.place = place
                    self.results.put(self._source.next_batch())
                except BaseException as error:
                    self.results.put(error)
            self.results.put(closed_error())  # wakes a consumer in another thread
        finally:
            self._source.close()

    def stop(self) -> None:
        self._stopping = True
        self.requests.put(None)
        if self.is_alive() and threading.current_thread() is not self:
            self.join(_STOP_SECONDS)
