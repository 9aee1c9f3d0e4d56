"""The CUDA calls of the simulated GPU, under the names that CuPy's lowest modules give them."""

import ctypes
import functools
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable

from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.api.runtime import CUDARuntimeError

from . import faults, launch, memory, streams

SUCCESS = 0
OUT_OF_MEMORY = 2
NO_DEVICE = 100
INVALID_DEVICE = 101
INVALID_HANDLE = 400
ILLEGAL_STATE = 401
NOT_READY = 600
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901

# Attributes that CuPy has no public name for.
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76

PROPERTIES = {
    "name": b"Simulated GPU",
    "major": 9,
    "minor": 0,
    # Few, so that grids sized by this count make grid-stride loops stride on small arrays.
    "multiProcessorCount": 4,
    "totalGlobalMem": memory.CAPACITY,
    "warpSize": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerMultiProcessor": 2048,
    "maxThreadsDim": launch.MAX_BLOCK,
    "maxGridSize": launch.MAX_GRID,
    "sharedMemPerBlock": launch.MAX_SHARED_BYTES,
    "sharedMemPerBlockOptin": launch.MAX_SHARED_BYTES,
    "regsPerBlock": 65536,
    "l2CacheSize": 50 << 20,
}
ATTRIBUTES = {
    COMPUTE_CAPABILITY_MAJOR: PROPERTIES["major"],
    COMPUTE_CAPABILITY_MINOR: PROPERTIES["minor"],
    runtime.cudaDevAttrMultiProcessorCount: PROPERTIES["multiProcessorCount"],
    runtime.cudaDevAttrWarpSize: PROPERTIES["warpSize"],
    runtime.cudaDevAttrMaxThreadsPerBlock: PROPERTIES["maxThreadsPerBlock"],
    runtime.cudaDevAttrMaxThreadsPerMultiProcessor: PROPERTIES["maxThreadsPerMultiProcessor"],
    runtime.cudaDevAttrMaxSharedMemoryPerBlock: PROPERTIES["sharedMemPerBlock"],
    runtime.cudaDevAttrMaxBlockDimX: launch.MAX_BLOCK[0],
    runtime.cudaDevAttrMaxGridDimX: launch.MAX_GRID[0],
}

ENTRY_POINTS: dict[str, Callable] = {}

_lock = threading.RLock()
_freed_while_running: list[int] = []
_handles = itertools.count(16)
_objects: dict[int, object] = {
    0: streams.DEFAULT,
    runtime.streamLegacy: streams.DEFAULT,
    runtime.streamPerThread: streams.Stream(),
}


#: How often each function below has been called, by its name here.
calls: Counter[str] = Counter()


def entry_point(*names: str) -> Callable:
    def register(function: Callable) -> Callable:
        is_finalizing = sys.is_finalizing

        @functools.wraps(function)
        def locked(*arguments, **keywords):
            if is_finalizing():  # CuPy releases its objects after this module has been cleared
                return 0
            with _lock:
                calls[function.__name__] += 1
                return function(*arguments, **keywords)

        ENTRY_POINTS.update(dict.fromkeys(names, locked))
        return locked

    return register


def _new_handle(value: object) -> int:
    handle = next(_handles)
    _objects[handle] = value
    return handle


def _get(handle: int):
    if handle not in _objects:
        raise CUDARuntimeError(INVALID_HANDLE)
    return _objects[handle]


@entry_point("streamDestroy", "eventDestroy", "graphDestroy", "graphExecDestroy")
def destroy(handle):
    _objects.pop(handle, None)


@entry_point("_ensure_context", "graphUpload", "profilerStart", "profilerStop")
def no_effect(*arguments):
    """Calls whose effect on a real GPU cannot be seen in any result."""


# The device


@entry_point("getDeviceCount")
def device_count():
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] != "0":
        raise CUDARuntimeError(NO_DEVICE)
    return 1


@entry_point("getDevice")
def current_device():
    return 0


@entry_point("setDevice")
def check_device(device):
    if not 0 <= device < device_count():
        raise CUDARuntimeError(INVALID_DEVICE)


@entry_point("getDeviceProperties")
def device_properties(device):
    check_device(device)
    return dict(PROPERTIES)


@entry_point("deviceGetAttribute")
def device_attribute(attribute, device):
    check_device(device)
    return ATTRIBUTES.get(attribute, 0)


@entry_point("driverGetVersion")
def driver_version():
    return 13000


@entry_point("deviceSynchronize")
def synchronize_device():
    streams.finish_all()
    faults.raise_deferred()


def finish_at_exit() -> None:
    """Checks the work that nobody waited for."""
    with _lock:
        streams.finish_all()


# Memory


@entry_point("malloc")
def allocate(size):
    if size > memory.available():
        raise CUDARuntimeError(OUT_OF_MEMORY)
    return memory.allocate(size, pinned=False)


@entry_point("hostAlloc")
def allocate_pinned(size, flags):
    return memory.allocate(size, pinned=True)


@entry_point("free", "freeHost")
def free(address):
    """Waits for all work, as CUDA does."""
    if streams.is_running():
        # The garbage collector called from inside some work, where nothing else may start.
        _freed_while_running.append(address)
        return
    streams.finish_all()
    memory.release(address)
    while _freed_while_running:
        memory.release(_freed_while_running.pop())


@entry_point("memGetInfo")
def memory_info():
    return memory.available(), memory.CAPACITY


@entry_point("pointerGetMemoryType")
def memory_type(address):
    allocation = memory.find(address)
    if allocation is None:
        return runtime.memoryTypeUnregistered
    return runtime.memoryTypeHost if allocation.pinned else runtime.memoryTypeDevice


@entry_point("pointerGetAttributes")
def pointer_attributes(address):
    kind = memory_type(address)
    on_device = address if kind != runtime.memoryTypeUnregistered else 0
    on_host = address if kind != runtime.memoryTypeDevice else 0
    return runtime.PointerAttributes(0, on_device, on_host, kind)


@entry_point("memsetAsync", "memset")
def fill(address, value, size, stream=0):
    def work():
        _require_allocated("the target of a memset", address, size)
        ctypes.memset(address, value, size)

    _get(stream).enqueue(work)


@entry_point("memcpyAsync")
def copy_async(target, source, size, kind, stream):
    from_device = kind in (runtime.memcpyDeviceToHost, runtime.memcpyDeviceToDevice)
    to_device = kind in (runtime.memcpyHostToDevice, runtime.memcpyDeviceToDevice)
    from_pageable = not from_device and memory.find(source) is None
    to_pageable = not to_device and memory.find(target) is None
    if (from_pageable or to_pageable) and _get(stream).capture:
        raise faults.report("a copy to or from pageable memory was captured in a graph")
    if source != target and abs(source - target) < size:
        raise faults.report(f"the source and target of a copy of {size} bytes overlap")
    # CUDA reads pageable memory before the call returns, and pinned memory only in its turn.
    data = ctypes.string_at(source, size) if from_pageable else source

    def work():
        if not from_pageable:
            _require_allocated("the source of a copy", source, size)
        if not to_pageable:
            _require_allocated("the target of a copy", target, size)
        ctypes.memmove(target, data, size)

    _get(stream).enqueue(work)
    if to_pageable:
        synchronize_stream(stream)


@entry_point("memcpy")
def copy(target, source, size, kind):
    copy_async(target, source, size, kind, 0)
    if not memory_type(target) == memory_type(source) == runtime.memoryTypeDevice:
        synchronize_stream(0)


def _require_allocated(what: str, address: int, size: int) -> None:
    if size and not memory.is_allocated(address, size):
        raise faults.report(f"{what} of {size} bytes is freed, or overruns its allocation")


# Streams and kernels


@entry_point("streamCreate", "streamCreateWithFlags", "streamCreateWithPriority")
def create_stream(flags=0, priority=0):
    return _new_handle(streams.Stream(bool(flags & runtime.streamNonBlocking), priority))


@entry_point("streamGetFlags")
def stream_flags(stream):
    return runtime.streamNonBlocking if _get(stream).non_blocking else runtime.streamDefault


@entry_point("streamGetPriority")
def stream_priority(stream):
    return _get(stream).priority


@entry_point("streamSynchronize")
def synchronize_stream(stream):
    _refuse_in_capture(_get(stream).capture)
    _get(stream).finish()
    faults.raise_deferred()


@entry_point("streamQuery")
def query_stream(stream):
    _refuse_in_capture(_get(stream).capture)
    return SUCCESS if _get(stream).poll(_get(stream).issued) else NOT_READY


def enqueue(stream: int, work: streams.Work) -> None:
    """For the stand-ins of libraries."""
    with _lock:
        calls["enqueue"] += 1
        _get(stream).enqueue(work)


@entry_point("launchHostFunc")
def launch_host_function(stream, callback, argument):
    _get(stream).enqueue(lambda: callback(argument))


@entry_point("launchKernel")
def launch_kernel(function, *arguments):
    *sizes, shared_bytes, stream, packed, _extra = arguments
    _get(stream).enqueue(launch.prepare(tuple(sizes[:3]), tuple(sizes[3:]), shared_bytes, packed))


# Events


@entry_point("eventCreate", "eventCreateWithFlags")
def create_event(flags=0):
    return _new_handle(streams.Event())


@entry_point("eventRecord")
def record_event(event, stream):
    _get(event).record(_get(stream))


@entry_point("streamWaitEvent")
def wait_for_event(stream, event, flags=0):
    _get(event).hold_back(_get(stream))


@entry_point("eventSynchronize")
def synchronize_event(handle):
    event = _get(handle)
    _refuse_in_capture(event.capture)
    event.stream.run_until(event.position)
    faults.raise_deferred()


@entry_point("eventQuery")
def query_event(handle):
    event = _get(handle)
    return SUCCESS if event.stream.poll(event.position) else NOT_READY


@entry_point("eventElapsedTime")
def milliseconds_between(start, end):
    first, last = _get(start), _get(end)
    if any(event.stream.finished < event.position for event in (first, last)):
        raise CUDARuntimeError(NOT_READY)
    return (last.time - first.time) * 1000


# Graphs


@entry_point("streamBeginCapture")
def begin_capture(stream, mode=None):
    if _get(stream).capture:
        raise CUDARuntimeError(ILLEGAL_STATE)
    streams.Capture().join(_get(stream))


@entry_point("streamIsCapturing")
def is_capturing(stream):
    return _get(stream).capture is not None


@entry_point("streamEndCapture")
def end_capture(stream):
    capture = _get(stream).capture
    if capture is None:
        raise CUDARuntimeError(ILLEGAL_STATE)
    capture.end()
    if capture.invalidated:
        raise CUDARuntimeError(CAPTURE_INVALIDATED)
    return _new_handle(capture.work)


@entry_point("graphInstantiate")
def instantiate_graph(graph):
    return _new_handle(_get(graph))


@entry_point("graphLaunch")
def launch_graph(graph, stream):
    for work in _get(graph):
        _get(stream).enqueue(work)


def _refuse_in_capture(capture: streams.Capture | None) -> None:
    if capture:
        capture.invalidated = True
        raise CUDARuntimeError(CAPTURE_UNSUPPORTED)
