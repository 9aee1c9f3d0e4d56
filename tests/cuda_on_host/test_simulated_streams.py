"""Memory, streams, events and graphs of the simulated GPU."""

import os

import numpy as np
import pytest

if not os.environ.get("CUDA_ON_HOST"):
    pytest.skip("needs tests/cuda_on_host/run", allow_module_level=True)

import cupy
import cupyx
from cupy.cuda.runtime import CUDARuntimeError
from simulated_gpu import faults

increment = cupy.RawKernel('extern "C" __global__ void increment(int* x) { ++*x; }', "increment")


@pytest.fixture
def counter():
    array = cupy.zeros(1, np.int32)
    cupy.cuda.Device().synchronize()
    yield array
    cupy.cuda.Device().synchronize()


@pytest.fixture
def stream():
    return cupy.cuda.Stream(non_blocking=True)


def test_there_is_one_device():
    assert cupy.cuda.runtime.getDeviceCount() == 1
    assert cupy.cuda.runtime.getDeviceProperties(0)["name"] == b"Simulated GPU"
    with cupy.cuda.Device(0) as device:
        assert device.compute_capability == "90"
    with pytest.raises(CUDARuntimeError, match="InvalidDevice"):
        cupy.cuda.Device(1).use()


def test_device_can_be_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not cupy.cuda.is_available()


def test_memory_is_finite():
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1 << 40, np.uint8)


def test_copies_and_fills(stream):
    with stream:
        source, target, host = cupy.empty(4, np.int32), cupy.empty(4, np.int32), np.empty(4, "i4")
        source.set(np.int32([1, 2, 3, 4]))
        target.data.copy_from_device_async(source.data, 16)
        (target.data + 4).memset_async(0, 8)
        target.get(out=host)
    assert host.tolist() == [1, 0, 0, 4]


def test_fill_beyond_an_allocation_is_a_fault():
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.Memory(64), 0)
    with faults.expected() as found:
        pointer.memset_async(0, 65)
        cupy.cuda.Device().synchronize()
    assert "overruns" in found[0]


def test_missing_wait_gives_the_old_value(counter, stream):
    increment((1,), (1,), (counter,), stream=stream)
    assert counter.get() == 0
    cupy.cuda.Stream.null.wait_event(stream.record())
    assert counter.get() == 1


def test_default_stream_waits_for_blocking_streams(counter):
    blocking = cupy.cuda.Stream()
    increment((1,), (1,), (counter,), stream=blocking)
    assert counter.get() == 1
    increment((1,), (1,), (counter,))
    assert counter.get(blocking) == 2


def test_pinned_memory_is_read_late_and_pageable_memory_at_once(counter, stream):
    for host, expected in (cupyx.empty_pinned(1, np.int32), 2), (np.empty(1, np.int32), 1):
        host[0] = 1
        counter.set(host, stream)
        host[0] = 2
        assert counter.get(stream) == expected


def test_polling_ends(counter, stream):
    start = stream.record()
    increment((1,), (1,), (counter,), stream=stream)
    end = stream.record()
    assert not end.done
    assert any(end.done for _ in range(1000))
    assert cupy.cuda.get_elapsed_time(start, end) > 0


def test_graph_runs_only_when_replayed(counter, stream):
    side = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    increment((1,), (1,), (counter,), stream=stream)
    side.wait_event(stream.record())
    increment((1,), (1,), (counter,), stream=side)
    stream.wait_event(side.record())
    graph = stream.end_capture()
    assert counter.get(stream) == 0
    for _ in range(3):
        graph.launch(stream)
    assert counter.get(stream) == 6


def test_waiting_spoils_a_capture(stream):
    stream.begin_capture()
    with pytest.raises(CUDARuntimeError, match="CaptureUnsupported"):
        stream.synchronize()
    with pytest.raises(CUDARuntimeError, match="CaptureInvalidated"):
        stream.end_capture()


def test_replay_on_freed_memory_is_a_fault(stream):
    array = cupy.ndarray(1, np.int32, cupy.cuda.MemoryPointer(cupy.cuda.Memory(4), 0))
    stream.begin_capture()
    increment((1,), (1,), (array,), stream=stream)
    graph = stream.end_capture()
    del array
    with faults.expected() as found:
        graph.launch(stream)
        stream.synchronize()
    assert "argument 0 is freed" in found[0]
