"""The value of a tensor: shaped memory that can be snapshotted and filled lazily."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dragonlite.base.limits import LARGE_BYTES
from dragonlite.core.memory import Array, Memory, Watch
from dragonlite.core.revisions import refits


def _is_one_zero(array: Array) -> bool:
    """Whether it is a zero repeated, as most weights are before they are loaded."""
    return not any(array.strides) and not any(array.flat[:1].tobytes())


class Storage:
    """A row-major array whose memory stays put, so that views of it stay live.

    Two features let a net skip work that nobody looks at. `pending` is a promise to fill in
    the value when it is first needed. `snapshot` keeps today's value for such a promise, and
    costs a copy only if the value might be changed in place.
    """

    __slots__ = ("__weakref__", "_snapshot", "_spare", "dtype", "memory", "pending", "shape")

    def __init__(
        self,
        shape: tuple[int, ...] = (),
        dtype: DTypeLike = np.float32,
        memory: Memory | None = None,
    ):
        self.shape = shape
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.memory = memory or Memory(self.nbytes)
        self.pending: Callable[[], None] | None = None
        self._snapshot: weakref.ref[Storage] | None = None
        self._spare: tuple[Memory, weakref.ref[Storage]] | None = None

    @classmethod
    def of(cls, array: Array) -> Storage:
        storage = cls(array.shape, array.dtype)
        storage.write(array)
        return storage

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets memory of its own. Field by field, it would keep the original's address."""
        return Storage.of, (self.read(),)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def resize(self, shape: tuple[int, ...]) -> None:
        """As in Caffe, the contents stay unless the memory must grow; then they are zeros."""
        if shape != self.shape:
            self._take_shape(shape)
            if self.nbytes > self.memory.nbytes:
                self.memory, self._snapshot = Memory(self.nbytes), None
            elif self.memory.nbytes - self.nbytes >= LARGE_BYTES and self.memory.untouched:
                # The larger size may be one that there was no memory for.
                self.memory, self._snapshot, self._spare = Memory(self.nbytes), None, None

    def read(self) -> Array:
        """The value, on loan until the next write. Do not change it."""
        return self._shaped(self.for_reading().host(write=False))

    def write(self, array: Array) -> None:
        self.resize(array.shape)
        memory = self.for_overwriting()
        done = memory.untouched and _is_one_zero(array)
        target = self._shaped(memory.host(write=True))
        if not done:
            np.copyto(target, array, casting="unsafe")

    def clear(self) -> None:
        if self.memory.lent:
            self.write(np.broadcast_to(np.zeros((), self.dtype), self.shape))
        elif self.pending or not self.memory.untouched:
            self.memory.note_change()
            self.memory, self.pending, self._snapshot = Memory(self.memory.nbytes), None, None

    def view(self) -> Array:
        """A writable array that shows every later change, and whose changes take effect."""
        return self._shaped(self.for_updating().lend())

    def for_reading(self) -> Memory:
        if self.pending is not None:
            self.pending()
        return self.memory

    def for_updating(self) -> Memory:
        memory = self.for_reading()
        if snapshot := self._release_snapshot():
            memory.note_change()
            snapshot.memory = self._copy_for(snapshot)
        return memory

    def for_overwriting(self) -> Memory:
        self.pending = None
        if snapshot := self._release_snapshot():
            self.memory.note_change()
            self.memory = self._spare_memory(self.memory.nbytes)
            self._spare = snapshot.memory, weakref.ref(snapshot)
        return self.memory

    def snapshot(self) -> Storage:
        """A read-only storage that keeps the present value for as long as it is held."""
        memory = self.for_reading()
        if (snapshot := self.current_snapshot()) is None:
            self.for_updating()
            snapshot = Storage(self.shape, self.dtype, memory)
            if memory.lent:
                snapshot.memory = self._copy_for(snapshot)
            else:
                self._snapshot = weakref.ref(snapshot)
        return snapshot

    def current_snapshot(self) -> Storage | None:
        """The last snapshot, if something still holds it and the value has not changed since."""
        snapshot = self._snapshot() if self._snapshot and not self.pending else None
        return snapshot if snapshot and snapshot.shape == self.shape else None

    def take_back(self, snapshot: Storage) -> None:
        """Undo a `for_overwriting` after which nothing was written."""
        self._take_shape(snapshot.shape)
        if not self.memory.lent:
            self.memory, self._snapshot, self._spare = snapshot.memory, weakref.ref(snapshot), None

    def _take_shape(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        refits.advance()
        self.memory.note_change()

    def _shaped(self, data: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, data)

    def _release_snapshot(self) -> Storage | None:
        reference, self._snapshot = self._snapshot, None
        return reference() if reference else None

    def _spare_memory(self, nbytes: int) -> Memory:
        """The memory of the last snapshot if that has died, so a steady loop allocates nothing."""
        if self._spare and self._spare[1]() is None and self._spare[0].nbytes >= nbytes:
            return self._spare[0]
        return Memory(nbytes)

    def _copy_for(self, snapshot: Storage) -> Memory:
        count = snapshot.nbytes
        copy = self._spare_memory(self.memory.nbytes)
        copy.host(write=True)[:count] = self.memory.host(write=False)[:count]
        self._spare = copy, weakref.ref(snapshot)
        return copy


class Settled:
    """Some storages, with their shapes and memories, for as long as none of them changes."""

    def __init__(self, storages: Sequence[Storage]):
        self._storages = storages
        self.memories = [storage.for_reading() for storage in storages]
        self.shapes = tuple([storage.shape for storage in storages])
        self._watch = Watch(self.memories)

    def holds_for(self, storages: Sequence[Storage]) -> bool:
        return self._watch.quiet and storages == self._storages
