"""One GPU: its memory, its stream and its compiled kernels."""

from __future__ import annotations

import functools
import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.backends.cuda.driver import INSTALL, on_device, require_compiler, require_gpu
from dragonlite.backends.cuda.graphs import Queue
from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.backends.cuda.printer import KERNEL_NAME
from dragonlite.backends.cuda.staging import Ring, slot_bytes
from dragonlite.base.progress import waiting
from dragonlite.core.dtypes import DType
from dragonlite.core.memory import Array, Memory
from dragonlite.core.narrow import BFLOAT16, HALVES
from dragonlite.errors import DeviceError, LimitError

#: CuPy's `MemoryPointer`. It keeps its memory alive, and adding to it counts bytes.
Pointer: TypeAlias = Any
#: NVRTC would fuse `x * 0.3 - top` but not the same product inside the maximum `top`, and a masked
#: softmax would then give NaN. Kernels write the FMAs that they want.
COMPILE_OPTIONS = ("--fmad=false",)
# Pinned memory cannot be swapped out, so what earlier sizes have needed is given back beyond this.
_MOST_PINNED_BYTES = 256 << 20
_PIECE_BYTES = 4 << 20
_POLL_SECONDS = 5e-5


class Gpu:
    """All work goes on one stream, in order. The host waits for it only to read a result."""

    def __init__(self, index: int):
        require_gpu(index)
        import cupy

        self.cupy = cupy
        self.index, self._process = index, os.getpid()
        self.failures = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
        with self.reporting(), on_device(cupy, index):
            properties = cupy.cuda.runtime.getDeviceProperties(index)
            require_compiler(cupy, (properties["major"], properties["minor"]))
            self.stream = cupy.cuda.Stream(non_blocking=True)
            self.copy_stream = cupy.cuda.Stream(non_blocking=True)
        #: The floats of 16 bits that it has, by the name of their precision.
        self.halves = {k: x for k, x in HALVES.items() if x != BFLOAT16 or properties["major"] >= 8}
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.queue = Queue(self)
        #: While the host waits, each is called with the seconds so far, and may raise.
        self.watchers: list[Callable[[float], None]] = []
        self._rings: dict[int, Ring] = {}
        self.function = functools.cache(self._function)
        self._module = functools.cache(self._compiled)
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
        if os.getpid() != self._process:
            raise DeviceError(
                "this process was forked from one that had used the GPU, which CUDA forbids",
                fix="start it with multiprocessing's 'spawn', or fork before the GPU's first use",
            )
        with self._lock, self.reporting(), on_device(self.cupy, self.index), self.stream:
            yield

    @contextmanager
    def current(self) -> Iterator[None]:
        """Hold the GPU, with all earlier work on its stream."""
        with self.ahead():
            self.queue.flush()
            yield

    def synchronize(self) -> None:
        with self.current():
            self.wait_for(self.stream)

    def allocate(self, nbytes: int) -> GpuBuffer:
        with self.ahead():
            buffer = GpuBuffer(self, self.reserve(nbytes), nbytes)
            self.fill(buffer.pointer, 0, nbytes)
        return buffer

    def buffer(self, memory: Memory, write: bool = False, overwrite: bool = False) -> GpuBuffer:
        buffer = memory.device(self, write, overwrite)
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
                    module = self._compiled(code)
                    self._functions.update({name: module.get_function(name) for name in new})
            return [self._functions[name] for name in names]

    # The rest is for callers who hold the GPU.

    def _compiled(self, source: str) -> Any:
        module = self.cupy.RawModule(code=source, options=COMPILE_OPTIONS)
        try:
            module.compile()
        except self.failures:
            raise
        # CuPy tells of missing headers with a plain RuntimeError.
        except (self.cupy.cuda.compiler.CompileException, RuntimeError) as error:
            reason = " ".join(str(error).split())[:500]
            fix = f"if a header or a library is missing, {INSTALL}; otherwise report this"
            raise DeviceError(f"the GPU's kernels do not compile: {reason}", fix=fix) from error
        return module

    def wait_for(self, work: Any) -> None:
        """Wait for a stream or an event. Any `watchers` are polled meanwhile, and may raise."""
        start = time.monotonic()
        while self.watchers and not work.done:
            for watch in self.watchers:
                watch(time.monotonic() - start)
            time.sleep(_POLL_SECONDS)
        work.synchronize()

    def ring(self, nbytes: int) -> Ring:
        """The ring of pinned memory whose slots have this size."""
        if nbytes not in self._rings:
            if sum(ring.nbytes for ring in self._rings.values()) > _MOST_PINNED_BYTES:
                self.release_unused(rings_too=True)
            self._rings[nbytes] = Ring(self, nbytes)
        return self._rings[nbytes]

    def release_unused(self, rings_too: bool = False) -> None:
        """Give the driver what CuPy's pools keep for later."""
        self.wait_for(self.stream)  # which has waited for every copy
        if rings_too:
            self._rings.clear()
        self.cupy.get_default_memory_pool().free_all_blocks()
        self.cupy.get_default_pinned_memory_pool().free_all_blocks()

    def _function(self, source: str, name: str) -> Any:
        return self._module(source).get_function(name)

    def launch(self, function: Any, threads: int, arguments: Sequence[object]) -> None:
        if threads:  # CuPy would make a grid of 0 into one of 1
            function((-(-threads // BLOCK_THREADS),), (BLOCK_THREADS,), tuple(arguments))

    def reserve(self, nbytes: int) -> Pointer:
        """New memory, whose contents are undefined."""
        return self.cupy.cuda.alloc(max(nbytes, 1))

    def pinned(self, nbytes: int) -> Array:
        return np.frombuffer(self.cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def event(self) -> Any:
        return self.cupy.cuda.Event(disable_timing=True)

    def array(self, pointer: Pointer, count: int, dtype: DType) -> Any:
        return self.cupy.ndarray(
            (count,), np.uint16 if dtype in HALVES.values() else dtype, pointer
        )

    def fill(self, pointer: Pointer, byte: int, nbytes: int) -> None:
        pointer.memset_async(byte, nbytes, self.stream)

    def copy_in(self, pointer: Pointer, host: Array) -> None:
        pointer.copy_from_host_async(host.ctypes.data, host.nbytes, self.stream)
        self.wait_for(self.stream)  # the caller may change `host` at once

    def copy_out(self, host: Array, pointer: Pointer) -> None:
        """Fill a dense array from the GPU, through pinned memory.

        It goes in pieces, so that one is in transit while the host copies the one before.
        """
        target = host.reshape(-1).view(np.uint8)
        in_transit: deque[tuple[Array, Array, Any]] = deque()
        for start in range(0, target.size, _PIECE_BYTES):
            piece = target[start : start + _PIECE_BYTES]
            in_transit.append((piece, *self.fetch(pointer + start, piece.size)))
            is_last = start + piece.size == target.size
            while len(in_transit) > (0 if is_last else 1):
                piece, pinned, arrived = in_transit.popleft()
                self.wait_for(arrived)
                piece[:] = pinned

    def fetch(self, pointer: Pointer, nbytes: int) -> tuple[Array, Any]:
        """Start a copy to new pinned memory. Gives that, and the event of its arrival."""
        pinned, arrived = self.pinned(nbytes), self.event()
        pointer.copy_to_host_async(pinned.ctypes.data, nbytes, self.stream)
        arrived.record(self.stream)
        return pinned, arrived


class GpuBuffer:
    """The copy of a `Memory` on a GPU."""

    def __init__(self, gpu: Gpu, pointer: Pointer, nbytes: int):
        self.gpu = gpu
        self.pointer = pointer
        self.address: int = pointer.ptr
        self.nbytes = nbytes
        self._uploaded = False

    def upload(self, host: Array) -> None:
        """Copy from the host: directly the first time, as for weights, and then through a ring."""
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
