"""A CPU back end that times each kernel. Ordinary runs never pass through it."""

from __future__ import annotations

from dataclasses import dataclass
from time import perf_counter

from dragonlite.backends.base import Backend
from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.run.pool import Pool
from dragonlite.backends.cpu.run.program import BoundProgram, CpuProgram
from dragonlite.compiler.fusion import Group, in_running_order
from dragonlite.compiler.plan import Plan
from dragonlite.compiler.task import Task
from dragonlite.core.ports import Ports
from dragonlite.core.sizes import Sizes
from dragonlite.graph.tensor import Tensor


@dataclass
class Timings:
    """The kernels' times for one program at one size."""

    #: The nodes of the user's graph that it computes.
    nodes: list[Tensor]
    sizes: Sizes
    #: The total so far for each kernel that has run, in the order of running.
    seconds: dict[Group, float]


class TimingBackend(Backend):
    name = "cpu"

    def __init__(self, backend: CpuBackend):
        self._backend = backend
        self.timings: list[Timings] = []

    def honours(self, precision: str) -> bool:
        return self._backend.honours(precision)

    def compile(self, task: Task) -> list[_TimedProgram]:
        programs, parts = self._backend.compile(task), task.nodes()
        preparations: list[list[Tensor]] = [[]] * (len(programs) - len(parts))
        return [
            _TimedProgram(nodes, program, program.plan, program.ports, self.timings)
            for nodes, program in zip(preparations + parts, programs, strict=True)
        ]

    def restart(self) -> None:
        for timings in self.timings:
            timings.seconds.clear()


@dataclass
class _TimedProgram:
    nodes: list[Tensor]
    program: CpuProgram
    plan: Plan | None
    ports: Ports
    timings: list[Timings]

    def bind(self, sizes: Sizes) -> _TimedRun:
        self.timings.append(Timings(self.nodes, sizes, {}))
        return _TimedRun(self.program, sizes, self.timings[-1].seconds)


class _TimedRun(BoundProgram):
    """A bound program that launches and times one kernel at a time, at a few microseconds each."""

    def __init__(self, program: CpuProgram, sizes: Sizes, seconds: dict[Group, float]):
        super().__init__(program, sizes)
        self._seconds = seconds
        assert program.plan
        self._launched = in_running_order(program.plan.groups, sizes)

    def _launch(self, workers: Pool, first: int, count: int, arena: int) -> None:
        for number, group in enumerate(self._launched[first : first + count], first):
            start = perf_counter()
            super()._launch(workers, number, 1, arena)
            self._seconds[group] = self._seconds.get(group, 0) + perf_counter() - start
