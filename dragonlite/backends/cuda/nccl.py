"""Sums over the GPUs of several ranks, by NCCL through CuPy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dragonlite.backends.cuda.gpu import Gpu, GpuBuffer
from dragonlite.core.storage import Storage
from dragonlite.errors import DeviceError

INSTALL = 'install NCCL with pip install "dragonlite[cuda13]" (or [cuda12], for an older driver)'

PATIENCE_SECONDS = 1800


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


def bus_id(gpu: Gpu) -> str:
    """Unlike a GPU's number, this does not depend on CUDA_VISIBLE_DEVICES."""
    with gpu.current():
        return str(gpu.cupy.cuda.Device().pci_bus_id)


class Communicator:
    def __init__(self, gpu: Gpu, uid: bytes, rank: int, size: int):
        self._gpu = gpu
        with _calling() as library, self._gpu.current():
            self._communicator = library.NcclCommunicator(size, uid, rank)
        self._failure: DeviceError | None = None
        gpu.watchers.append(self._watch)

    def _watch(self, seconds: float) -> None:
        """NCCL's kernels wait for a dead peer for ever, unless they are aborted."""
        try:
            with _calling():
                self._communicator.check_async_error()
            if seconds > PATIENCE_SECONDS:  # a peer on the same machine dies in silence
                message = f"the other ranks have not answered for {seconds:.0f} s"
                raise DeviceError(message, fix="look in their logs for why one has stopped")
        except DeviceError as error:
            self._failure = error
            self._gpu.watchers.remove(self._watch)
            self._communicator.abort()
            raise

    def add_up(self, storages: Sequence[Storage]) -> None:
        self._reduce(storages, "NCCL_SUM")

    def average(self, storages: Sequence[Storage]) -> None:
        self._reduce(storages, "NCCL_AVG")

    def _reduce(self, storages: Sequence[Storage], operation: str) -> None:
        """In place, on the GPU's stream. NCCL merges a group's calls, which saves packing them."""
        if self._failure:
            raise self._failure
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
