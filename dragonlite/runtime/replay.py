"""Fills in the values that a pass dropped, when someone first looks at one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dragonlite.backends.base import Backend
from dragonlite.base.lazy import cached_property
from dragonlite.core.storage import Storage
from dragonlite.graph.requirements import Requirement
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.executable import Executable, Part


class Replay:
    """One program for all the `values` that a graph may drop, compiled at the first look.

    Storages hold its promises, so it refers to them weakly, and to no layer: a net then has no
    cycle, and a blob that outlives its net can still be read.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        values: Mapping[Storage, Tensor],
        requirements: Iterable[Requirement],
    ):
        self._part, self._requirements = Part(inputs, list(values.values())), requirements
        self._storages = [(weakref.ref(storage), storage.dtype) for storage in values]

    @cached_property
    def _executable(self) -> Executable:
        return Executable(self._part, requirements=self._requirements)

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


@dataclass(eq=False, slots=True)
class Promise:
    """What is `pending` on each storage that one pass dropped, until a later pass writes it."""

    replay: Replay
    backend: Backend
    #: Joined together, the replay's inputs as the pass read them.
    snapshots: Sequence[Sequence[Storage]]

    def __call__(self) -> None:
        self.replay.fulfil(self)
