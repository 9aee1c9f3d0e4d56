"""Runs backward passes from what the last forward pass of each operation saved."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence, Set

from dragonlite.backends.base import Backend
from dragonlite.core.storage import Storage
from dragonlite.runtime.executable import Alarm
from dragonlite.runtime.operations import GraphOperation, HostCall, Operation
from dragonlite.runtime.schedule import Scheduler, Stage
from dragonlite.runtime.segment import NOTHING, Pass, Segment
from dragonlite.runtime.segment_metadata import Way


class Passes:
    """Runs stages forward, remembers each operation's last `Pass`, and goes back from those.

    A backward pass may cover other operations than any forward pass did, and must see edits to
    blobs. It stays fused where it covers a whole segment that nothing has edited. Otherwise it goes
    back one operation at a time, and tells `wish_for_cuts` which cuts would have spared it that.
    """

    def __init__(self, scheduler: Scheduler, wish_for_cuts: Callable[[Iterable[Operation]], None]):
        self._scheduler, self._wish_for_cuts = scheduler, wish_for_cuts
        self._last: dict[Operation, Pass | None] = {}

    def run(
        self,
        stage: Stage,
        backend: Backend,
        way: Way,
        keep: Set[Storage] = NOTHING,
        accumulate: bool = True,
        alarms: list[Alarm] | None = None,
    ) -> None:
        """Run a stage forward. The other arguments are for `Segment.run`."""
        if isinstance(stage, HostCall):
            stage.forward()
        elif not stage.needs_backward:
            stage.run(backend, way, keep, alarms=alarms)
        else:
            recycled = self._end_last_pass(stage)
            done = stage.run(backend, way, keep, accumulate, alarms, recycled)
            self._last.update(dict.fromkeys(stage.operations, done))

    def _end_last_pass(self, segment: Segment) -> Sequence[Storage]:
        """Drop the segment's last pass, and return its buffers for the next one to reuse."""
        last = self._last.get(segment.operations[0])
        self._last.update(dict.fromkeys(segment.operations))
        return last.saved.intermediates if last and last.saved and last.segment is segment else ()

    def backward(
        self,
        operation: Operation,
        backend: Backend,
        fusable: Container[Operation] = (),
        keep: Set[Storage] = NOTHING,
        overwriting: Container[Segment] = (),
    ) -> Sequence[Operation]:
        """Go back through `operation`, or through its whole segment if all of that is `fusable`.

        Returns the segment's operations in the second case, and nothing in the first. The segments
        in `overwriting` replace their parameters' gradients, and do not add to them.
        """
        if isinstance(operation, HostCall):
            operation.backward()
            return ()
        assert isinstance(operation, GraphOperation)
        last = self._last.get(operation)
        if last and len((segment := last.segment).operations) > 1:
            if operation in fusable and self._stays_fused(last, fusable):
                last.backward(keep, accumulate=segment not in overwriting)
                return segment.operations
            for gradient in segment.parameter_gradients if segment in overwriting else ():
                gradient.zero()
            apart = last.apart(self._scheduler.alone)
            self._last |= {x: apart[x] for x in apart if self._last.get(x) is last}
            last = self._last[operation]
        if not (last and last.fits):  # no forward pass has seen these inputs
            last = self._last[operation] = self._scheduler.alone(operation).rerun(backend, {})
        last.backward()
        return ()

    def _stays_fused(self, last: Pass, fusable: Container[Operation]) -> bool:
        operations = last.segment.operations
        neighbours = list(itertools.pairwise(operations))
        going_back = [x for x in operations if x.needs_backward]
        if any(self._last.get(x) is not last for x in going_back):
            return False
        if not all(x in fusable for x in going_back):
            self._wish_for_cuts(b for a, b in neighbours if (a in fusable) != (b in fusable))
            return False
        if disturbed := last.disturbed():
            self._wish_for_cuts(b for a, b in neighbours if a in disturbed or b in disturbed)
        return disturbed == set()
