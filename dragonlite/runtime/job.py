"""A graph that is to be compiled, and which of its values go where."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from dragonlite.backends.base import Backend
from dragonlite.base.lazy import cached_property
from dragonlite.compiler.task import Task
from dragonlite.core.dtypes import INT64, DType
from dragonlite.core.sizes import (
    Sizes,
    TypicalSizes,
    constant_shape,
    own_example,
    symbol,
    typical_sizes,
)
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.fingerprint import fingerprint
from dragonlite.graph.op import NARROW_PRECISIONS
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.requirements import Binder, Requirement
from dragonlite.graph.scopes import origin_scope, setting
from dragonlite.graph.tensor import Tensor
from dragonlite.runtime.executable import Executable
from dragonlite.runtime.image import Image, IndexCheck, Interface, PartInterface
from dragonlite.runtime.scattered import rows_of
from dragonlite.runtime.size_classes import Shapes


@dataclass(frozen=True)
class Part:
    """One program's graph: its `outputs`, and a new value for each input in `updates`.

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


class Options(NamedTuple):
    #: Whether an output that is zero but for a few rows may be left as those rows.
    sparse: bool = False
    recomputes: bool = False


class Job:
    """A `Part`, and perhaps a second one to run later. The `constants` seldom change."""

    def __init__(
        self,
        first: Part,
        second: Part | None = None,
        constants: Sequence[Tensor] = (),
        requirements: Iterable[Requirement] = (),
        options: Options = Options(),  # noqa: B008
    ):
        self._parts, self._options = [first, second] if second else [first], options
        self._constants, self._requirements = constants, list(requirements)

    def executable(self) -> Executable:
        return Executable(lambda: self)

    def fingerprint(self) -> str | None:
        """A digest that is equal for jobs that compile alike; None with a user's own operator."""
        parts = self._parts
        return fingerprint(
            (
                [(x.inputs, x.results, x.updated) for x in parts],
                self._constants,
                self._requirements,
                tuple(self._options),
            ),
            inputs=[*(x for part in parts for x in part.inputs), *self._constants],
            roots=[y for part in parts for y in part.results],
        )

    @property
    def examples(self) -> Shapes:
        """The shapes of the inputs that its graph was built for."""
        return tuple([tuple(map(own_example, x.shape)) for x in self._parts[0].inputs])

    def compile(self, backend: Backend, sizes: Sizes | None = None) -> Image:
        """The job's image, with kernels chosen for these `sizes`, or else for its `examples`."""
        task, interface = self._posed
        narrow = sorted(task.precisions().intersection(NARROW_PRECISIONS))
        with setting(typical_sizes, TypicalSizes(sizes) if sizes else None):
            programs = backend.compile(task)
        return Image(interface, programs, [x for x in narrow if not backend.honours(x)])

    @property
    def task(self) -> Task:
        return self._posed[0]

    @property
    def interface(self) -> Interface:
        return self._posed[1]

    def _whole(self, tasks: Sequence[Task]) -> Task:
        then, recomputes = tasks[1] if tasks[1:] else None, self._options.recomputes
        return replace(tasks[0], constants=self._constants, then=then, recomputes=recomputes)

    @cached_property
    def _posed(self) -> tuple[Task, Interface]:
        nodes = self._whole([Task(part.inputs, part.results) for part in self._parts]).nodes()
        tasks, parts = zip(*map(partial(_posed, self._options), self._parts, nodes), strict=True)
        inputs = [*self._parts[0].inputs, *self._constants]
        stated = (r for some in nodes for node in some for r in node.requirements)
        binder = Binder([x.shape for x in inputs], [*self._requirements, *stated])
        return self._whole(tasks), Interface(binder, [x.label for x in inputs], list(parts))


def _posed(options: Options, part: Part, nodes: Sequence[Tensor]) -> tuple[Task, PartInterface]:
    """The part as a task, with one more output for each check of indices among its `nodes`."""
    given = set(part.inputs)
    found = {
        n: x for n, y in enumerate(part.outputs) if options.sparse and (x := rows_of(y, given))
    }
    sparse = [(number, constant_shape(part.outputs[number].shape)) for number in found]
    values = [found[n].values if n in found else y for n, y in enumerate(part.outputs)]
    part = replace(part, outputs=values + [x.indices for x in found.values()])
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
    return Task(part.inputs, outputs, overwrites), PartInterface(
        before, after, updated, checks, sparse
    )


def scattering(shape: tuple[int, ...], dtype: DType) -> Job:
    """The job that makes a whole tensor from the indices and the values of its rows."""
    count = symbol("rows")
    indices = Tensor.leaf((count, *(1 for _ in shape[1:])), INT64)
    values = Tensor.leaf((count, *shape[1:]), dtype)
    return Job(Part([indices, values], [ScatterAdd(0, shape[0])(values, indices)]))
