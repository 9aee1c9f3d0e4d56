"""The CUDA back end: one launch for each kernel of the plan."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dragonlite.backends.cuda.gpu import Gpu, GpuBuffer
from dragonlite.backends.cuda.kernels import trace_kernel
from dragonlite.backends.cuda.printer import BLOCK_THREADS, print_kernel
from dragonlite.backends.cuda.skeletons import SCALAR
from dragonlite.compiler.fusion import stages
from dragonlite.compiler.plan import Plan, Task, make_plan
from dragonlite.graph.memory import Memory
from dragonlite.graph.op import BOOL
from dragonlite.graph.sizes import Sizes
from dragonlite.kernels.language import Address
from dragonlite.kernels.lowering import shared_lowerings

# Threads loop over the tasks beyond this many blocks.
_MAX_BLOCKS = 1 << 16


class CudaBackend:
    name = "cuda"
    runs = 0
    lowerings = shared_lowerings(SCALAR)

    def __init__(self, index: int):
        self.gpu = Gpu(index)

    def compile(self, task: Task) -> CudaProgram:
        return CudaProgram(make_plan(task, self), self.gpu)


class CudaProgram:
    def __init__(self, plan: Plan, gpu: Gpu):
        assert not plan.constants
        self.plan = plan
        self.gpu = gpu
        kernels = {group: trace_kernel(plan, group) for group in plan.groups}
        functions = gpu.load([print_kernel(kernel) for kernel in kernels.values()])
        launches = {
            group: (function, kernel.tasks, kernel.arguments)
            for (group, kernel), function in zip(kernels.items(), functions, strict=True)
        }
        self.stages = [
            (loop.count if loop else 1, [launches[group] for group in run])
            for loop, run in stages(plan.groups)
        ]

    def bind(self, sizes: Sizes) -> BoundProgram:
        return BoundProgram(self, sizes)


class BoundProgram:
    def __init__(self, program: CudaProgram, sizes: Sizes):
        self._program = program
        self._sizes = sizes
        *self._slots, self._arena_bytes = program.plan.slot_offsets(sizes)

    def __call__(self, inputs: Sequence[Memory], outputs: Sequence[Memory]) -> None:
        gpu, sizes = self._program.gpu, self._sizes
        with gpu.current():
            # An output is uploaded too: it may fill only the start of its memory.
            buffers = [memory.device(gpu) for memory in (*inputs, *outputs)]
            arena = gpu.arena(self._arena_bytes)
            homes = [(buffer, 0) for buffer in buffers] + [(arena, start) for start in self._slots]
            for repeats, launches in self._program.stages:
                for step, (function, tasks, arguments) in itertools.product(
                    range(sizes(repeats)), launches
                ):
                    if count := sizes(tasks):
                        blocks = min(-(-count // BLOCK_THREADS), _MAX_BLOCKS)
                        values = [self._argument(item, homes, step) for item in (count, *arguments)]
                        function((blocks,), (BLOCK_THREADS,), tuple(values))
            for memory in outputs:
                memory.device_written()

    def _argument(self, item: Any, homes: Sequence[tuple[Any, int]], step: int) -> Any:
        """CuPy checks nothing, so every number is given its exact type."""
        if not isinstance(item, Address):
            return np.int64(self._sizes(item))
        buffer, start = homes[item.home]
        assert isinstance(buffer, GpuBuffer)
        nbytes = self._sizes(item.nbytes)
        offset = min(self._sizes(item.offset) + step * self._sizes(item.per_step), nbytes)
        dtype = np.dtype(np.uint8) if item.dtype == BOOL else item.dtype
        return buffer.array(start + offset, nbytes - offset, dtype)
