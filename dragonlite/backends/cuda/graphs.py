"""Work that waits to be launched together, and the CUDA graphs of what recurs."""

from __future__ import annotations

import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence, Set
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
_ADDRESS = operator.attrgetter("address")


class Submission(NamedTuple):
    """A run of a program, or a stretch of its launches."""

    #: Work with the same name and the same addresses makes the very same launches.
    name: Hashable
    buffers: Sequence[GpuBuffer]
    arena_bytes: int
    #: The numbers of its launches, among the program's.
    launches: range
    #: Makes some launches, given the buffers and the arena. It neither allocates nor waits.
    issue: Callable[[Sequence[GpuBuffer], Pointer, range], None]
    #: For each buffer, the number of the launch after the last that touches it.
    last_uses: Sequence[int]
    #: False if it overwrites what it reads, so that it must not be left half launched.
    repeatable: bool


class _Holding(threading.local):
    active = False


class Queue:
    """A GPU's waiting work, and the graphs of what it has launched before.

    A graph has its addresses built in, so it is looked up by them. It owns no memory, and needs
    none: it is launched only when live buffers have those addresses again. An update alternates
    between two buffers, so a training loop settles on two graphs.
    """

    def __init__(self, gpu: Gpu):
        self._gpu = gpu
        self._waiting: list[Submission] = []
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

    # The rest is for callers who hold the GPU.

    def submit(self, work: Submission) -> None:
        """Launch `work`, or hold it for `together`."""
        self._make_room(work.arena_bytes)
        self._waiting.append(work)
        if not self._holding.active:
            self.flush()

    def repeat(self, works: Sequence[Submission], times: int) -> None:
        """Launch `works` so many times over. Nothing may be waiting."""
        self._make_room(max(work.arena_bytes for work in works))
        graph = None
        for _ in range(times):
            if graph is None:
                graph = self._launch(works)
            else:
                graph.launch(self._gpu.stream)
                self.graph_launches += 1

    def _make_room(self, arena_bytes: int) -> None:
        if arena_bytes > self._arena[1]:
            self.flush()
            self._arena = None, -1  # first, so that its memory can be used again
            self._arena = self._gpu.reserve(arena_bytes), arena_bytes

    def flush_users_of(self, buffer: GpuBuffer) -> None:
        if any(buffer in work.buffers for work in self._waiting):
            self.flush()

    def flush_through(self, buffers: Set[GpuBuffer]) -> None:
        """Launch what is waiting, but only as far as the last launch that touches `buffers`."""
        for position, work in reversed(list(enumerate(self._waiting))):
            uses = zip(work.buffers, work.last_uses, strict=False)
            start, stop = work.launches.start, work.launches.stop
            if (cut := max((end for x, end in uses if x in buffers), default=0)) > start:
                early = [*self._waiting[:position], work._replace(launches=range(start, cut))]
                self._waiting[: position + 1] = [work._replace(launches=range(cut, stop))]
                self._launch(early)
                return

    def flush(self) -> None:
        if works := self._waiting:
            self._waiting = []
            self._launch(works)

    def _launch(self, works: Sequence[Submission]) -> Any:
        """Put `works` on the stream. If that is as a graph, the graph is returned."""
        worthwhile = sum([len(work.launches) for work in works]) >= _LEAST_LAUNCHES
        if worthwhile and current_settings().graphs and (graph := self._graph(works)) is not None:
            graph.launch(self._gpu.stream)
            self.graph_launches += 1
            return graph
        if worthwhile and not all(work.repeatable for work in works):
            uninterrupted(lambda: self._issue_from_another_thread(works))
        else:
            self._issue(works)
        return None

    def _issue_from_another_thread(self, works: Sequence[Submission]) -> None:
        self._gpu.cupy.cuda.Device(self._gpu.index).use()
        with self._gpu.stream:
            self._issue(works)

    def _issue(self, works: Sequence[Submission]) -> None:
        for work in works:
            work.issue(work.buffers, self._arena[0], work.launches)

    def _graph(self, works: Sequence[Submission]) -> Any:
        """The graph of `works`; but None at first, so that libraries load outside a capture."""
        places = [(x.name, x.launches, *map(_ADDRESS, x.buffers)) for x in works]
        key = self._arena[0].ptr, *places
        seen, graph = key in self._graphs, self._graphs.pop(key, None)
        if seen and graph is None and self._can_capture:
            graph = self._capture(works)
        self._graphs[key] = graph
        if len(self._graphs) > _KEPT_GRAPHS:
            self._graphs.popitem(last=False)
        return graph

    def _capture(self, works: Sequence[Submission]) -> Any:
        """Record `works` as a graph, without running them. None if CUDA refuses."""
        stream, failures = self._gpu.stream, (LibraryError, *self._gpu.failures)
        try:
            try:
                stream.begin_capture()
                self._issue(works)
                return stream.end_capture()
            except BaseException:
                # A stream that is left capturing would run nothing ever again.
                with suppress(*failures):
                    stream.end_capture()
                raise
        except failures as error:
            fall_back(
                f"a CUDA graph cannot be captured: {error}",
                "kernels will be launched one by one",
                "set DRAGONLITE_GPU_GRAPHS=0 to do without graphs",
            )
            self._can_capture = False
            return None
