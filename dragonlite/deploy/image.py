"""A graph as the image that the C runtime runs: kernels, and a table of numbers that calls them.

`runtime.h` reads the table, and describes its records. A graph runs in *stages*. Each is one
program, or else a search for the true elements of a mask, whose count later sizes depend on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.codegen.compiling import programs_of, trace_kernels
from dragonlite.backends.cpu.machine import Machine
from dragonlite.compiler.fusion import stages
from dragonlite.compiler.plan import Plan, make_plans
from dragonlite.core.dtypes import FLOAT32, DType
from dragonlite.core.memory import Memory, Unchanging
from dragonlite.core.sizes import Dim, Shape, Sizes, example
from dragonlite.core.storage import Storage
from dragonlite.deploy.sizing import Code, Sizing, Words
from dragonlite.deploy.sources import ExportGraph
from dragonlite.deploy.targets import Target
from dragonlite.deploy.weights import Weights
from dragonlite.errors import ExportError
from dragonlite.graph.primitives.nonzero import TruePlaces
from dragonlite.graph.requirements import Binder, Requirement
from dragonlite.graph.walk import leaves
from dragonlite.kernels.language import Address
from dragonlite.runtime.cutting import HostNode, Results, Subgraph, operations_of
from dragonlite.runtime.job import Job, Part

VERSION = 1

#: The numbers of the dtypes in `runtime.h`.
DTYPES = ("float32", "float64", "int32", "int64", "uint8", "uint32", "bool")
_MOST_AXES, _HEADER_WORDS = 32, 14
_PROGRAM, _SEARCH = range(2)
# What an argument is relative to, if not to the tensor with that number.
_NOTHING, _ARENA, _WEIGHTS = -1, -2, -3
_NO_SIZES = Sizes({})


class NativeImage:
    """A compiled graph: its kernels, its weights, and the table that the C runtime reads.

    `graph` may have no host operator but `TruePlaces`. The runtime checks `requirements` on its
    sizes.
    """

    def __init__(
        self,
        graph: ExportGraph,
        requirements: Sequence[Requirement],
        target: Target,
        machine: Machine,
    ):
        self.words, self.weights = Words(), Weights()
        self.words.place([0] * _HEADER_WORDS)
        #: The IR of each kernel, with its number.
        self.kernels: dict[str, int] = {}
        self._backend = CpuBackend(machine)
        self._tensors: list[list[int]] = []
        self._numbers: dict[Storage, int] = {}

        inputs = {Storage((), x.dtype): x for x in graph.inputs}
        outputs = {Storage((), y.dtype): y for y in graph.outputs}
        names = [*graph.input_names, *graph.output_names]
        for (storage, x), name in zip((inputs | outputs).items(), names, strict=True):
            self._numbers[storage] = self._tensor(x.shape, x.dtype, name)
        operations = operations_of(inputs, Results(outputs))
        searches = [x.node for x in operations if isinstance(x, HostNode)]
        binder = Binder([x.shape for x in (*graph.inputs, *searches)], requirements)
        self._binder, self._unchecked = binder, list(binder.requirements)
        self._sizing = Sizing(self.words, binder.solved)

        self._take_sizes(range(len(inputs)), range(len(inputs)))
        for number, (x, name) in enumerate(zip(graph.inputs, graph.input_names, strict=True)):
            self._require_shape(number, x.shape, name)
        records = []
        for operation in operations:
            if isinstance(operation, Subgraph):
                program = self._program(operation)
                records.append([len(self._sizing.instructions), _PROGRAM, program])
                continue
            assert isinstance(operation, HostNode) and isinstance(operation.node.op, TruePlaces)
            (mask,), (result,), node = operation.inputs, operation.outputs, operation.node
            self._numbers[result] = places = self._tensor(node.shape, node.dtype)
            search = self.words.place([self._numbers[mask], places])
            records.append([len(self._sizing.instructions), _SEARCH, search])
            self._take_sizes([len(inputs) + searches.index(node)], [places])
        size, checksum = self.weights.identity()
        self.words[:_HEADER_WORDS] = [
            VERSION,
            *target.cpuid_masks,
            size,
            checksum - (checksum >> 63 << 64),  # as a signed word
            len(inputs),
            len(outputs),
            self.words.counted(self._tensors),
            self.words.counted(self._sizing.instructions),
            self.words.counted(records),
        ]

    def _tensor(self, shape: Shape, dtype: DType, name: str = "") -> int:
        """Add a tensor's record, and give its number."""
        if len(shape) > _MOST_AXES:
            message = f"a tensor has {len(shape)} axes, and compiled code takes {_MOST_AXES}"
            raise ExportError(message, fix="merge some axes")
        first_shape = self.words.counted([[max(example(dim), 0)] for dim in shape])
        record = [self.words.text(name), DTYPES.index(dtype.name), dtype.itemsize, first_shape]
        self._tensors.append(record)
        return len(self._tensors) - 1

    def _take_sizes(self, shapes: Sequence[int], tensors: Sequence[int]) -> None:
        """Add instructions that read symbolic sizes from `tensors`.

        `shapes` has the index of each tensor's shape in the binder.
        """
        sizing = self._sizing
        for atom, (index, axis, shift) in self._binder.sources.items():
            if index in shapes and atom not in self._binder.implied:
                size = sizing.emit(Code.SIZE, tensors[shapes.index(index)], axis)
                sizing.define(atom, sizing.emit(Code.ADD, size, sizing(-shift)))

    def _require_shape(self, tensor: int, shape: Shape, name: str) -> None:
        sizing = self._sizing
        shown = "".join(x * 2 if x in "{}" else x for x in repr(name))
        for axis, dim in enumerate(shape):
            slack = sizing.emit(Code.ADD, sizing.emit(Code.SIZE, tensor, axis), sizing(-dim))
            text = f"axis {axis} of input {shown} must have the size {{}}"
            sizing.emit(Code.REQUIRE_ZERO, slack, sizing.message(text, [dim], None))

    def _program(self, operation: Subgraph) -> int:
        """Compile one stage, and give the position of its record."""
        sizing, words = self._sizing, self.words
        for requirement in [x for x in self._unchecked if sizing.can_evaluate(x.slack)]:
            sizing.require(requirement)
            self._unchecked.remove(requirement)

        inputs, results = operation.declared, operation.trace({}, {}, None).outputs
        constants = leaves(results.values(), set(inputs.values()))
        job = Job(Part(list(inputs.values()), list(results.values())), constants=constants)
        *preparations, plan = make_plans(job.task, self._backend)
        offered = self._prepared(preparations, [x._held().for_reading() for x in constants])

        for storage, y in results.items():
            if storage not in self._numbers:
                self._numbers[storage] = self._tensor(y.shape, y.dtype)
        (part,) = job.interface.parts
        alarms = [self._tensor((), FLOAT32) for _ in part.checks]
        written = [*(self._numbers[storage] for storage in results), *alarms]
        shapes = [words.counted([[sizing(dim)] for dim in shape]) for shape in part.outputs]
        checks = [
            [
                alarm,
                sizing.message(
                    f"a {x.noun} is not one of the {{}} {x.counted}", [x.limit], x.origin
                ),
            ]
            for alarm, x in zip(alarms, part.checks, strict=True)
        ]

        *slots, arena = sizing.offsets(plan.arena.packing)
        buffers = [
            (number, sizing(0)) for number in (*map(self._numbers.__getitem__, inputs), *written)
        ]
        buffers += [(_WEIGHTS, sizing(self.weights.place(offered[x]))) for x in plan.ports.takes]
        buffers += [(_ARENA, slot) for slot in slots]
        scratch, stretches = self._launches(plan, buffers)
        outputs = words.counted(list(zip(written, shapes, strict=True)))
        return words.place([outputs, arena, scratch, stretches, words.counted(checks)])

    def _prepared(self, preparations: Sequence[Plan], constants: list[Memory]) -> list[Memory]:
        """The constants, followed by the packed weights, which are computed here and now."""
        offered = list(constants)
        # This processor may lack the instruction that rounds, and gets the same bits without it.
        for program in programs_of(preparations, replace(self._backend.machine, bfloat16=None)):
            kept = [Memory(_NO_SIZES(nbytes)) for nbytes in program.ports.keeps]
            program.bind(_NO_SIZES)(
                (), kept, Unchanging([constants[x] for x in program.ports.takes])
            )
            offered += kept
        return offered

    def _launches(self, plan: Plan, buffers: Sequence[tuple[int, int]]) -> tuple[int, int]:
        """Trace the plan's kernels, and add the records that launch them.

        It gives the register that holds each thread's scratch bytes, and the position of the
        records.
        """
        sizing, words, kernels = self._sizing, self.words, self.kernels
        launches, numbers = trace_kernels(
            [plan], self._backend.machine, lambda text: kernels.setdefault(text, len(kernels))
        )

        def argument(value: Address | Dim) -> list[int]:
            if not isinstance(value, Address):
                return [_NOTHING, sizing(value), sizing(0)]
            base, start = buffers[value.buffer]
            return [
                base,
                sizing.emit(Code.ADD, start, sizing(value.offset)),
                sizing(value.per_step),
            ]

        stretches = []
        for loop, groups in stages(plan.groups):
            records = [
                [numbers[kernel], sizing(kernel.tasks), words.counted(list(map(argument, passed)))]
                for kernel, passed in map(launches.__getitem__, groups)
            ]
            stretches.append([sizing(loop.count if loop else 1), words.counted(records)])
        needs = [sizing(kernel.scratch_bytes) for kernel in numbers]
        return sizing.fold(Code.MAXIMUM, [sizing(0), *needs]), words.counted(stretches)
