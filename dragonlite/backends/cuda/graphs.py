"""Work that waits to be launched together, and the CUDA graphs of what recurs."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.backends.cuda.settings import current_settings
from dragonlite.base.interrupts import uninterrupted
from dragonlite.errors import fall_back

if TYPE_CHECKING:
    from dragonlite.backends.cuda.gpu import Gpu, GpuBuffer, Pointer

# Enough for both passes of every layer of a deep net in layer mode.
_KEPT_GRAPHS = 2048
_LEAST_LAUNCHES = 2


class Work(NamedTuple):
    #: Work with the same name and the same addresses makes the very same launches.
    name: Hashable
    buffers: Sequence[GpuBuffer]
    arena_bytes: int
    launches: int
    #: Makes the launches, given the arena. It neither allocates nor waits.
    issue: Callable[[Pointer], None]
    #: False if it overwrites what it reads, so that it must not be left half launched.
    repeatable: bool


class _Holding(threading.local):
    active = False


class Queue:
    """A graph has its addresses built in, so it is looked up by them.

    It owns no memory, and needs none: it is launched only when live buffers have those addresses
    again. An update alternates between two buffers, so a training loop settles on two graphs.
    """

    def __init__(self, gpu: Gpu):
        self._gpu = gpu
        self._waiting: list[Work] = []
        self._holding = _Holding()
        self._arena: tuple[Pointer, int] = None, -1
        #: None for work that has been seen once.
        self._graphs: OrderedDict[Hashable, Any] = OrderedDict()
        self._can_capture = True
        self.graph_launches = 0

    def together(self, action: Callable[[], None]) -> None:
        """What `action` submits in this thread is one graph, unless a result is read sooner."""
        try:
            self._holding.active = True
            action()
        finally:
            self._holding.active = False
            with self._gpu.ahead():
                self.flush()

    def submit(self, work: Work) -> None:
        """Call this and the methods below inside `gpu.ahead()`."""
        if work.arena_bytes > self._arena[1]:
            self.flush()
            self._arena = None, -1  # first, so that its memory can be used again
            self._arena = self._gpu.reserve(work.arena_bytes), work.arena_bytes
        self._waiting.append(work)
        if not self._holding.active:
            self.flush()

    def flush_users_of(self, buffer: GpuBuffer) -> None:
        if any(buffer in work.buffers for work in self._waiting):
            self.flush()

    def flush(self) -> None:
        works, self._waiting = self._waiting, []
        worthwhile = sum(work.launches for work in works) >= _LEAST_LAUNCHES
        if worthwhile and current_settings().graphs and (graph := self._graph(works)) is not None:
            graph.launch(self._gpu.stream)
            self.graph_launches += 1
        elif worthwhile and not all(work.repeatable for work in works):
            uninterrupted(lambda: self._issue_from_another_thread(works))
        else:
            self._issue(works)

    def _issue_from_another_thread(self, works: Sequence[Work]) -> None:
        self._gpu.cupy.cuda.Device(self._gpu.index).use()
        with self._gpu.stream:
            self._issue(works)

    def _issue(self, works: Sequence[Work]) -> None:
        for work in works:
            work.issue(self._arena[0])

    def _graph(self, works: Sequence[Work]) -> Any:
        """None the first time, so that libraries load their kernels outside a capture."""
        places = [(work.name, *[buffer.address for buffer in work.buffers]) for work in works]
        key = self._arena[0].ptr, *places
        seen, graph = key in self._graphs, self._graphs.pop(key, None)
        if seen and graph is None and self._can_capture:
            graph = self._capture(works)
        self._graphs[key] = graph
        if len(self._graphs) > _KEPT_GRAPHS:
            self._graphs.popitem(last=False)
        return graph

    def _capture(self, works: Sequence[Work]) -> Any:
        stream, failures = self._gpu.stream, (LibraryError, *self._gpu.failures)
        stream.begin_capture()
        try:
            try:
                self._issue(works)
            except BaseException:
                with suppress(*failures):
                    stream.end_capture()
                raise
            return stream.end_capture()
        except failures as error:
            fall_back(
                f"a CUDA graph cannot be captured: {error}",
                "kernels will be launched one by one",
                "set DRAGONLITE_GPU_GRAPHS=0 to do without graphs",
            )
            self._can_capture = False
            return None
