"""Ranks that each have a GPU, joined by NCCL through CuPy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dragonlite.backends.base import Backend
from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.backends.cuda.gpu import Gpu, GpuBuffer
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import DeviceError
from dragonlite.runtime.ranks import Ranks

INSTALL = 'install NCCL with pip install "dragonlite[cuda13]" (or [cuda12], for an older driver)'


def _library() -> Any:
    try:
        from cupy.cuda import nccl
    except ImportError:
        return None
    return nccl if nccl.available else None


def available() -> bool:
    return _library() is not None


@contextmanager
def _calling() -> Iterator[Any]:
    if (library := _library()) is None:
        raise DeviceError("NCCL cannot be loaded", fix=INSTALL)
    try:
        yield library
    except library.NcclError as error:
        raise DeviceError(
            f"NCCL failed: {error}", fix="run again with NCCL_DEBUG=WARN to see why"
        ) from None


def new_uid() -> bytes:
    """The name under which the ranks of one job find each other."""
    with _calling() as library:
        return bytes(library.get_unique_id())


def _gpu_of(backend: Backend) -> Gpu:
    if not isinstance(backend, CudaBackend):
        raise DeviceError(
            "NCCL joins GPUs, and this rank is not on one",
            fix="choose a GPU first; or start the ranks with mpiexec, which joins CPUs too",
        )
    return backend.gpu


def bus_id(backend: Backend) -> str:
    """Unlike a GPU's number, this does not depend on CUDA_VISIBLE_DEVICES."""
    gpu = _gpu_of(backend)
    with gpu.current():
        return str(gpu.cupy.cuda.Device().pci_bus_id)


class NcclRanks(Ranks):
    def __init__(self, uid: bytes, rank: int, size: int, backend: Backend):
        self.rank, self.size = rank, size
        self._gpu = _gpu_of(backend)
        with _calling() as library, self._gpu.current():
            self._communicator = library.NcclCommunicator(size, uid, rank)

    def add_up(self, array: Array) -> None:
        staged = Storage.of(array)
        self._reduce([staged], "NCCL_SUM")
        array[:] = staged.read()

    def average(self, gradients: Sequence[Storage], backend: Backend) -> None:
        self._reduce(list(dict.fromkeys(gradients)), "NCCL_AVG")

    def _reduce(self, storages: Sequence[Storage], operation: str) -> None:
        """In place, on the GPU's stream. NCCL merges a group's calls, which saves packing them."""
        storages = [storage for storage in storages if storage.nbytes]
        memories = [storage.for_updating() for storage in storages]
        with _calling() as library, self._gpu.current():
            buffers = [memory.device(self._gpu) for memory in memories]
            library.groupStart()
            try:
                for storage, buffer in zip(storages, buffers, strict=True):
                    assert isinstance(buffer, GpuBuffer)
                    self._communicator.allReduce(
                        buffer.pointer.ptr,
                        buffer.pointer.ptr,
                        storage.nbytes // storage.dtype.itemsize,
                        getattr(library, f"NCCL_{storage.dtype.name.upper()}"),
                        getattr(library, operation),
                        self._gpu.stream.ptr,
                    )
            finally:
                library.groupEnd()
            for memory in memories:
                memory.device_written()
