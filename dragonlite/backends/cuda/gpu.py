"""One GPU: its memory, its stream and its compiled kernels."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dragonlite.backends.cuda.printer import KERNEL_NAME
from dragonlite.errors import DeviceError
from dragonlite.graph.memory import Array
from dragonlite.graph.op import DType

INSTALL = 'install CuPy with pip install "dragonlite[cuda13]" (or [cuda12], for an older driver)'


@functools.cache
def _probe() -> tuple[int, str, str]:
    """The number of GPUs, and if there are none, why and what to do."""
    try:
        import cupy
    except ImportError as error:
        return 0, f"CuPy cannot be imported ({error})", INSTALL
    remedy = "check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
    try:
        return cupy.cuda.runtime.getDeviceCount(), "CUDA sees no device", remedy
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return 0, f"CUDA does not start ({error})", remedy


def gpu_count() -> int:
    return _probe()[0]


def require_gpu(index: int) -> None:
    count, reason, remedy = _probe()
    if count == 0:
        raise DeviceError(f"no GPU is available: {reason}", fix=remedy)
    if not 0 <= index < count:
        raise DeviceError(f"there is no GPU {index}", fix=f"choose one from 0 to {count - 1}")


class Gpu:
    """All work goes on one stream, in order; only copies to and from the host wait for it."""

    def __init__(self, index: int):
        require_gpu(index)
        import cupy

        self.cupy = cupy
        self._index = index
        with cupy.cuda.Device(index):
            self.stream = cupy.cuda.Stream(non_blocking=True)
        self._functions: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._arena: GpuBuffer | None = None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Hold the GPU. Programs share one arena, so one thread queues work at a time."""
        with self._lock, self.cupy.cuda.Device(self._index), self.stream:
            yield

    def allocate(self, nbytes: int) -> GpuBuffer:
        try:
            with self.current():
                buffer = GpuBuffer(self, self.cupy.cuda.alloc(nbytes), nbytes)
                buffer.pointer.memset_async(0, nbytes, self.stream)
        except self.cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceError(
                f"the GPU is out of memory: {error}", fix="use a smaller batch"
            ) from None
        return buffer

    def arena(self, nbytes: int) -> GpuBuffer:
        if self._arena is None or self._arena.nbytes < nbytes:
            self._arena = None
            self._arena = self.allocate(max(nbytes, 1))
        return self._arena

    def load(self, texts: Sequence[str]) -> list[Any]:
        """The function for each source. The new ones are compiled together, as one module."""
        names = ["k" + hashlib.sha256(text.encode()).hexdigest()[:24] for text in texts]
        with self.current():
            new = {
                n: text for n, text in zip(names, texts, strict=True) if n not in self._functions
            }
            if new:
                code = "".join(text.replace(KERNEL_NAME, name) for name, text in new.items())
                module = self.cupy.RawModule(code=code)
                self._functions.update({name: module.get_function(name) for name in new})
            return [self._functions[name] for name in names]


class GpuBuffer:
    def __init__(self, gpu: Gpu, pointer: Any, nbytes: int):
        self.gpu = gpu
        self.pointer = pointer
        self.nbytes = nbytes

    def array(self, start: int, nbytes: int, dtype: DType) -> Any:
        return self.gpu.cupy.ndarray((nbytes // dtype.itemsize,), dtype, self.pointer + start)

    def upload(self, host: Array) -> None:
        with self.gpu.current():
            self.array(0, host.size, np.dtype(np.uint8)).set(host, self.gpu.stream)
            self.gpu.stream.synchronize()  # the caller may change `host` at once

    def download(self, host: Array) -> None:
        with self.gpu.current():
            self.array(0, host.size, np.dtype(np.uint8)).get(self.gpu.stream, out=host)
            self.gpu.stream.synchronize()
