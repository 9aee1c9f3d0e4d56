"""Copies between a storage and other libraries' arrays on the same GPU, or the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.backends.cuda.driver import on_device
from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.libraries.plain import structure
from dragonlite.backends.cuda.printer import c_type
from dragonlite.core.dtypes import DType, is_float, is_supported
from dragonlite.core.memory import Array, Memory
from dragonlite.core.storage import Storage
from dragonlite.errors import DTypeError

_GATHER = """
struct Strided {{ long long start, size[{rank}], stride[{rank}]; }};
extern "C" __global__ void gather(long long count, Strided s, const {old}* from, {new}* to) {{
  long long thread = blockIdx.x * {threads}LL + threadIdx.x, rest = thread, at = s.start;
  if (thread >= count) return;
#pragma unroll
  for (int axis = {rank} - 1; axis >= 0; axis--) {{
    at += rest % s.size[axis] * s.stride[axis];
    rest /= s.size[axis];
  }}
  to[thread] = ({new})from[at];
}}
"""


def gather_source(rank: int, old: DType, new: DType) -> str:
    types = {"old": c_type(old), "new": c_type(new)}
    return _GATHER.format(rank=rank, threads=BLOCK_THREADS, **types)


def adopt(gpu: Gpu, value: Any, dtype: DType | None, what: str) -> Any:
    """`value` as a CuPy array on the same memory, ready for the GPU's stream to read as `dtype`."""
    cuda = gpu.cupy.cuda
    # With the caller's stream still current, since that is the one that CuPy's arrays belong to.
    with on_device(gpu.cupy, gpu.index):
        try:
            array = gpu.cupy.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise DTypeError(
                f"{what} cannot be read through DLPack: {error}",
                fix="give a dense array, and detach a tensor that requires a gradient",
            ) from None
        gpu.stream.wait_event(cuda.get_current_stream().record())
    wanted = array.dtype if dtype is None else dtype
    if not is_supported(array.dtype) or not (is_float(wanted) or np.can_cast(array.dtype, wanted)):
        named = "float32" if dtype is None else dtype
        raise DTypeError(f"{what} is {array.dtype} on the GPU", fix=f"convert it to {named} first")
    return array


def copy_from(gpu: Gpu, array: Any, storage: Storage) -> None:
    """Copy a CuPy array into `storage`, and wait: the array's owner may then change or free it."""
    storage.resize(array.shape)
    memory = storage.for_overwriting()
    with gpu.current():
        target = gpu.buffer(memory).pointer
        if array.flags.c_contiguous and array.dtype == storage.dtype:
            target.copy_from_device_async(array.data, array.nbytes, gpu.stream)
        elif array.size:
            _gather(gpu, array, target, storage.dtype)
        gpu.wait_for(gpu.stream)
        memory.device_written()


def _gather(gpu: Gpu, array: Any, target: Pointer, dtype: DType) -> None:
    shape = array.shape or (1,)
    strides = [stride // array.itemsize for stride in array.strides] or [0]
    spans = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    start = -sum(span for span in spans if span < 0)
    source = gather_source(len(shape), array.dtype, dtype)
    arguments = (
        np.int64(array.size),
        structure([start, *shape, *strides]),
        gpu.array(array.data - start * array.itemsize, sum(map(abs, spans)) + 1, array.dtype),
        gpu.array(target, array.size, dtype),
    )
    gpu.launch(gpu.function(source, "gather"), array.size, arguments)


def copy_of(gpu: Gpu, storage: Storage) -> Any:
    """A new CuPy array, which belongs to the caller's current stream. The host does not wait."""
    cuda, memory = gpu.cupy.cuda, storage.for_reading()
    with gpu.reporting(), on_device(gpu.cupy, gpu.index):
        theirs = cuda.get_current_stream()
        array = gpu.cupy.empty(storage.shape, storage.dtype)
        with gpu.current():
            gpu.stream.wait_event(theirs.record())  # their queued work may still use its memory
            array.data.copy_from_device_async(gpu.buffer(memory).pointer, array.nbytes, gpu.stream)
            theirs.wait_event(gpu.stream.record())
    return array


def copy_within(gpu: Gpu, source: Memory, target: Memory) -> None:
    with gpu.current():
        old, new = gpu.buffer(source), gpu.buffer(target, write=True, overwrite=True)
        new.pointer.copy_from_device_async(old.pointer, source.nbytes, gpu.stream)
        target.refresh_views()


def read_later(gpu: Gpu, storages: Sequence[Storage]) -> Callable[[], list[Array]]:
    """Start copies to pinned memory. The host waits only when it calls the result."""
    memories = [storage.for_reading() for storage in storages]
    with gpu.current():
        copies = []
        for storage, memory in zip(storages, memories, strict=True):
            host = gpu.pinned(max(storage.nbytes, 1))
            pointer = gpu.buffer(memory).pointer
            pointer.copy_to_host_async(host.ctypes.data, storage.nbytes, gpu.stream)
            copies.append(np.ndarray(storage.shape, storage.dtype, host))
        arrived = gpu.event()
        arrived.record(gpu.stream)

    def receive() -> list[Array]:
        with gpu.ahead():
            gpu.wait_for(arrived)
        return [array.copy() for array in copies]

    return receive
