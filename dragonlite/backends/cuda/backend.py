"""The CUDA back end: compiles a plan into launches, and hands each run to the GPU's queue."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dragonlite.backends.base import Accelerator
from dragonlite.backends.cuda import exchange, nccl
from dragonlite.backends.cuda.gpu import Gpu, Pointer
from dragonlite.backends.cuda.graphs import Work
from dragonlite.backends.cuda.kernels import trace_kernel, trace_wave
from dragonlite.backends.cuda.launches import Wave, gather_launches
from dragonlite.backends.cuda.libraries.choice import Libraries
from dragonlite.backends.cuda.lowering import gpu_lowerings
from dragonlite.backends.cuda.printer import print_kernel
from dragonlite.backends.cuda.settings import Settings, current_settings
from dragonlite.backends.cuda.steps import (
    LIBRARY_ALIGNMENT,
    KernelStep,
    LibraryStep,
    calls_library,
    library_result,
)
from dragonlite.compiler.fusion import Group, stages
from dragonlite.compiler.memory import nbytes
from dragonlite.compiler.plan import Plan, make_plans
from dragonlite.compiler.task import Task
from dragonlite.core.dtypes import DType
from dragonlite.core.memory import Array, Memory, Unchanging
from dragonlite.core.sizes import Sizes
from dragonlite.core.storage import Storage
from dragonlite.kernels.language import Kernel

_names = itertools.count()


class CudaBackend(Accelerator):
    name = "cuda"

    def __init__(self, index: int):
        self.gpu = Gpu(index)
        self.libraries = Libraries(self.gpu)
        self.lowerings = gpu_lowerings(self.gpu.multiprocessors, self.gpu.has_bfloat16)

    def honours(self, precision: str) -> bool:
        return precision == "bfloat16" and self.gpu.has_bfloat16

    def gathered(self, plan: Plan) -> Plan:
        return gather_launches(plan)

    def compile(self, task: Task) -> list[CudaProgram]:
        plans = make_plans(task, self)
        kernels = {group: trace_kernels(plan, group) for plan in plans for group in plan.groups}
        functions = iter(self.gpu.load([print_kernel(k) for run in kernels.values() for k in run]))
        ours = {
            group: [KernelStep(self.gpu, next(functions), kernel) for kernel in run]
            for group, run in kernels.items()
        }
        return [CudaProgram(plan, ours, self.gpu, self.libraries) for plan in plans]

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def launch_together(self, action: Callable[[], None]) -> None:
        self.gpu.queue.together(action)

    def read_later(self, storages: Sequence[Storage]) -> Callable[[], list[Array]]:
        return exchange.read_later(self.gpu, storages)

    def adopt(self, array: Any, dtype: DType | None, what: str) -> Any:
        return exchange.adopt(self.gpu, array, dtype, what)

    def copy_in(self, adopted: Any, storage: Storage) -> None:
        exchange.copy_from(self.gpu, adopted, storage)

    def copy_out(self, storage: Storage) -> Any:
        return exchange.copy_of(self.gpu, storage)

    def peer_name(self) -> str:
        return nccl.bus_id(self.gpu) if nccl.available() else ""

    def new_job(self) -> bytes:
        return nccl.new_uid()

    def join(self, job: bytes, rank: int, size: int) -> nccl.Communicator:
        return nccl.Communicator(self.gpu, job, rank, size)


def trace_kernels(plan: Plan, group: Group) -> list[Kernel]:
    """A group that is a library call and nothing more has none."""
    if isinstance(group, Wave):
        return trace_wave(plan, group)
    if not calls_library(group):
        return [trace_kernel(plan, group)]
    return [trace_kernel(plan, group, library_result)] if len(group.nodes) > 1 else []


class CudaProgram:
    """A plan's launches: for each group, our own `kernels`, or a library call with its epilogue."""

    def __init__(
        self,
        plan: Plan,
        kernels: Mapping[Group, Sequence[KernelStep]],
        gpu: Gpu,
        libraries: Libraries,
    ):
        self.plan, self.ports, self.gpu, self.libraries = plan, plan.ports, gpu, libraries
        steps: dict[Group, Sequence[KernelStep | LibraryStep]] = {}
        for group in plan.groups:
            steps[group] = ours = kernels[group]
            if calls_library(group):
                steps[group] = [LibraryStep(libraries, plan, group, ours[0] if ours else None)]
        self.stages = [
            (loop.count if loop else 1, [step for group in run for step in steps[group]])
            for loop, run in stages(plan.groups)
        ]

    def bind(self, sizes: Sizes) -> BoundProgram:
        return BoundProgram(self, sizes)


class BoundProgram:
    def __init__(self, program: CudaProgram, sizes: Sizes):
        self._program = program
        self._sizes = sizes
        with program.gpu.ahead():
            self._schedule = _Schedule(program, sizes, current_settings())

    def __call__(
        self, inputs: Sequence[Memory], outputs: Sequence[Memory], taken: Unchanging
    ) -> None:
        gpu, settings = self._program.gpu, current_settings()
        with gpu.ahead():
            if self._schedule.settings is not settings:
                self._schedule = _Schedule(self._program, self._sizes, settings)
            schedule = self._schedule
            buffers = [gpu.buffer(memory) for memory in (*inputs, *taken.memories)]
            # An output that fills only the start of its memory must keep the rest.
            filled = zip(outputs, schedule.given_bytes[len(inputs) :], strict=False)
            buffers[len(inputs) : len(inputs)] = [
                gpu.buffer(x, write=True, overwrite=count >= x.nbytes) for x, count in filled
            ]

            def issue(arena: Pointer) -> None:
                schedule.issue([buffer.pointer for buffer in buffers], arena)

            size, launches = schedule.arena_bytes, schedule.launches
            repeatable = not self._program.plan.overwrites
            gpu.queue.submit(Work(schedule.name, buffers, size, launches, issue, repeatable))
            for memory in outputs:
                memory.refresh_views()


class _Schedule:
    """A program's launches for one size, with every library plan chosen and checked."""

    def __init__(self, program: CudaProgram, sizes: Sizes, settings: Settings):
        self.name, self.settings = next(_names), settings
        self._stages = [
            (sizes(repeats), [step.bind(sizes, settings) for step in steps])
            for repeats, steps in program.stages
        ]
        program.libraries.end_trials()
        self.given_bytes = [sizes(nbytes(x)) for x in program.plan.given]
        *slots, end = program.plan.arena.offsets(sizes)
        self._starts = [*slots, end + -end % LIBRARY_ALIGNMENT]
        scratch = [x.scratch_bytes for _, launches in self._stages for x in launches]
        self.arena_bytes = self._starts[-1] + max(scratch, default=0)
        self.launches = sum(repeats * len(launches) for repeats, launches in self._stages)

    def issue(self, given: Sequence[Pointer], arena: Pointer) -> None:
        pointers = [*given, *(arena + start for start in self._starts)]
        for repeats, launches in self._stages:
            for step, launch in itertools.product(range(repeats), launches):
                launch.issue(pointers, step)
