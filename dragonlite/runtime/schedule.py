"""The one scheduler: it cuts a list of operations into segments, with Python in between."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence, Set
from weakref import WeakValueDictionary

from dragonlite.base.lazy import cached_property
from dragonlite.core.storage import Storage
from dragonlite.runtime.operations import GraphOperation, HostCall, Operation
from dragonlite.runtime.segment import Segment

Stage = Segment | HostCall


def operations_in(stage: Stage) -> Sequence[Operation]:
    return stage.operations if isinstance(stage, Segment) else [stage]


class Schedule:
    def __init__(self, stages: list[Stage]):
        self.stages = stages

    @cached_property
    def sole_writers(self) -> set[Segment]:
        """The fused segments that share no parameter with another stage.

        They can replace their parameters' gradients, where other stages must add to zeros.
        """
        writers = Counter(x for stage in self.stages for x in set(stage.parameter_gradients))
        fused = (x for x in self.stages if isinstance(x, Segment) and len(x.operations) > 1)
        return {
            segment
            for segment in fused
            if all(writers[gradient] == 1 for gradient in segment.parameter_gradients)
        }


def leading_to(operations: Sequence[Operation], wanted: Iterable[Storage]) -> list[Operation]:
    """The operations that `wanted` depends on, in their order."""
    needed, found = set(wanted), []
    for operation in reversed(operations):
        if not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
            found.append(operation)
    return found[::-1]


class Scheduler:
    """Schedules any stretch of `operations`, and shares segments between the schedules.

    A segment fills what is `wanted`, and what an operation outside it reads. It drops its other
    outputs. With `replays`, those are computed when someone looks at one. With `recomputes`, the
    backward pass computes most activations again, and they are not saved.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        wanted: Set[Storage],
        replays: bool = True,
        recomputes: bool = False,
    ):
        self._wanted, self._replays, self._recomputes = wanted, replays, recomputes
        self._readers: dict[Storage, set[Operation]] = defaultdict(set)
        for operation in operations:
            for storage in (
                *operation.inputs,
                *(operation.seeds if operation.needs_backward else ()),
            ):
                self._readers[storage].add(operation)
        self._fused: WeakValueDictionary[tuple[Operation, ...], Segment] = WeakValueDictionary()
        self._alone: dict[GraphOperation, Segment] = {}

    def schedule(
        self, operations: Iterable[Operation], cuts: Container[Operation] = ()
    ) -> Schedule:
        """The stages that run `operations`. Nothing is fused or moved across the start of a cut."""
        stages: list[Stage] = []
        run: list[GraphOperation] = []
        for operation in operations:
            stands = isinstance(operation, HostCall) and not _can_precede(operation, run)
            if run and (stands or operation in cuts):
                stages.append(self._segment(run))
                run = []
            if isinstance(operation, GraphOperation):
                run.append(operation)
            else:
                assert isinstance(operation, HostCall)
                stages.append(operation)
        return Schedule([*stages, self._segment(run)] if run else stages)

    def alone(self, operation: GraphOperation) -> Segment:
        """The segment of one operation, which drops nothing."""
        if operation not in self._alone:
            self._alone[operation] = Segment([operation], None, self._replays, self._recomputes)
        return self._alone[operation]

    def _segment(self, run: Sequence[GraphOperation]) -> Segment:
        if len(run) == 1:
            return self.alone(run[0])
        if (segment := self._fused.get(tuple(run))) is None:
            inside = set(run)
            read_outside = {x for x, readers in self._readers.items() if not readers <= inside}
            segment = Segment(run, read_outside | self._wanted, self._replays, self._recomputes)
            self._fused[tuple(run)] = segment
        return segment


def _can_precede(call: HostCall, run: Sequence[Operation]) -> bool:
    """Whether `call` is independent of `run`, and so can go before it without cutting it."""
    touched, written = {*call.inputs, *call.outputs}, set(call.outputs)
    return call.movable and all(
        touched.isdisjoint(x.outputs) and written.isdisjoint(x.inputs) for x in run
    )
