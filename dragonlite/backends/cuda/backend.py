"""The CUDA back end: what the runtime asks of one GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dragonlite.backends.base import Accelerator, Call, Transfer
from dragonlite.backends.cuda import exchange, nccl
from dragonlite.backends.cuda.gpu import Gpu
from dragonlite.backends.cuda.kernels import trace_kernels
from dragonlite.backends.cuda.libraries.choice import Libraries
from dragonlite.backends.cuda.lowering import GpuTarget
from dragonlite.backends.cuda.printer import print_kernel
from dragonlite.backends.cuda.program import CudaProgram
from dragonlite.backends.cuda.repeating import Repeater
from dragonlite.backends.cuda.steps import KernelStep
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.task import Task
from dragonlite.core.dtypes import DType
from dragonlite.core.memory import Array, Memory
from dragonlite.core.storage import Storage


class CudaBackend(GpuTarget, Accelerator):
    """Compiles graphs for the GPU with this index, and runs them there."""

    name = "cuda"
    repeats = True

    def __init__(self, index: int):
        self.gpu = Gpu(index)
        self.libraries = Libraries(self.gpu)
        super().__init__(self.gpu.multiprocessors, self.gpu.halves)
        self._repeater = Repeater(self.gpu)

    def honours(self, precision: str) -> bool:
        return precision in self.gpu.halves

    def compile(self, task: Task) -> list[CudaProgram]:
        plans = make_plans(task, self)
        kernels = {group: trace_kernels(plan, group) for plan in plans for group in plan.groups}
        functions = iter(self.gpu.load([print_kernel(k) for run in kernels.values() for k in run]))
        ours = {
            group: [KernelStep(self.gpu, next(functions), kernel) for kernel in run]
            for group, run in kernels.items()
        }
        return [CudaProgram(plan, ours, self.gpu, self.libraries) for plan in plans]

    def repeat(self, items: Sequence[Call | Transfer], times: int) -> None:
        self._repeater.repeat(items, times)

    def copy(self, source: Memory, target: Memory) -> None:
        exchange.copy_within(self.gpu, source, target)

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
