"""A plan as one table of launches, which the pool runs in one native call."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from dragonlite.backends.cpu.jit import jit
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.pool import pool
from dragonlite.backends.cpu.printer import print_kernel
from dragonlite.compiler.plan import Plan
from dragonlite.graph.memory import Memory
from dragonlite.graph.sizes import Dim, Sizes
from dragonlite.kernels.language import Address
from dragonlite.kernels.trace import trace

_WORD = 8
_LAUNCH_WORDS = 3  # %Launch in pool.ll
# What a word of the table is relative to, besides the plan's homes.
_NOTHING, _TABLE = -1, -2


class _Arena(threading.local):
    """Temporaries never outlive a run, so all the programs of a thread share one block."""

    def __init__(self) -> None:
        self.memory = Memory(0)

    def address(self, nbytes: int) -> int:
        if nbytes > self.memory.nbytes:
            self.memory = Memory(nbytes)
        return self.memory.host_address(True)


_arena = _Arena()


class CpuProgram:
    def __init__(self, plan: Plan, machine: Machine):
        self.plan = plan
        self.threads = machine.threads
        kernels = [trace(plan, group, machine.processor) for group in plan.groups]
        functions = jit().load([print_kernel(kernel) for kernel in kernels])
        self.scratch_needs = {kernel.scratch_bytes for kernel in kernels}
        self.constants = [x.storage.memory.host_address(False) for x in plan.constants if x.storage]

        # Every word of the table is a formula of the sizes, plus the address of something.
        launches: list[tuple[Dim, int]] = []
        arguments: list[tuple[Dim, int]] = []
        for kernel, function in zip(kernels, functions, strict=True):
            start = _WORD * (_LAUNCH_WORDS * len(kernels) + len(arguments))
            launches += [(function, _NOTHING), (start, _TABLE), (kernel.tasks, _NOTHING)]
            for item in kernel.arguments:
                arguments.append(
                    (item.offset, item.home) if isinstance(item, Address) else (item, _NOTHING)
                )
        words = launches + arguments
        numbers = {formula: i for i, formula in enumerate(dict.fromkeys(f for f, _ in words))}
        self.formulas = list(numbers)
        self.formula_of_word = np.array([numbers[formula] for formula, _ in words], np.intp)
        self.base_of_word = np.array([base for _, base in words], np.intp)

    def bind(self, sizes: Sizes) -> BoundProgram:
        return BoundProgram(self, sizes)


class BoundProgram:
    def __init__(self, program: CpuProgram, sizes: Sizes):
        self._program = program
        values = np.array([sizes(formula) for formula in program.formulas], np.int64)
        self._offsets = values[program.formula_of_word]
        self._table = np.empty_like(self._offsets)
        self._table_address = self._table.ctypes.data
        *self._slots, self._slots_end = program.plan.slot_offsets(sizes)
        self._scratch_stride = max(map(sizes, program.scratch_needs), default=0)
        self._addresses: list[int] = []
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[Memory], outputs: Sequence[Memory]) -> None:
        program = self._program
        arena = _arena.address(self._slots_end + program.threads * self._scratch_stride)
        addresses = [memory.host_address(False) for memory in inputs]
        addresses += [memory.host_address(True) for memory in outputs]
        addresses.append(arena)
        with self._lock:
            if addresses != self._addresses:
                slots = [arena + offset for offset in self._slots]
                bases = np.array(
                    [*addresses[:-1], *program.constants, *slots, self._table_address, 0]
                )
                np.add(self._offsets, bases[program.base_of_word], out=self._table)
                self._addresses = addresses
            pool(program.threads).run(
                self._table_address,
                len(program.plan.groups),
                arena + self._slots_end,
                self._scratch_stride,
            )
