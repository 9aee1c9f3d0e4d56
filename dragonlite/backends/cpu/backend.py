"""The CPU back end. It imports the compiler only when it has something to compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dragonlite.backends.base import Backend, Call, Transfer
from dragonlite.backends.cpu.run.code import processor_identity
from dragonlite.backends.cpu.run.threads import thread_count
from dragonlite.base.lazy import cached_property

if TYPE_CHECKING:
    from dragonlite.backends.cpu.machine import Machine
    from dragonlite.backends.cpu.run.program import CpuProgram
    from dragonlite.compiler.plan import Plan
    from dragonlite.compiler.rewrite import Rule
    from dragonlite.compiler.task import Task
    from dragonlite.graph.tensor import Tensor


class CpuBackend(Backend):
    name = "cpu"
    repeats = True

    def __init__(self, machine: Machine | None = None):
        """With a `machine`, kernels are tiled for that and not for this one, and none is stored."""
        self._stated, self._threads = machine, thread_count()
        if machine is None:
            self.identity = f"{processor_identity()} {self._threads}"

    @cached_property
    def machine(self) -> Machine:
        from dragonlite.backends.cpu.codegen.llvm import host
        from dragonlite.backends.cpu.machine import Machine

        return self._stated or Machine.with_features(host().has, self._threads)

    @cached_property
    def lowerings(self) -> list[Rule]:
        from dragonlite.backends.cpu.codegen.compiling import lowerings_for

        return lowerings_for(self.machine)

    def restructured(self, roots: Sequence[Tensor]) -> Sequence[Tensor]:
        return roots

    def gathered(self, plan: Plan) -> Plan:
        from dragonlite.backends.cpu.tuned.chains import gather_layers
        from dragonlite.backends.cpu.tuned.row_chains import gather_rows

        return gather_rows(gather_layers(plan), self.machine)

    def honours(self, precision: str) -> bool:
        return precision in self.machine.dots

    def compile(self, task: Task) -> list[CpuProgram]:
        from dragonlite.backends.cpu.codegen.compiling import programs_of
        from dragonlite.compiler.plan import make_plans

        return programs_of(make_plans(task, self), self.machine)

    def repeat(self, items: Sequence[Call | Transfer], times: int) -> None:
        from dragonlite.backends.cpu.run.repeating import repeat

        repeat(items, times, self._stated.threads if self._stated else self._threads)
