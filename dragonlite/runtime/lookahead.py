"""Training steps on a GPU that are launched whole, and found to be good or bad afterwards."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.backends.cuda.guard import Guard, Verdict
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import BadIndexError
from dragonlite.graph.checks import NO_FAULT
from dragonlite.runtime.executable import Alarm, postponed_alarms

#: Given the costs' values, whether the step failed, and the bad index if that was why.
#: After a failure the state has been put back, and it must raise.
Conclusion = Callable[[list[Array], bool, BadIndexError | None], None]


class _Step(NamedTuple):
    verdict: Verdict
    alarms: list[Alarm]
    state: list[Storage]
    conclude: Conclusion


class Lookahead:
    def __init__(self, backend: CudaBackend):
        self.backend = backend
        self._guard = Guard(backend.gpu)
        self._alarms: list[Alarm] = []
        self._unsent: list[_Step] = []
        self._launched: deque[_Step] = deque()

    @contextmanager
    def step(self) -> Iterator[None]:
        """The block runs a pass, calls `check` once, and runs the update. That is one graph."""
        self._alarms = []
        token = postponed_alarms.set(self._alarms)
        try:
            with self.backend.gpu.queue.together():
                yield
        finally:
            postponed_alarms.reset(token)
            if self._unsent:
                step = self._unsent.pop()
                step.verdict.send()
                self._launched.append(step)

    def check(
        self,
        costs: Sequence[Storage],
        state: Sequence[tuple[Storage, Storage]],
        conclude: Conclusion,
    ) -> None:
        """If the step has failed, the first of each pair in `state` will get the second's value."""
        values = [value for _, value in state]
        for storage in (*costs, *values):
            storage.for_reading()  # first, since filling in a dropped blob may add alarms
        alarms = list(self._alarms)
        verdict = Verdict(self._guard, costs, [alarm.storage for alarm in alarms], values)
        self._unsent.append(_Step(verdict, alarms, [x for x, _ in state], conclude))

    def settle(self, leave: int = 0) -> None:
        """Conclude all steps but the last `leave`, in order."""
        while len(self._launched) > leave:
            verdict, alarms, state, conclude = self._launched[0]
            failed, values = verdict.receive()
            costs, bad_index = values[: len(values) - len(alarms)], None
            if failed:
                for storage, value in zip(state, verdict.recover(), strict=True):
                    storage.write(value)
                self._launched.clear()
                found = zip(alarms, map(float, values[len(costs) :]), strict=True)
                bad_index = next((x.error(index) for x, index in found if index != NO_FAULT), None)
            else:
                self._launched.popleft()
            conclude(costs, failed, bad_index)
