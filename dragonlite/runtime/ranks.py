"""The processes that train one model together, each on its own share of the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from dragonlite.backends.base import Accelerator, Backend, Communicator
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import DeviceError, ShapeError

# Large enough that a message's latency does not count, and small enough to stay in the cache.
BUCKET_BYTES = 4 << 20


class Ranks:
    """One process by itself; a subclass gives `add_up` for several.

    Every rank must call the same methods in the same order.
    """

    #: This process's number, from 0, and the number of processes.
    rank, size = 0, 1

    def add_up(self, array: Array) -> None:
        """Replace a flat host array by its sum over the ranks."""

    def gather(self, content: bytes) -> list[bytes]:
        """What each rank gave."""
        if self.size == 1:
            return [content]
        ends = np.zeros(self.size + 1, np.int64)
        ends[self.rank + 1 :] = len(content)
        self.add_up(ends)
        joined = np.zeros(ends[-1], np.uint8)
        joined[ends[self.rank] : ends[self.rank + 1]] = np.frombuffer(content, np.uint8)
        self.add_up(joined)
        return [joined[ends[rank] : ends[rank + 1]].tobytes() for rank in range(self.size)]

    def broadcast(self, storages: Sequence[Storage]) -> None:
        """Give every rank the values of rank 0."""
        if self.size == 1:
            return
        sizes = self.gather(np.array([storage.nbytes for storage in storages]).tobytes())
        if odd := [rank for rank in range(self.size) if sizes[rank] != sizes[0]]:
            raise ShapeError(
                f"the weights of rank {odd[0]} differ from rank 0's in their number or sizes",
                fix="give every rank the same model",
            )
        # As bytes, a sum with zeros changes no bit.
        for bucket in _buckets([_flat(storage).view(np.uint8) for storage in storages]):
            joined = np.concatenate(bucket)
            if self.rank:
                joined[:] = 0
            self.add_up(joined)
            for piece, values in _cut(joined, bucket):
                piece[:] = values

    def communicator(self, backend: Backend) -> Communicator | None:
        """What joins the ranks' GPUs directly, if anything does."""
        return None

    def all_agree(self, mine: bool) -> bool:
        objections = np.array([not mine], np.int64)
        self.add_up(objections)
        return not objections[0]

    def average(self, gradients: Sequence[Storage], backend: Backend) -> None:
        """Replace each of `backend`'s results by its mean over the ranks."""
        if self.size == 1:
            return
        if direct := self.communicator(backend):
            direct.average(list(dict.fromkeys(gradients)))
            return
        for bucket in _buckets([_flat(storage) for storage in dict.fromkeys(gradients)]):
            joined = bucket[0] if len(bucket) == 1 else np.concatenate(bucket)
            self.add_up(joined)
            for piece, total in _cut(joined, bucket):
                np.multiply(total, 1 / self.size, out=piece)


ALONE = Ranks()


class DeviceRanks(Ranks):
    """Ranks that each have a GPU, whose gradients need not pass through the host."""

    def __init__(self, job: bytes, rank: int, size: int, backend: Backend):
        if not isinstance(backend, Accelerator):
            raise DeviceError(
                "NCCL joins GPUs, and this rank is not on one",
                fix="choose a GPU first; or start the ranks with mpiexec, which joins CPUs too",
            )
        self.rank, self.size = rank, size
        self._communicator = backend.join(job, rank, size)

    def add_up(self, array: Array) -> None:
        staged = Storage.of(array)
        self._communicator.add_up([staged])
        array[:] = staged.read()

    def communicator(self, backend: Backend) -> Communicator:
        return self._communicator


def _flat(storage: Storage) -> Array:
    return storage.for_updating().host(write=True)[: storage.nbytes].view(storage.dtype)


def _buckets(arrays: Sequence[Array]) -> Iterator[list[Array]]:
    """Large arrays are cut up, and need no copy. Small ones of one type go together."""
    bucket: list[Array] = []
    filled = 0
    for array in arrays:
        step = BUCKET_BYTES // array.itemsize
        for piece in (array[start : start + step] for start in range(0, array.size, step)):
            if 2 * piece.nbytes >= BUCKET_BYTES:
                yield [piece]
                continue
            if bucket and (filled + piece.nbytes > BUCKET_BYTES or piece.dtype != bucket[0].dtype):
                yield bucket
                bucket, filled = [], 0
            bucket.append(piece)
            filled += piece.nbytes
    if bucket:
        yield bucket


def _cut(joined: Array, bucket: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
    start = 0
    for piece in bucket:
        yield piece, joined[start : start + piece.size]
        start += piece.size
