"""The value of a tensor: shaped memory that can be snapshotted and filled lazily."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dragonlite.base.limits import LARGE_BYTES
from dragonlite.core.memory import Array, Memory, side_by_side


def _is_one_zero(array: Array) -> bool:
    """Whether `array` is one zero broadcast, as most weights are before they are loaded."""
    return not any(array.strides) and not any(array.flat[:1].tobytes())


class Storage:
    """A row-major array whose memory stays put, so that views of it stay live.

    Two features let a net skip work that nobody looks at. `pending` is a promise to fill in
    the value when it is first needed. `snapshot` keeps today's value for such a promise, and
    costs a copy only if the value might be changed in place.

    When it moves to other memory, the old memory's version expires, so that caches look again.
    """

    __slots__ = (
        "__weakref__",
        "_lag",
        "_snapshot",
        "_spare",
        "dtype",
        "memory",
        "pending",
        "shape",
    )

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
        #: For `write_rows`: the second buffer, the version that it mirrors, and its stale rows.
        self._lag: tuple[Memory | None, int, Array | None] = None, -1, None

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
        if shape == self.shape:
            return
        nbytes, spare = math.prod(shape) * self.dtype.itemsize, self._spare
        if self.memory.nbytes - nbytes >= LARGE_BYTES and self.memory.untouched:
            spare = None  # the larger size may be one that there was no memory for
        elif nbytes <= self.memory.nbytes:
            self.memory.note_change()
            self.shape = shape
            return
        self.memory.note_change()
        self.memory, self.shape, self._snapshot, self._spare = Memory(nbytes), shape, None, spare

    def read(self) -> Array:
        """The value, without a copy. It is valid until the next write; do not change it."""
        return self._shaped(self.for_reading().host(write=False))

    def write(self, array: Array) -> None:
        self.resize(array.shape)
        memory = self.for_overwriting()
        done = memory.untouched and _is_one_zero(array)
        target = self._shaped(memory.host(write=True))
        if not done:
            np.copyto(target, array, casting="unsafe")

    def write_rows(self, rows: Array, values: Array) -> None:
        """Replace some rows, in time that does not grow with the rest. It is safe to repeat.

        While a snapshot is held, the rows go to the second buffer. In a steady loop, that lacks
        only the rows of the call before.
        """
        memory, snapshot = self.for_reading(), self._snapshot() if self._snapshot else None
        if snapshot is None:
            self._shaped(memory.host(write=True))[rows] = values
            return
        (known, version, missed), self._lag = self._lag, (None, -1, rows)
        other = self._spare_memory(memory.nbytes)
        stale = missed if other is known and version == memory.known_version else ...
        target = self._shaped(other.host(write=True))
        target[stale] = self.read()[stale]
        target[rows] = values
        memory.note_change()
        self.memory, self._snapshot, self._spare = other, None, (memory, weakref.ref(snapshot))
        self._lag = memory, other.version, rows

    def zero(self) -> None:
        self.for_overwriting().zero()

    def clear(self) -> None:
        """Set the value to zeros, and free the memory unless user code holds a view of it."""
        if self.memory.lent:
            self.zero()
        elif self.pending or not self.memory.untouched:
            self.memory.note_change()
            self.memory, self.pending, self._snapshot = Memory(self.memory.nbytes), None, None

    def view(self) -> Array:
        """A writable array that shows every later change, and whose changes take effect."""
        return np.ndarray(self.shape, self.dtype, self.for_updating().lend())

    def for_reading(self) -> Memory:
        """The memory, with a pending value filled in."""
        if self.pending is not None:
            self.pending()
        return self.memory

    def for_updating(self) -> Memory:
        """The memory, to be changed in place. A live snapshot first gets a copy of its own."""
        if self.pending is not None:
            self.pending()
        if self._snapshot is not None and (snapshot := self._release_snapshot()):
            snapshot.memory = self._copy_for(snapshot)
        return self.memory

    def for_overwriting(self) -> Memory:
        """Memory for a whole new value. A live snapshot keeps the old memory, with no copy."""
        self.pending = None
        if self._snapshot is not None and (snapshot := self._release_snapshot()):
            self.memory.note_change()
            self.memory = self._spare_memory(self.memory.nbytes)
            self._spare = snapshot.memory, weakref.ref(snapshot)
        return self.memory

    def snapshot(self) -> Storage:
        """A read-only storage that keeps the present value for as long as it is held."""
        if self.pending is not None:
            self.pending()
        memory, snapshot = self.memory, self._snapshot() if self._snapshot else None
        if snapshot is None or snapshot.shape != self.shape:
            if snapshot is not None:
                self.for_updating()
            snapshot = Storage(self.shape, self.dtype, memory)
            if memory.lent:
                self._snapshot, snapshot.memory = None, self._copy_for(snapshot)
            else:
                self._snapshot = weakref.ref(snapshot)
        return snapshot

    def holds(self, snapshot: Storage) -> bool:
        """Whether the value is, bit for bit, that of one of its snapshots."""
        if self.shape != snapshot.shape:
            return False
        if self.for_reading() is snapshot.memory:  # a write would have parted them
            return True
        mine, theirs = (x.memory.host(write=False)[: x.nbytes] for x in (self, snapshot))
        return np.array_equal(mine, theirs)

    def restore(self, snapshot: Storage) -> None:
        """Go back to one of its snapshots, even from the middle of an interrupted write."""
        if self.memory.lent and self.memory.nbytes >= snapshot.nbytes:
            self.write(snapshot.read())
        else:
            self.memory.note_change()
            snapshot.memory.note_change()
            self.pending, self._snapshot, self._spare = None, weakref.ref(snapshot), None
            self.memory, self.shape = snapshot.memory, snapshot.shape

    def _shaped(self, data: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, data)

    def _release_snapshot(self) -> Storage | None:
        reference, self._snapshot = self._snapshot, None
        return reference() if reference else None

    def _spare_memory(self, nbytes: int) -> Memory:
        """The memory of the last snapshot if that has died, so a loop allocates nothing."""
        spare, self._spare = self._spare, None
        if spare and spare[1]() is None and spare[0].nbytes >= nbytes:
            spare[0].note_change()
            return spare[0]
        return Memory(nbytes)

    def _copy_for(self, snapshot: Storage) -> Memory:
        count = snapshot.nbytes
        copy = self._spare_memory(self.memory.nbytes)
        ctypes.memmove(copy.host_address(True), self.memory.host_address(False), count)
        self._spare = copy, weakref.ref(snapshot)
        return copy


def load_all(values: Sequence[tuple[Storage, Array]]) -> None:
    """Write a file's values to their storages, and record that as each one's `loaded_version`."""
    fresh = list({x: None for x, _ in values if x.memory.untouched})
    for storage, memory in zip(fresh, side_by_side([x.nbytes for x in fresh]), strict=True):
        storage.memory.note_change()
        storage.memory, storage._snapshot = memory, None
    for storage, array in values:
        storage.write(array)
        storage.memory.loaded_version = None if storage.memory.lent else storage.memory.version


class Checkpoint:
    """Snapshots of some storages, to go back to. Only those with a view in user code are copied."""

    def __init__(self, storages: Iterable[Storage] = ()):
        self.snapshots = {storage: storage.snapshot() for storage in storages}

    def add(self, storages: Iterable[Storage]) -> None:
        new = {x: x.snapshot() for x in storages if x not in self.snapshots}
        self.snapshots = self.snapshots | new  # a copy of this object stays as it was

    def restore(self) -> None:
        for storage, snapshot in self.snapshots.items():
            storage.restore(snapshot)
