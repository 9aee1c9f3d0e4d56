"""A graph compiled once for each back end, bound for each size, and run on storages."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dragonlite.backends.base import Backend, Program, Run
from dragonlite.base.collector import collector_paused
from dragonlite.base.recent import Recent
from dragonlite.compiler.task import Task
from dragonlite.core.memory import Unchanging
from dragonlite.core.sizes import Sizes
from dragonlite.core.storage import Constants, Storage
from dragonlite.errors import BadIndexError, LimitError
from dragonlite.graph.checks import NO_FAULT, CheckedIndices
from dragonlite.graph.requirements import Binder, Requirement
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.prepared import PreparedWeights

# Bindings kept for each executable. One takes a few kilobytes, and a millisecond to make again.
_KEPT_BINDINGS = 128

Shapes = tuple[tuple[int, ...], ...]
NO_CONSTANTS = Constants()


@dataclass(frozen=True)
class Part:
    """Computes `outputs`, and gives each input that is a key of `updates` its new value.

    An update that is `in_place` overwrites its input's memory. Any other goes to a second buffer,
    which leaves a snapshot of the old value intact at no cost.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    updates: Mapping[Tensor, Tensor] = field(default_factory=dict)
    in_place: Collection[Tensor] = ()

    def joined(self, other: Part) -> Part:
        return Part(
            [*self.inputs, *other.inputs],
            [*self.outputs, *other.outputs],
            {**self.updates, **other.updates},
            {*self.in_place, *other.in_place},
        )


class Alarm(NamedTuple):
    """A check of indices whose result has not been read yet."""

    #: Holds the worst bad index of a run, or NO_FAULT.
    storage: Storage
    error: Callable[[float], BadIndexError]


class _Bound(NamedTuple):
    """One part's program, for one size."""

    run: Run
    #: Of its outputs, its updates, its alarms and then the bytes that it saves.
    shapes: list[tuple[int, ...]]


class Binding(NamedTuple):
    sizes: Sizes
    programs: dict[tuple[Backend, int], _Bound]


class Saved(NamedTuple):
    """What a run of the first part leaves for the second."""

    backend: Backend
    binding: Binding
    #: Snapshots of the inputs and outputs that the second part reads, and `intermediates`.
    taken: list[Storage]
    #: Bytes, in whatever layout the kernels chose.
    intermediates: list[Storage]


class _PartTask:
    """A `Part` as a `Task`, whose outputs are the part's, its updates, and then its alarms."""

    def __init__(self, part: Part, nodes: Sequence[Tensor]):
        positions = {x: position for position, x in enumerate(part.inputs)}
        #: The position of each input that is updated, and whether that is in place.
        self.updated = [
            (positions[x], x in part.in_place and x.shape == new.shape)
            for x, new in part.updates.items()
        ]
        outputs = [*part.outputs, *part.updates.values()]
        self.checks = [(x.op, x.origin) for x in nodes if isinstance(x.op, CheckedIndices)]
        self.alarms = [Storage((), np.float32) for _ in self.checks]
        for node in nodes:
            if isinstance(node.op, CheckedIndices):
                with origin_scope(node.origin):
                    outputs.append(node.op.fault(node.inputs[0]))
        overwritten = enumerate(self.updated, len(part.outputs))
        self.task = Task(part.inputs, outputs, {y: x for y, (x, same) in overwritten if same})


class Executable:
    """A `Part`, and perhaps a second one for `resume` to run later.

    What depends only on the `constants` is prepared once, and kept until one of them changes.
    After an exception the results and the updated inputs hold anything; a `Checkpoint` undoes that.
    """

    def __init__(
        self,
        first: Part,
        second: Part | None = None,
        constants: Sequence[Tensor] = (),
        requirements: Iterable[Requirement] = (),
    ):
        def bare(part: Part) -> Task:
            return Task(part.inputs, [*part.outputs, *part.updates.values()])

        then = bare(second) if second else None
        nodes = replace(bare(first), constants=constants, then=then).nodes()
        self._stages = list(map(_PartTask, filter(None, (first, second)), nodes))
        then = self._stages[1].task if second else None
        self._task = replace(self._stages[0].task, constants=constants, then=then)
        inputs = [*first.inputs, *constants]
        self._names = [x.label for x in inputs]
        stated = (r for part in nodes for node in part for r in node.requirements)
        self._binder = Binder([x.shape for x in inputs], [*requirements, *stated])
        self._compiled: dict[Backend, tuple[Sequence[Program], PreparedWeights]] = {}
        self._bindings: Recent[Shapes, Binding] = Recent(_KEPT_BINDINGS)
        self._last: tuple[Shapes, Shapes, Binding] | None = None

    def programs(self, backend: Backend) -> Sequence[Program]:
        """The preparations, and then the program of each part. The first call compiles them."""
        if backend not in self._compiled:
            with collector_paused():
                programs = backend.compile(self._task)
            *preparations, first = programs[: len(programs) - len(self._stages) + 1]
            weights = PreparedWeights(backend, preparations, first.ports.takes)
            self._compiled[backend] = programs, weights
        return self._compiled[backend][0]

    def release_prepared_weights(self) -> None:
        for _, weights in self._compiled.values():
            weights.release()

    @property
    def last_sizes(self) -> Sizes | None:
        return self._last[2].sizes if self._last else None

    def bind(self, shapes: Shapes) -> Binding:
        """Raises `ShapeError` if the graph cannot take inputs and constants of these shapes."""
        return self._bindings.find(
            shapes, lambda: Binding(self._binder.bind(shapes, self._names), {})
        )

    def _bound(self, backend: Backend, binding: Binding, part: int) -> _Bound:
        program, sizes = self.programs(backend)[part - len(self._stages)], binding.sizes
        shapes = [sizes.shape(y.shape) for y in self._stages[part].task.outputs]
        shapes += [(sizes(nbytes),) for nbytes in program.ports.keeps]
        bound = binding.programs[backend, part] = _Bound(program.bind(sizes), shapes)
        return bound

    def __call__(
        self,
        backend: Backend,
        sources: Sequence[Storage],
        results: Sequence[Storage],
        constants: Constants = NO_CONSTANTS,
        alarms: list[Alarm] | None = None,
        recycled: Sequence[Storage] = (),
    ) -> Saved | None:
        """Run the first part. `sources` hold its inputs; `results` are resized to take its outputs.

        A bad index raises, unless there is a list of `alarms` for the caller to look at later.
        What is saved for a second part goes into `recycled`, an earlier run's intermediates.
        """
        shapes, last = tuple([source.shape for source in sources]), self._last
        if not last or last[0] != shapes or last[1] is not constants.shapes:
            last = self._last = shapes, constants.shapes, self.bind(shapes + constants.shapes)
        binding, stage = last[2], self._stages[0]
        bound = binding.programs.get((backend, 0)) or self._bound(backend, binding, 0)
        programs, weights = self._compiled[backend]
        if self._task.then is None:
            self._run(backend, stage, bound, sources, results, (), weights(constants))
            if stage.checks:
                _report(stage, binding.sizes, alarms)
            return None

        kept = list(recycled[: len(programs[0].ports.keeps)])
        kept += [Storage((0,), np.uint8) for _ in programs[0].ports.keeps[len(kept) :]]
        takes = programs[1].ports.takes
        taken = [sources[number].snapshot() for number in takes if number < len(sources)]
        targets = self._run(backend, stage, bound, sources, results, kept, weights(constants))
        _report(stage, binding.sizes, alarms)
        for number in takes[len(taken) :]:
            own = number - len(sources) >= len(stage.task.outputs)
            target = targets[number - len(sources)]
            taken.append(target if own else target.snapshot())
        return Saved(backend, binding, taken, kept)

    def resume(self, saved: Saved, sources: Sequence[Storage], results: Sequence[Storage]) -> None:
        """Run the second part, any number of times. It gives `sources` the shapes that it needs."""
        backend, binding, stage = saved.backend, saved.binding, self._stages[1]
        for source, x in zip(sources, stage.task.inputs, strict=True):
            source.resize(binding.sizes.shape(x.shape))
        bound = binding.programs.get((backend, 1)) or self._bound(backend, binding, 1)
        taken = Unchanging([storage.memory for storage in saved.taken])
        self._run(backend, stage, bound, sources, results, (), taken)
        _report(stage, binding.sizes, None)

    @staticmethod
    def _run(
        backend: Backend,
        stage: _PartTask,
        bound: _Bound,
        sources: Sequence[Storage],
        results: Sequence[Storage],
        kept: Sequence[Storage],
        taken: Unchanging,
    ) -> list[Storage]:
        """Returns all the storages that were written, in the program's order."""
        reads = [source.for_reading() for source in sources]
        targets = list(results)
        old_values = []  # held until the run ends, so that their memory is not handed out again
        for position, in_place in stage.updated:
            source = sources[position]
            if in_place:
                source.for_updating()
            else:
                old_values.append(source.snapshot())
                reads[position] = old_values[-1].memory
            targets.append(source)
        targets += stage.alarms
        targets += kept
        if not targets:  # as for a Split, or a Dropout that is not training
            return targets
        try:
            for target, shape in zip(targets, bound.shapes, strict=True):
                if target.shape != shape:
                    target.resize(shape)
            bound.run(reads, [target.for_overwriting() for target in targets], taken)
        except MemoryError as error:
            for result in (*results, *kept):  # so that a smaller size finds room
                if not result.memory.lent:
                    result.clear()
            first = [source.shape for source in sources[:2]]
            reason = error.message if isinstance(error, LimitError) else error
            raise LimitError(
                f"inputs of shapes {first} need too much memory: {reason}",
                fix="use a smaller batch or smaller images",
            ) from None
        backend.runs += 1
        return targets


def _report(stage: _PartTask, sizes: Sizes, alarms: list[Alarm] | None) -> None:
    for (check, origin), storage in zip(stage.checks, stage.alarms, strict=True):
        if alarms is not None:
            alarms.append(Alarm(storage, partial(check.error, sizes=sizes, origin=origin)))
        elif (index := float(storage.read())) != NO_FAULT:
            raise check.error(index, sizes, origin)
