"""Fills in the values that a pass dropped, when someone first looks at one."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from dragonlite.backends.base import Backend
from dragonlite.core.storage import Storage
from dragonlite.runtime.executable import Executable


class Replay:
    """One program for all the `storages` that a graph may drop, compiled at the first look.

    Storages hold its promises, so it refers to them weakly, and to no layer: a net then has no
    cycle, and a blob that outlives its net can still be read.
    """

    def __init__(self, executable: Executable, storages: Sequence[Storage]):
        self._executable = executable
        self._storages = [(weakref.ref(storage), storage.dtype) for storage in storages]

    def fulfil(self, promise: Promise) -> None:
        """Write the storages that still wait for `promise`. The other values go to scratch."""
        results, owed = [], {}
        for reference, dtype in self._storages:
            if (storage := reference()) and storage.pending is promise:
                owed[storage] = storage.shape
            results.append(storage if storage and storage in owed else Storage((), dtype))
        sources = [snapshot for some in promise.snapshots for snapshot in some]
        try:
            # The pass has reported any bad index.
            self._executable(promise.backend, sources, results, alarms=[])
        except BaseException:  # Ctrl-C must not leave stale values that look fresh
            for storage in owed:
                storage.pending = promise
            raise
        finally:
            for storage, shape in owed.items():  # the net may have been reshaped since the pass
                storage.resize(shape)


class Promise:
    """What is `pending` on each storage that one pass dropped, until a later pass writes it."""

    __slots__ = ("backend", "replay", "snapshots")

    def __init__(self, replay: Replay, backend: Backend, snapshots: Sequence[Sequence[Storage]]):
        """`snapshots`, joined together, are the replay's inputs as the pass read them."""
        self.replay, self.backend, self.snapshots = replay, backend, snapshots

    def __call__(self) -> None:
        self.replay.fulfil(self)
