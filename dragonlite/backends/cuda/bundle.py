"""Independent kernels in one launch, each on a range of blocks of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dragonlite.core.sizes import Dim, round_up
from dragonlite.kernels.ir import Instruction
from dragonlite.kernels.language import Kernel

BLOCK_THREADS = 256
#: CUDA allows a kernel 4 KB of arguments. Ours take 8 bytes each, and one is the number of tasks.
MAX_ARGUMENTS = 4096 // 8 - 1


@dataclass(frozen=True)
class Member:
    """One kernel of a bundle. Its tasks run from `after`, rounded up to a block, to `stop`."""

    after: Instruction
    stop: Instruction
    arguments: list[Instruction]


class Bundle(Kernel):
    """Several kernels as one. Each of `kinds` lists those with the same code, which they share."""

    def __init__(self, kinds: Sequence[Sequence[Kernel]]):
        super().__init__(kinds[0][0].processor)
        self.tasks = 0
        self._start: Dim = 0
        self.kinds = [(kind[0], [self._add(kernel) for kernel in kind]) for kind in kinds]

    def _add(self, kernel: Kernel) -> Member:
        after, self.tasks = self.tasks, self._start + kernel.tasks
        self._start += round_up(kernel.tasks, BLOCK_THREADS)
        arguments = [
            self.parameter(argument, parameter.dtype, parameter.pointer).instruction
            for argument, parameter in zip(kernel.arguments, kernel.parameters, strict=True)
        ]
        return Member(self.value(after).instruction, self.value(self.tasks).instruction, arguments)


def within_argument_limit(kernels: Iterable[Kernel]) -> list[list[Kernel]]:
    """Runs of `kernels` that one launch can take. A member's `stop` is an argument too."""
    runs: list[list[Kernel]] = []
    passed: set[object] = set()
    for kernel in kernels:
        passed.update(kernel.arguments)
        if not runs or len(passed) + len(runs[-1]) + 1 > MAX_ARGUMENTS:
            runs.append([])
            passed = set(kernel.arguments)
        runs[-1].append(kernel)
    return runs
