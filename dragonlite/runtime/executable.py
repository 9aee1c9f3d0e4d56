"""A graph compiled once for each back end, bound for each size, and run on storages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import numpy as np

from dragonlite.backends.base import Backend, Program, Run
from dragonlite.base.collector import collector_paused
from dragonlite.compiler.plan import Task
from dragonlite.core.sizes import Sizes
from dragonlite.core.storage import Settled, Storage
from dragonlite.errors import BadIndexError, LimitError
from dragonlite.graph.checks import NO_FAULT, CheckedIndices
from dragonlite.graph.requirements import Binder, Requirement
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors

# Bindings kept for each executable. One takes a few kilobytes, and a millisecond to make again.
_KEPT_BINDINGS = 128

Shapes = tuple[tuple[int, ...], ...]


class Binding(NamedTuple):
    sizes: Sizes
    output_shapes: list[tuple[int, ...]]
    runs: dict[Backend, Run]


class Alarm(NamedTuple):
    #: Holds the worst bad index of a run, or NO_FAULT.
    storage: Storage
    error: Callable[[float], BadIndexError]


#: While it is set, runs on that back end list their alarms there, and do not wait to read them.
postponed_alarms: ContextVar[tuple[Backend, list[Alarm]] | None] = ContextVar(
    "postponed_alarms", default=None
)


class Executable:
    """Computes `outputs`, and gives each input that is a key of `updates` its new value.

    Updates overwrite their inputs' memory if `in_place`. Otherwise they go to a second buffer,
    which leaves a snapshot of the old value intact at no cost. What depends only on `steady`
    inputs, such as packed weights, may be kept until one of those changes.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        updates: Mapping[Tensor, Tensor] | None = None,
        in_place: Iterable[Tensor] = (),
        requirements: Iterable[Requirement] = (),
        steady: Iterable[Tensor] = (),
    ):
        updates, in_place = updates or {}, set(in_place)
        positions = {x: position for position, x in enumerate(inputs)}
        results = [*outputs, *updates.values()]
        nodes = [node for node in ancestors(results, positions) if node not in positions]
        self._names = [x.label for x in inputs]
        self._binder = Binder(
            [x.shape for x in inputs],
            [*requirements, *(r for node in nodes for r in node.requirements)],
        )
        self._updated = [
            (positions[x], x in in_place and x.shape == new.shape) for x, new in updates.items()
        ]
        overwrites = {len(outputs) + i: p for i, (p, same) in enumerate(self._updated) if same}

        self._checks: list[tuple[CheckedIndices, Tensor, Storage]] = []
        for node in nodes:
            if isinstance(node.op, CheckedIndices):
                with origin_scope(node.origin):
                    results.append(node.op.fault(node.inputs[0]))
                self._checks.append((node.op, node, Storage((), np.float32)))

        unchanged = [positions[x] for x in steady if x not in updates]
        self._task = Task(inputs, results, overwrites, unchanged)
        self.first_steady = self._task.first_steady
        self._settled = Settled([])
        self._last: tuple[Shapes, Settled, Binding] | None = None
        self._programs: dict[Backend, Program] = {}
        self._bindings: dict[Shapes, Binding] = {}

    def bind(self, shapes: Shapes) -> Binding:
        """Raises `ShapeError` if the graph cannot take inputs of these shapes."""
        binding = self._bindings.get(shapes)
        if binding is None:
            sizes = self._binder.bind(shapes, self._names)
            binding = Binding(sizes, [sizes.shape(y.shape) for y in self._task.outputs], {})
            if len(self._bindings) >= _KEPT_BINDINGS:
                self._bindings.pop(next(iter(self._bindings)), None)
            self._bindings[shapes] = binding
        return binding

    def __call__(
        self, backend: Backend, sources: Sequence[Storage], results: Sequence[Storage]
    ) -> Sizes:
        """`sources` hold the inputs; `results` are resized to take the outputs."""
        varying, steady = sources[: self.first_steady], sources[self.first_steady :]
        if not (settled := self._settled).holds_for(steady):
            settled = self._settled = Settled(steady)
        shapes, last = tuple([source.shape for source in varying]), self._last
        if not last or last[0] != shapes or last[1] is not settled:
            last = self._last = shapes, settled, self.bind(shapes + settled.shapes)
        binding = last[2]
        run = binding.runs.get(backend)
        if run is None:
            if backend not in self._programs:
                with collector_paused():
                    self._programs[backend] = backend.compile(self._task)
            run = binding.runs[backend] = self._programs[backend].bind(binding.sizes)

        reads = [source.for_reading() for source in varying] + settled.memories
        targets = list(results)
        old_values = []  # held until the run ends, so that their memory is not handed out again
        for position, in_place in self._updated:
            source = sources[position]
            if in_place:
                source.for_updating()
            else:
                old_values.append(source.snapshot())
                reads[position] = old_values[-1].memory
            targets.append(source)
        targets += [alarm for _, _, alarm in self._checks]
        try:
            for target, shape in zip(targets, binding.output_shapes, strict=True):
                target.resize(shape)
            run(reads, [target.for_overwriting() for target in targets])
        except MemoryError as error:
            replaced = (sources[position] for position, in_place in self._updated if not in_place)
            for source, old in zip(replaced, old_values, strict=True):
                source.take_back(old)
            for result in results:  # so that a smaller size finds room
                if not result.memory.lent:
                    result.clear()
            first = [source.shape for source in sources[:2]]
            reason = error.message if isinstance(error, LimitError) else error
            raise LimitError(
                f"inputs of shapes {first} need too much memory: {reason}",
                fix="use a smaller batch or smaller images",
            ) from None
        backend.runs += 1

        for check, node, alarm in self._checks:
            if (later := postponed_alarms.get()) and later[0] is backend:
                error_for = partial(check.error, sizes=binding.sizes, origin=node.origin)
                later[1].append(Alarm(alarm, error_for))
            elif (label := float(alarm.read())) != NO_FAULT:
                raise check.error(label, binding.sizes, node.origin)
        return binding.sizes
