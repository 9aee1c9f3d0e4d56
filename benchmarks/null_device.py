"""A CuPy whose GPU does nothing but count launches, so that the host's own work can be measured.

Memory is only addresses, and all that comes back from it is zeros. Call `install` before DragonLite
first uses a GPU.
"""

from __future__ import annotations

import itertools
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

from dragonlite.backends.cuda.libraries.choice import Libraries
from dragonlite.backends.cuda.libraries.problems import Routine

H100 = {"major": 9, "minor": 0, "multiProcessorCount": 132}

#: How many kernels and library calls have been launched, by themselves or in graphs.
counts = Counter()


def nothing(*arguments, **keywords):
    return None


def count_launch(*arguments):
    counts["launches"] += 1


class Allocation:
    """Addresses are used again, as in CuPy's pool, so that the same graphs recur."""

    free, fresh = defaultdict(list), itertools.count(1 << 40, 1 << 40)

    def __init__(self, nbytes):
        self.spare = self.free[nbytes]
        self.address = self.spare.pop() if self.spare else next(self.fresh)

    def __del__(self):
        self.spare.append(self.address)


class Pointer:
    memset_async = copy_from_host_async = copy_to_host_async = copy_from_device_async = nothing

    def __init__(self, allocation, offset=0):
        self.allocation, self.offset, self.ptr = allocation, offset, allocation.address + offset

    def __add__(self, offset):
        return Pointer(self.allocation, self.offset + offset)


class Event:
    __init__ = record = synchronize = nothing


class Stream:
    __init__ = __enter__ = __exit__ = synchronize = wait_event = nothing

    def begin_capture(self):
        self.before = counts["launches"]

    def end_capture(self):
        graph = Graph(counts["launches"] - self.before)
        counts["launches"] = self.before
        return graph


class Graph:
    def __init__(self, launches):
        self.launches = launches

    def launch(self, stream):
        counts["launches"] += self.launches


def install():
    class Failure(Exception):
        pass

    def namespace(**members):
        return lambda *arguments, **keywords: SimpleNamespace(**members)

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(
            CUDARuntimeError=Failure,
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda index: H100,
            getDevice=lambda: 0,
            setDevice=nothing,
        ),
        driver=SimpleNamespace(CUDADriverError=Failure),
        memory=SimpleNamespace(OutOfMemoryError=Failure),
        nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
        Device=namespace(use=nothing),
        Stream=Stream,
        Event=Event,
        alloc=lambda nbytes: Pointer(Allocation(nbytes)),
        alloc_pinned_memory=bytearray,
    )
    sys.modules["cupy"] = SimpleNamespace(
        __version__="14.2.0",
        cuda=cuda,
        ndarray=nothing,
        RawModule=namespace(compile=nothing, get_function=lambda name: count_launch),
    )
    Libraries._choose = Libraries._choose_fused = lambda *_: Routine("null", count_launch)
