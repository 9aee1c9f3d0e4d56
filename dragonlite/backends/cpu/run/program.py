"""A plan as one table of launches, which the pool runs in one native call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dragonlite.backends.cpu.codegen.jit import jit
from dragonlite.backends.cpu.codegen.printer import print_kernel
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.run.pool import pool
from dragonlite.compiler.fusion import stages
from dragonlite.compiler.plan import Plan
from dragonlite.core.memory import Array, Memory, Watch
from dragonlite.core.sizes import Dim, Sizes
from dragonlite.kernels.language import Address, Kernel
from dragonlite.kernels.sharing import Launch, launches_of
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
            self.memory, larger = Memory(0), Memory(nbytes)
            larger.host(True)  # if there is no room for it, smaller programs must still run
            self.memory = larger
        return self.memory.host_address(True)


_arena = _Arena()


class _Stage:
    """The words of some launches that are repeated together: a loop's body, or plain code once.

    Each word is a formula of the sizes, plus one for each step, plus the address of something.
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
                (item.offset, item.per_step, item.home)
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


class _Seen(NamedTuple):
    """The steady inputs of the last run, from which the lasting tensors were prepared."""

    memories: Sequence[Memory]
    addresses: list[int]
    watch: Watch


class CpuProgram:
    def __init__(self, plan: Plan, machine: Machine):
        self.plan = plan
        self.threads = machine.threads
        launches = launches_of(plan, lambda group: trace(plan, group, machine.processor))
        kernels = list(dict.fromkeys(launch.kernel for launch in launches.values()))
        functions = dict(zip(kernels, jit().load(list(map(print_kernel, kernels))), strict=True))
        self.scratch_needs = {kernel.scratch_bytes for kernel in kernels}
        self.constants = [x.storage.memory.host_address(False) for x in plan.constants if x.storage]
        self.lasting = Memory(0)
        self.prepared_from = [i for preparation in plan.preparations for i in preparation.inputs]
        #: Those of the inputs in `prepared_from`, when the lasting tensors were last filled.
        self.versions: list[int] | None = None
        self.first_steady = plan.first_steady
        self.watches_all = all(position >= plan.first_steady for position in self.prepared_from)
        self.seen: _Seen | None = None
        self.lock = threading.Lock()
        self.formulas: dict[Dim, int] = {}
        self.stages = [
            _Stage(loop.count if loop else 1, [launches[x] for x in run], functions, self._number)
            for loop, run in stages(plan.groups)
        ]

    def _number(self, formula: Dim) -> int:
        return self.formulas.setdefault(formula, len(self.formulas))

    def due(self, versions: list[int]) -> Iterator[tuple[int, int]]:
        """The first launch and the count of each preparation that is out of date."""
        launch = seen = 0
        for preparation in self.plan.preparations:
            inputs = slice(seen, seen := seen + len(preparation.inputs))
            if self.versions is None or self.versions[inputs] != versions[inputs]:
                yield launch, preparation.groups
            launch += preparation.groups

    def bind(self, sizes: Sizes) -> BoundProgram:
        return BoundProgram(self, sizes)


class BoundProgram:
    """Its table holds the head of every launch, with loops unrolled, and then their arguments."""

    def __init__(self, program: CpuProgram, sizes: Sizes):
        self._program = program
        values = np.array([sizes(formula) for formula in program.formulas], np.int64)
        heads = [_unrolled(s.heads, values, sizes(s.repeats)) for s in program.stages]
        arguments = [_unrolled(s.arguments, values, sizes(s.repeats)) for s in program.stages]
        start = sum(words.shape[1] for words in heads)
        self._count = start // _LAUNCH_WORDS
        for head, words in zip(heads, arguments, strict=True):
            head[0, 1::_LAUNCH_WORDS] += _WORD * start
            start += words.shape[1]
        numbers, homes = np.hstack([np.empty((2, 0), np.int64), *heads, *arguments])
        self._table = np.empty_like(numbers)
        self._table_address = self._table.ctypes.data
        self._prepared = sum(preparation.groups for preparation in program.plan.preparations)
        offsets, lasting = program.plan.arena.offsets(sizes), program.plan.lasting
        with program.lock:
            if program.lasting.nbytes < offsets[lasting]:  # once: it is the same for all sizes
                program.lasting = Memory(offsets[lasting])
        kept = [program.lasting.host_address(True) + x for x in offsets[:lasting]]
        *passing, self._arena_bytes = (x - offsets[lasting] for x in offsets[lasting:])
        # Only the inputs, the outputs and the arena can move between runs. The rest is added now.
        known = [*program.constants, *kept, *passing, self._table_address, 0]
        given = len(program.plan.homes) + 2 - len(known)
        self._offsets = numbers + np.array([0] * given + known)[homes]
        fixed = [given + 1] * (len(program.constants) + lasting)
        moving = [*range(given), *fixed, *[given] * len(passing), given + 1, given + 1]
        self._bases = np.array(moving)[homes]
        self._scratch_stride = max(map(sizes, program.scratch_needs), default=0)
        self._addresses: list[int] = []

    def __call__(self, inputs: Sequence[Memory], outputs: Sequence[Memory]) -> None:
        program = self._program
        arena = _arena.address(self._arena_bytes + program.threads * self._scratch_stride)
        varying, steady = inputs[: program.first_steady], inputs[program.first_steady :]
        addresses = [memory.host_address(False) for memory in varying]
        addresses += [memory.host_address(True) for memory in outputs]
        addresses += arena, 0
        with program.lock:
            seen = program.seen
            if not (seen and seen.watch.quiet and seen.memories == steady):
                seen = _Seen(steady, [x.host_address(False) for x in steady], Watch(steady))
            addresses[len(varying) : len(varying)] = seen.addresses
            if addresses != self._addresses:
                np.add(self._offsets, np.array(addresses)[self._bases], out=self._table)
                self._addresses = addresses
            if seen is not program.seen or not program.watches_all:
                program.seen = None
                self._prepare(inputs, arena)
                program.seen = seen
            self._launch(self._prepared, self._count - self._prepared, arena)

    def _prepare(self, inputs: Sequence[Memory], arena: int) -> None:
        program = self._program
        versions = [inputs[position].version for position in program.prepared_from]
        due, program.versions = list(program.due(versions)), None  # in case of Ctrl-C
        for first, count in due:
            self._launch(first, count, arena)
        program.versions = versions

    def _launch(self, first: int, count: int, arena: int) -> None:
        table = self._table_address + first * _LAUNCH_WORDS * _WORD
        pool(self._program.threads).run(
            table, count, arena + self._arena_bytes, self._scratch_stride
        )
