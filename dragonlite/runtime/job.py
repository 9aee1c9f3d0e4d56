"""A graph that is to be compiled, and which of its values go where."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dragonlite.backends.base import Backend
from dragonlite.base.lazy import cached_property
from dragonlite.compiler.task import Task
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.fingerprint import fingerprint
from dragonlite.graph.op import NARROW_PRECISIONS
from dragonlite.graph.requirements import Binder, Requirement
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.executable import Executable
from dragonlite.runtime.image import Image, IndexCheck, Interface, PartInterface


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

    @property
    def results(self) -> list[Tensor]:
        return [*self.outputs, *self.updates.values()]

    @property
    def updated(self) -> list[tuple[int, bool]]:
        """The position of each input that is updated, and whether that is in place."""
        positions = {x: position for position, x in enumerate(self.inputs)}
        pairs = self.updates.items()
        return [(positions[x], x in self.in_place and x.shape == new.shape) for x, new in pairs]

    def joined(self, other: Part) -> Part:
        return Part(
            [*self.inputs, *other.inputs],
            [*self.outputs, *other.outputs],
            {**self.updates, **other.updates},
            {*self.in_place, *other.in_place},
        )


class Job:
    """A `Part`, and perhaps a second one to run later. The `constants` seldom change."""

    def __init__(
        self,
        first: Part,
        second: Part | None = None,
        constants: Sequence[Tensor] = (),
        requirements: Iterable[Requirement] = (),
    ):
        self._parts = [first, second] if second else [first]
        self._constants, self._requirements = constants, list(requirements)

    def executable(self) -> Executable:
        return Executable(lambda: self)

    def fingerprint(self) -> str | None:
        """Equal for jobs that compile alike. None if the graph has an operator of the user's."""
        parts = self._parts
        return fingerprint(
            (
                [(x.inputs, x.results, x.updated) for x in parts],
                self._constants,
                self._requirements,
            ),
            inputs=[*(x for part in parts for x in part.inputs), *self._constants],
            roots=[y for part in parts for y in part.results],
        )

    def compile(self, backend: Backend) -> Image:
        task, interface = self._posed
        narrow = sorted(task.precisions().intersection(NARROW_PRECISIONS))
        return Image(
            interface, backend.compile(task), [x for x in narrow if not backend.honours(x)]
        )

    @property
    def task(self) -> Task:
        return self._posed[0]

    @property
    def interface(self) -> Interface:
        return self._posed[1]

    def _whole(self, tasks: Sequence[Task]) -> Task:
        return replace(tasks[0], constants=self._constants, then=tasks[1] if tasks[1:] else None)

    @cached_property
    def _posed(self) -> tuple[Task, Interface]:
        nodes = self._whole([Task(part.inputs, part.results) for part in self._parts]).nodes()
        tasks, parts = zip(*map(_posed, self._parts, nodes), strict=True)
        inputs = [*self._parts[0].inputs, *self._constants]
        stated = (r for some in nodes for node in some for r in node.requirements)
        binder = Binder([x.shape for x in inputs], [*self._requirements, *stated])
        return self._whole(tasks), Interface(binder, [x.label for x in inputs], list(parts))


def _posed(part: Part, nodes: Sequence[Tensor]) -> tuple[Task, PartInterface]:
    """The part as a task, with one more output for each check of indices among its `nodes`."""
    outputs, updated, checks = part.results, part.updated, []
    for node in nodes:
        if isinstance(op := node.op, CheckedIndices):
            checks.append(
                IndexCheck(op.count, op.ignored, op.noun, op.counted, op.fix, node.origin)
            )
            with origin_scope(node.origin):
                outputs.append(op.fault(node.inputs[0]))
    overwrites = {y: x for y, (x, same) in enumerate(updated, len(part.outputs)) if same}
    before, after = ([x.shape for x in tensors] for tensors in (part.inputs, outputs))
    return Task(part.inputs, outputs, overwrites), PartInterface(before, after, updated, checks)
