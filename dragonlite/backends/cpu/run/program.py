"""A plan as one table of launches, which the pool runs in one native call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dragonlite.backends.cpu.codegen.jit import jit
from dragonlite.backends.cpu.codegen.printer import print_kernel
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.run.pool import Pool, pool
from dragonlite.base.turns import Turn
from dragonlite.compiler.fusion import Group, stages
from dragonlite.compiler.plan import Plan
from dragonlite.core.memory import Array, Memory, Unchanging
from dragonlite.core.sizes import Dim, Sizes
from dragonlite.kernels.language import Address, Kernel
from dragonlite.kernels.sharing import Launch, launches_of
from dragonlite.kernels.trace import trace

_WORD = 8
_LAUNCH_WORDS = 3  # %Launch in pool.ll
# What a word of the table can be relative to, besides the plan's buffers. As indices, these are
# the last two of a list of addresses.
_NOTHING, _TABLE = -1, -2


class _Stretch:
    """The table's words for launches that repeat together: a loop's body, or plain code once.

    A launch has a *head* (the kernel's address, where its arguments are, and its number of tasks)
    and *arguments*. Each word is `a + step * b + address of c`, where a and b are formulas of the
    sizes, held by their numbers, and c is a buffer.
    """

    def __init__(
        self,
        repeats: Dim,
        launches: Sequence[Launch],
        functions: Mapping[Kernel, int],
        number: Callable[[Dim], int],
    ):
        heads: list[tuple[Dim, Dim, int]] = []
        arguments: list[tuple[Dim, Dim, int]] = []
        width = _WORD * sum(len(launch.arguments) for launch in launches)
        for kernel, passed in launches:
            function, start = functions[kernel], _WORD * len(arguments)
            heads += [(function, 0, _NOTHING), (start, width, _TABLE), (kernel.tasks, 0, _NOTHING)]
            arguments += [
                (item.offset, item.per_step, item.buffer)
                if isinstance(item, Address)
                else (item, 0, _NOTHING)
                for item in passed
            ]
        self.repeats = repeats
        self.heads, self.arguments = (
            np.array([(number(a), number(b), c) for a, b, c in words], np.intp).reshape(-1, 3).T
            for words in (heads, arguments)
        )


def _unrolled(words: Array, values: Array, repeats: int) -> Array:
    """Two rows: each word's number, and what it is relative to."""
    numbers = values[words[0]] + np.arange(repeats)[:, None] * values[words[1]]
    return np.stack([numbers.ravel(), np.tile(words[2], repeats)])


def load_plans(plans: Sequence[Plan], machine: Machine) -> list[CpuProgram]:
    """Trace, compile and load the kernels of all the plans together, since they share many."""
    launches = launches_of(plans, lambda plan, group: trace(plan, group, machine.processor))
    kernels = list(dict.fromkeys(launch.kernel for launch in launches.values()))
    functions = dict(zip(kernels, jit().load(list(map(print_kernel, kernels))), strict=True))
    return [CpuProgram(plan, launches, functions, machine.threads) for plan in plans]


class CpuProgram:
    """A plan's table as formulas, which `bind` evaluates for one size."""

    def __init__(
        self,
        plan: Plan,
        launches: Mapping[Group, Launch],
        functions: Mapping[Kernel, int],
        threads: int,
    ):
        self.plan, self.ports, self.threads = plan, plan.ports, threads
        self.scratch_needs = {launches[group].kernel.scratch_bytes for group in plan.groups}
        #: Each distinct formula, with its number.
        self.formulas: dict[Dim, int] = {}
        self.stages = [
            _Stretch(loop.count if loop else 1, [launches[x] for x in run], functions, self._number)
            for loop, run in stages(plan.groups)
        ]

    def _number(self, formula: Dim) -> int:
        return self.formulas.setdefault(formula, len(self.formulas))

    def bind(self, sizes: Sizes) -> BoundProgram:
        return BoundProgram(self, sizes)


class BoundProgram:
    """A table of the heads of all launches, with loops unrolled, and then their arguments.

    The caller's buffers and the arena can move between runs. So each word is kept as an offset and
    the number of its base, and the table is filled again whenever a base has moved.
    """

    def __init__(self, program: CpuProgram, sizes: Sizes):
        self._threads = program.threads
        values = np.array([sizes(formula) for formula in program.formulas], np.int64)
        heads = [_unrolled(s.heads, values, sizes(s.repeats)) for s in program.stages]
        arguments = [_unrolled(s.arguments, values, sizes(s.repeats)) for s in program.stages]
        start = sum(words.shape[1] for words in heads)
        self._count = start // _LAUNCH_WORDS
        for head, words in zip(heads, arguments, strict=True):
            head[0, 1::_LAUNCH_WORDS] += _WORD * start  # where this stage's arguments begin
            start += words.shape[1]
        numbers, buffers = np.hstack([np.empty((2, 0), np.int64), *heads, *arguments])
        self._table = np.empty_like(numbers)
        self._table_address = self._table.ctypes.data

        # The bases are the caller's buffers, then the arena, then address 0.
        *slots, self._arena_bytes = program.plan.arena.offsets(sizes)
        given = len(program.plan.buffers) - len(slots)
        self._offsets = numbers + np.array([*[0] * given, *slots, self._table_address, 0])[buffers]
        self._bases = np.array([*range(given), *[given] * len(slots), given + 1, given + 1])[
            buffers
        ]
        self._scratch_stride = max(map(sizes, program.scratch_needs), default=0)
        #: The bases that the table was last filled for.
        self._filled: tuple[list[int], list[int], int] | None = None
        self._turn = Turn()

    def __call__(
        self, inputs: Sequence[Memory], outputs: Sequence[Memory], taken: Unchanging
    ) -> None:
        addresses = [memory.host_address(False) for memory in inputs]
        addresses += [memory.host_address(True) for memory in outputs]
        workers = pool(self._threads)
        with self._turn.lock, workers.turn:
            held = workers.arena(self._arena_bytes + self._threads * self._scratch_stride, self)
            arena = held.host_address(True)
            bases = addresses, taken.host_addresses, arena
            if bases != self._filled:
                self._filled = None  # in case of Ctrl-C
                moved = np.array([*addresses, *taken.host_addresses, arena, 0])
                np.add(self._offsets, moved[self._bases], out=self._table)
                self._filled = bases
            self._launch(workers, 0, self._count, arena)

    def _launch(self, workers: Pool, first: int, count: int, arena: int) -> None:
        table = self._table_address + first * _LAUNCH_WORDS * _WORD
        workers.run(table, count, arena + self._arena_bytes, self._scratch_stride)
