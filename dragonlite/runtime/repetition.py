"""Repeats a step's programs with no Python between them, which would cost a small net far more."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dragonlite.backends.base import Accelerator, Backend, Call, Transfer
from dragonlite.core.dtypes import NO_FAULT
from dragonlite.core.memory import Array, Memory
from dragonlite.core.storage import Storage
from dragonlite.runtime.executable import Ran

# A product of two costs below this is finite. Steps with larger ones are left to Python.
_LARGEST_COST = 1e15


class Repetition:
    """The step that `journal` records, to be taken again from the state that it has left.

    Each repeat first copies the updated values to the second buffers that the step read them from.
    So the same tables serve every time. Nothing is judged on the way: the costs are logged, and if
    they show that a step went wrong, `undo` goes back to the start.
    """

    def __init__(
        self, backend: Backend, journal: Sequence[Ran], costs: Sequence[Storage], failed: Storage
    ):
        self._backend, self._journal, self._costs, self._failed = backend, journal, costs, failed
        is_guarded = isinstance(backend, Accelerator)  # there, a bad index sets the error word
        self._alarms = [] if is_guarded else [alarm for ran in journal for alarm in ran.alarms]
        self._handovers = [x for ran in journal for x in ran.handovers]
        written = dict.fromkeys(x for ran in journal for x in ran.call.outputs)
        written |= dict.fromkeys(x.target for x in self._handovers)
        self._backups = {x: Memory(x.nbytes) for x in written}
        for memory, backup in self._backups.items():
            backend.copy(memory, backup)
        self._logs: dict[Storage, Array] = {}

    def run(self, numbers: Storage, rows: Array) -> int:
        """Take a step for each of `rows`, with that in `numbers`. Returns how many went well."""
        times, table = len(rows), Storage.of(rows.astype(numbers.dtype))
        logged = (*self._costs, *self._alarms, self._failed)
        logs = {x: Storage((times, math.prod(x.shape)), x.dtype) for x in logged}
        items: list[Call | Transfer] = [*self._handovers]
        items.append(Transfer(table.memory, numbers.for_updating(), numbers.nbytes, numbers.nbytes))
        items += [ran.call for ran in self._journal]
        items += [Transfer(x.memory, log.memory, x.nbytes, 0, x.nbytes) for x, log in logs.items()]
        self._backend.repeat(items, times)
        self._logs = {storage: log.read() for storage, log in logs.items()}

        good = [~self._logs[self._failed], *(self._logs[x] == NO_FAULT for x in self._alarms)]
        good += [np.abs(self._logs[x]) < _LARGEST_COST for x in self._costs]
        whole = np.hstack(good).all(axis=1)
        return times if whole.all() else int(whole.argmin())

    def costs_of(self, step: int) -> list[Array]:
        return [self._logs[storage][step].reshape(storage.shape) for storage in self._costs]

    def undo(self) -> None:
        for memory, backup in self._backups.items():
            self._backend.copy(backup, memory)
