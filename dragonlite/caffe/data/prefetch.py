"""Reading batches ahead, in a background thread.

Ctrl-C can stop the consumer between any two lines. So it holds no lock, changes shared state only
by single assignments, and never takes a signal for an answer: it looks for its batch, and sleeps
only while that is missing.
"""

from __future__ import annotations

import os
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
        self._process = os.getpid()
        # The thread must not refer to this object, or it would never be collected.
        self._worker = _Worker(source, max(depth, 1))
        self._stop = weakref.finalize(self, self._worker.stop)
        self._worker.start()

    @property
    def place(self) -> Place:
        """The place of the next batch to be given, however far the thread has read."""
        return self._worker.buffer.wanted

    @place.setter
    def place(self, place: Place) -> None:
        if place != self.place or self._worker.buffer.failed:
            self._worker.buffer = _Buffer(place)
            self._worker.work_waiting.notify()

    def next_batch(self) -> Batch:
        """The batch at `place`. If reading it failed, that error is raised; later calls retry."""
        self.place = place = self.place  # after an error, this reads everything again
        buffer = self._worker.buffer
        result = self._wait_for(buffer, place)
        if isinstance(result, BaseException):
            buffer.failed = True
            del buffer.results[place]  # or the thread would keep us alive, through the traceback
            raise result
        # In this order, since the thread reads no batch twice: an interrupt between the two may
        # leave a spare batch in the buffer, but never leaves the wanted one missing.
        buffer.wanted = place.following()
        del buffer.results[place]
        self._worker.work_waiting.notify()
        return result

    def close(self) -> None:
        self._stop()

    def _wait_for(self, buffer: _Buffer, place: Place) -> Batch | BaseException:
        while self._stop.alive:
            if place in buffer.results:
                return buffer.results[place]
            # Not Thread.is_alive, which an interrupt can leave False for a running thread.
            if os.getpid() != self._process:
                raise NetError(
                    "the thread that reads batches did not survive a fork of this process",
                    fix="build the net in the process that runs it",
                )
            self._worker.work_waiting.notify()  # an interrupted call may not have
            self._worker.result_waiting.wait()
        raise closed_error()


class _Buffer:
    """The batches read ahead from one starting place. Setting the place replaces the buffer."""

    def __init__(self, start: Place) -> None:
        #: The next batch to give. Only the consumer changes it.
        self.wanted = start
        #: The next batch to read. Only the thread changes it.
        self.unread = start
        self.results: dict[Place, Batch | BaseException] = {}
        #: Whether the error of the wanted batch has been raised.
        self.failed = False


class _Wakeup:
    """Wakes one waiting thread, which then checks again for what it needs.

    Unlike `threading.Event` it takes no lock in Python, so neither an interrupt nor the garbage
    collector can leave it stuck.
    """

    def __init__(self) -> None:
        self._signals: SimpleQueue[None] = SimpleQueue()

    def notify(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def wait(self) -> None:
        self._signals.get()


class _Worker(threading.Thread):
    """Keeps `buffer` filled with the next `depth` batches or their errors, until it is stopped."""

    def __init__(self, source: BatchSource, depth: int) -> None:
        super().__init__(name="dragonlite-prefetch", daemon=True)
        self._source, self._depth = source, depth
        self._stopping = False
        self.buffer = _Buffer(source.place)
        self.work_waiting, self.result_waiting = _Wakeup(), _Wakeup()

    def run(self) -> None:
        try:
            while not self._stopping:
                buffer = self.buffer
                place = buffer.unread
                if place.batch >= buffer.wanted.batch + self._depth * place.stride:
                    self.work_waiting.wait()
                    continue
                buffer.results[place] = self._read(place)
                buffer.unread = place.following()
                self.result_waiting.notify()
        finally:
            self._source.close()

    def _read(self, place: Place) -> Batch | BaseException:
        try:
            self._source.place = place
            return self._source.next_batch()
        except BaseException as error:
            return error

    def stop(self) -> None:
        self._stopping = True
        self.work_waiting.notify()
        self.result_waiting.notify()  # for a consumer in another thread
        if self.is_alive() and threading.current_thread() is not self:
            self.join(_STOP_SECONDS)
