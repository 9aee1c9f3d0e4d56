"""Judges a pass on the GPU itself, so that its update need not wait for the host.

The first pass with a bad index or a cost that is not finite sets an error word, as does an update
with such a gradient. While the word is set, updates leave the weights alone and passes leave their
state alone, so there is nothing to undo.
It is all ordinary operators, and so needs nothing of a back end but `read_later`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from dragonlite.backends.base import Accelerator
from dragonlite.core.dtypes import BOOL, NO_FAULT
from dragonlite.core.memory import Array
from dragonlite.core.storage import Checkpoint, Storage
from dragonlite.errors import BadIndexError
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import where
from dragonlite.runtime.executable import Alarm, Executable
from dragonlite.runtime.job import Job, Part
from dragonlite.runtime.update import any_size_of


class Verdict(NamedTuple):
    #: Whether this pass or an earlier one has failed.
    failed: bool
    costs: list[Array]
    bad_index: BadIndexError | None


class Report:
    """The results of one check, on their way to the host."""

    def __init__(
        self, gpu: Accelerator, failed: Storage, costs: Sequence[Storage], alarms: Sequence[Alarm]
    ):
        self._gpu, self._alarms = gpu, alarms
        self._storages = [failed, *(alarm.storage for alarm in alarms), *costs]
        self._arrival: Callable[[], list[Array]] | None = None

    def send(self) -> None:
        """Start the results on their way, before the next pass is launched. Once is enough."""
        self._arrival = self._arrival or self._gpu.read_later(self._storages)

    def receive(self) -> Verdict:
        assert self._arrival
        failed, *values = self._arrival()
        found = zip(self._alarms, map(float, values[: len(self._alarms)]), strict=True)
        bad_index = next((alarm.error(index) for alarm, index in found if index != NO_FAULT), None)
        return Verdict(bool(failed), values[len(self._alarms) :], bad_index)


class Guard:
    """The error word of one `Step`, and the programs that check its passes on a GPU."""

    def __init__(self) -> None:
        #: The error word.
        self.failed = Storage((), BOOL)
        #: Whether a check has run whose report nobody will read, so that the word may be set.
        self.abandoned = False
        #: For each storage of the batch, its value in the last pass up to the first that failed.
        self._evidence: dict[Storage, Storage] = {}
        self._checks: dict[Hashable, Executable] = {}

    def check(
        self,
        gpu: Accelerator,
        costs: Sequence[Storage],
        alarms: Sequence[Alarm],
        before: Checkpoint,
        batch: Sequence[Storage],
    ) -> Report:
        """Queue the check of a pass. If it fails, the state gets its values from `before` again."""
        # State that a pass has resized starts afresh anyway.
        pairs = [(x, old) for x, old in before.snapshots.items() if x.shape == old.shape]
        copies = [(self._evidence.setdefault(x, Storage((), x.dtype)), x) for x in batch]
        for copy, storage in copies:
            copy.resize(storage.shape)
        groups = (
            costs,
            [x.storage for x in alarms],
            *([x[0] for x in xs] for xs in (pairs, copies)),
        )
        key = tuple([tuple([(len(x.shape), x.dtype) for x in group]) for group in groups])
        if key not in self._checks:
            self._checks[key] = _check(*groups)
        sources = [self.failed, *costs, *groups[1], *(x for pair in pairs + copies for x in pair)]
        self._checks[key](gpu, sources, [])
        return Report(gpu, self.failed, costs, alarms)

    def bring_back(self, batch: Sequence[Storage]) -> None:
        """Give the batch the values that it had in the pass that failed."""
        for storage in batch:
            storage.write(self._evidence[storage].read())

    def fail(self) -> None:
        self.failed.write(np.ones((), BOOL))

    def reset(self) -> None:
        self.failed.write(np.zeros((), BOOL))
        self.abandoned = False


def _check(*groups: Sequence[Storage]) -> Executable:
    """The program that checks a pass, for storages like these costs, alarms, state and evidence.

    Its inputs are the error word, the costs, the alarms, each state followed by its old value, and
    each piece of evidence followed by the batch that it copies.
    """
    costs, alarms, state, evidence = (
        [Tensor.leaf(any_size_of(x).shape, x.dtype) for x in group] for group in groups
    )
    failed = earlier = Tensor.leaf((), BOOL)
    for cost in costs:
        failed = failed | (where(abs(cost) < float("inf"), 0.0, 1.0).sum() > 0)
    for alarm in alarms:
        failed = failed | (alarm > NO_FAULT)
    others = {x: Tensor.leaf(x.shape, x.dtype) for x in (*state, *evidence)}
    updates = {x: where(failed, others[x], x) for x in state}
    updates |= {x: where(earlier, x, others[x]) for x in evidence}
    updates[earlier] = failed
    inputs = [earlier, *costs, *alarms, *(x for pair in others.items() for x in pair)]
    return Job(Part(inputs, [], updates, updates)).executable()
