"""A plan's launches on a GPU: bound for each size, and handed to the GPU's queue for each run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from dragonlite.backends.base import LossScale, current_loss_scale
from dragonlite.backends.cuda.buffers import COUNTERS, LOSS_SCALE, WORKSPACE
from dragonlite.backends.cuda.gpu import Gpu, GpuBuffer, Pointer
from dragonlite.backends.cuda.graphs import Submission
from dragonlite.backends.cuda.launches import running_order
from dragonlite.backends.cuda.libraries.choice import Libraries
from dragonlite.backends.cuda.libraries.problems import LIBRARY_ALIGNMENT
from dragonlite.backends.cuda.settings import Settings, current_settings
from dragonlite.backends.cuda.steps import KernelStep, steps_of
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.memory import nbytes
from dragonlite.compiler.plan import Plan
from dragonlite.core.memory import Memory, Unchanging
from dragonlite.core.sizes import Sizes

_names = itertools.count()


class CudaProgram:
    """A compiled plan, in which each group is some of our own `kernels` or a library call."""

    def __init__(
        self,
        plan: Plan,
        kernels: Mapping[Group, Sequence[KernelStep]],
        gpu: Gpu,
        libraries: Libraries,
    ):
        self.plan, self.ports, self.gpu, self.libraries = plan, plan.ports, gpu, libraries
        self.steps = {x: steps_of(libraries, plan, x, kernels[x]) for x in plan.groups}
        #: What it reads as the loss scale outside a training step.
        self.unscaled = LossScale(1)

    def bind(self, sizes: Sizes) -> BoundProgram:
        return BoundProgram(self, sizes)


class BoundProgram:
    """A `CudaProgram` for one size. Calling it hands a run to the GPU's queue."""

    def __init__(self, program: CudaProgram, sizes: Sizes):
        self._program = program
        self._sizes = sizes
        with program.gpu.ahead():
            self._schedule = _Schedule(program, sizes, current_settings())

    def __call__(
        self, inputs: Sequence[Memory], outputs: Sequence[Memory], taken: Unchanging
    ) -> None:
        gpu = self._program.gpu
        with gpu.ahead():
            gpu.queue.submit(self.work(inputs, outputs, taken))
            for memory in outputs:
                memory.refresh_views()

    def work(
        self, inputs: Sequence[Memory], outputs: Sequence[Memory], taken: Unchanging
    ) -> Submission:
        """One run, whose outputs count as written from now on. Call it while holding the GPU."""
        gpu, settings = self._program.gpu, current_settings()
        if self._schedule.settings is not settings:
            self._schedule = _Schedule(self._program, self._sizes, settings)
        schedule = self._schedule
        buffers = [gpu.buffer(memory) for memory in (*inputs, *taken.memories)]
        # An output that fills only the start of its memory must keep the rest.
        filled = zip(outputs, schedule.given_bytes[len(inputs) :], strict=False)
        buffers[len(inputs) : len(inputs)] = [
            gpu.buffer(x, write=True, overwrite=count >= x.nbytes) for x, count in filled
        ]
        if schedule.reads_loss_scale:
            scale = current_loss_scale.get() or self._program.unscaled
            scale.is_used = True
            buffers.append(gpu.buffer(scale.factor.for_reading()))
        return Submission(
            schedule.name,
            buffers,
            schedule.arena_bytes,
            range(len(schedule.launches)),
            schedule.issue,
            schedule.last_uses,
            repeatable=not self._program.plan.overwrites,
        )


class _Schedule:
    """A program's launches for one size, with every library plan chosen and checked."""

    def __init__(self, program: CudaProgram, sizes: Sizes, settings: Settings):
        self.name, self.settings, plan = next(_names), settings, program.plan
        bound = {x: [step.bind(sizes, settings) for step in program.steps[x]] for x in plan.groups}
        program.libraries.end_trials()
        #: Each launch in order, with the step of its loop.
        self.launches = [
            (x, step) for group, step in running_order(plan, sizes) for x in bound[group]
        ]
        needs = [launch.needs for own in bound.values() for launch in own]
        counter_bytes, workspace_bytes = (
            max((x.get(buffer, 0) for x in needs), default=0) for buffer in (COUNTERS, WORKSPACE)
        )
        self._counters = program.gpu.allocate(counter_bytes).pointer if counter_bytes else None
        self.reads_loss_scale = any(LOSS_SCALE in x for x in needs)

        self.given_bytes = [sizes(nbytes(x)) for x in plan.given]
        ends = {buffer: end for end, (x, _) in enumerate(self.launches, 1) for buffer in x.needs}
        #: For each of `Submission.buffers`, how many launches there are up to the last that touches
        #: it.
        self.last_uses = [ends.get(x, 0) for x in (*range(len(self.given_bytes)), LOSS_SCALE)]
        *self._starts, end = plan.arena.offsets(sizes)
        self._workspace = end + -end % LIBRARY_ALIGNMENT
        self.arena_bytes = self._workspace + workspace_bytes

    def issue(self, buffers: Sequence[GpuBuffer], arena: Pointer, which: range) -> None:
        pointers = [buffer.pointer for buffer in buffers]
        scale = pointers.pop() if self.reads_loss_scale else None
        pointers += [arena + start for start in self._starts]
        pointers += [scale, self._counters, arena + self._workspace]  # as buffers.py numbers them
        for launch, step in self.launches[which.start : which.stop]:
            launch.issue(pointers, step)
