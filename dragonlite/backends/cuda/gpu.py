"""One GPU: its memory, its stream and its compiled kernels."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from dragonlite.backends.cuda.driver import require_compiler, require_gpu
from dragonlite.backends.cuda.graphs import Queue
from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.backends.cuda.printer import BLOCK_THREADS, KERNEL_NAME
from dragonlite.backends.cuda.staging import Ring, slot_bytes
from dragonlite.base.progress import waiting
from dragonlite.core.dtypes import DType
from dragonlite.core.memory import Array, Memory
from dragonlite.errors import DeviceError, LimitError

#: CuPy's `MemoryPointer`. It keeps its memory alive, and adding to it counts bytes.
Pointer: TypeAlias = Any


class Gpu:
    """All work goes on one stream, in order. The host waits for it only to read a result."""

    def __init__(self, index: int):
        require_gpu(index)
        import cupy

        self.cupy = cupy
        self.index = index
        self.failures = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
        with self.reporting(), cupy.cuda.Device(index):
            properties = cupy.cuda.runtime.getDeviceProperties(index)
            require_compiler(cupy, (properties["major"], properties["minor"]))
            self.stream = cupy.cuda.Stream(non_blocking=True)
            self.copy_stream = cupy.cuda.Stream(non_blocking=True)
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.queue = Queue(self)
        self.ring = functools.cache(functools.partial(Ring, self))
        self.function = functools.cache(self._function)
        self._module = functools.cache(lambda source: cupy.RawModule(code=source))
        self._functions: dict[str, Any] = {}
        self._lock = threading.RLock()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except self.cupy.cuda.memory.OutOfMemoryError as error:
            raise LimitError(
                f"GPU {self.index} is out of memory: {error}",
                fix="use a smaller batch, with iter_size to make up for it; "
                "nvidia-smi shows what else is using the GPU",
            ) from None
        except (LibraryError, *self.failures) as error:
            raise DeviceError(
                f"GPU {self.index} failed: {error}",
                fix="run dragonlite device_query --check, in a new process",
            ) from error

    @contextmanager
    def ahead(self) -> Iterator[None]:
        """Hold the GPU. What is put on the stream goes ahead of the work in `queue`."""
        with self._lock, self.reporting(), self.cupy.cuda.Device(self.index), self.stream:
            yield

    @contextmanager
    def current(self) -> Iterator[None]:
        """Hold the GPU, with all earlier work on its stream."""
        with self.ahead():
            self.queue.flush()
            yield

    def synchronize(self) -> None:
        with self.current():
            self.stream.synchronize()

    def allocate(self, nbytes: int) -> GpuBuffer:
        with self.ahead():
            buffer = GpuBuffer(self, self.reserve(nbytes), nbytes)
            self.fill(buffer.pointer, 0, nbytes)
        return buffer

    def buffer(self, memory: Memory, write: bool = False) -> GpuBuffer:
        buffer = memory.device(self, write)
        assert isinstance(buffer, GpuBuffer)
        return buffer

    def load(self, texts: Sequence[str]) -> list[Any]:
        """The function for each source. The new ones are compiled together, as one module."""
        names = ["k" + hashlib.sha256(text.encode()).hexdigest()[:24] for text in texts]
        with self.ahead():
            new = {
                n: text for n, text in zip(names, texts, strict=True) if n not in self._functions
            }
            if new:
                code = "".join(text.replace(KERNEL_NAME, name) for name, text in new.items())
                with waiting(f"Compiling {len(new)} kernels for the GPU"):
                    module = self.cupy.RawModule(code=code)
                    self._functions.update({name: module.get_function(name) for name in new})
            return [self._functions[name] for name in names]

    # The rest is for callers who hold the GPU.

    def _function(self, source: str, name: str) -> Any:
        return self._module(source).get_function(name)

    def launch(self, function: Any, threads: int, arguments: Sequence[object]) -> None:
        if threads:  # CuPy would make a grid of 0 into one of 1
            function((-(-threads // BLOCK_THREADS),), (BLOCK_THREADS,), tuple(arguments))

    def reserve(self, nbytes: int) -> Pointer:
        """Its contents are undefined."""
        return self.cupy.cuda.alloc(max(nbytes, 1))

    def pinned(self, nbytes: int) -> Array:
        return np.frombuffer(self.cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def event(self) -> Any:
        return self.cupy.cuda.Event(disable_timing=True)

    def array(self, pointer: Pointer, count: int, dtype: DType) -> Any:
        return self.cupy.ndarray((count,), dtype, pointer)

    def fill(self, pointer: Pointer, byte: int, nbytes: int) -> None:
        pointer.memset_async(byte, nbytes, self.stream)

    def copy_in(self, pointer: Pointer, host: Array) -> None:
        pointer.copy_from_host_async(host.ctypes.data, host.nbytes, self.stream)
        self.stream.synchronize()  # the caller may change `host` at once

    def copy_out(self, host: Array, pointer: Pointer) -> None:
        pointer.copy_to_host_async(host.ctypes.data, host.nbytes, self.stream)
        self.stream.synchronize()


class GpuBuffer:
    def __init__(self, gpu: Gpu, pointer: Pointer, nbytes: int):
        self.gpu = gpu
        self.pointer = pointer
        self.address: int = pointer.ptr
        self.nbytes = nbytes
        self._uploaded = False

    def upload(self, host: Array) -> None:
        """Weights come once, and need no pinned memory. Batches come again."""
        gpu = self.gpu
        with gpu.ahead():
            gpu.queue.flush_users_of(self)
            if self._uploaded:
                gpu.ring(slot_bytes(host.size)).send(self.pointer, host)
            else:
                gpu.copy_in(self.pointer, host)
            self._uploaded = True

    def zero(self) -> None:
        with self.gpu.ahead():
            self.gpu.queue.flush_users_of(self)
            self.gpu.fill(self.pointer, 0, self.nbytes)

    def download(self, host: Array) -> None:
        with self.gpu.current():
            self.gpu.copy_out(host, self.pointer)
