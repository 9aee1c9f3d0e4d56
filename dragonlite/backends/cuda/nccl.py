"""Sums over the GPUs of several ranks, by NCCL through CuPy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from dragonlite.backends.cuda.driver import INSTALL
from dragonlite.backends.cuda.gpu import Gpu, GpuBuffer
from dragonlite.core.dtypes import TRAITS
from dragonlite.core.storage import Storage
from dragonlite.errors import DeviceError

# Enough to fill the links, and few enough that the last bucket, which overlaps nothing, is short.
BUCKET_BYTES = 16 << 20

#: How long the host waits for the GPU before it takes a peer for dead.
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
    """The GPU's place on the bus.

    Unlike its number, that does not depend on CUDA_VISIBLE_DEVICES.
    """
    with gpu.current():
        return str(gpu.cupy.cuda.Device().pci_bus_id)


class Communicator:
    """This rank's end of an NCCL job. All ranks must make the same calls in the same order."""

    def __init__(self, gpu: Gpu, uid: bytes, rank: int, size: int):
        self._gpu = gpu
        with _calling() as library, self._gpu.current():
            self._communicator = library.NcclCommunicator(size, uid, rank)
            self._stream = gpu.cupy.cuda.Stream(non_blocking=True)
        self._failure: DeviceError | None = None
        gpu.watchers.append(self._watch)

    def _watch(self, seconds: float) -> None:
        """Abort and raise if a peer has died, for which NCCL's kernels would wait for ever."""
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
        self._reduce([storages], "NCCL_SUM")

    def any(self, flag: Storage) -> None:
        self._reduce([[flag]], "NCCL_MAX")

    def average(self, storages: Sequence[Storage]) -> None:
        """Average gradients in buckets, last first, which is how a backward pass gives them."""
        buckets: list[list[Storage]] = [[]]
        for storage in reversed(storages):
            if sum(x.nbytes for x in buckets[-1]) >= BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(storage)
        self._reduce(buckets, "NCCL_AVG")

    def _reduce(self, buckets: Sequence[Sequence[Storage]], operation: str) -> None:
        """All-reduce in place, on a second stream.

        Each bucket starts after the last launch that touches it, and overlaps those that follow.
        """
        if self._failure:
            raise self._failure
        gpu = self._gpu
        memories = {x: x.for_updating() for bucket in buckets for x in bucket if x.nbytes}
        with gpu.ahead():
            try:
                for bucket in buckets:
                    buffers = {x: gpu.buffer(memories[x], write=True) for x in bucket if x.nbytes}
                    gpu.queue.flush_through(set(buffers.values()))
                    self._stream.wait_event(gpu.stream.record(gpu.event()))
                    self._all_reduce(buffers, operation)
                gpu.queue.flush()
            finally:  # even after Ctrl-C, later work must not race with the buckets under way
                gpu.stream.wait_event(self._stream.record(gpu.event()))
            for memory in memories.values():
                memory.refresh_views()

    def _all_reduce(self, buffers: Mapping[Storage, GpuBuffer], operation: str) -> None:
        """Queue one bucket. NCCL merges the calls of a group, so the buffers need no packing."""
        with _calling() as library:
            library.groupStart()
            try:
                for storage, buffer in buffers.items():
                    dtype = TRAITS[storage.dtype].storage
                    self._communicator.allReduce(
                        buffer.address,
                        buffer.address,
                        storage.nbytes // dtype.itemsize,
                        getattr(library, f"NCCL_{dtype.name.upper()}"),
                        getattr(library, operation),
                        self._stream.ptr,
                    )
            finally:
                library.groupEnd()
