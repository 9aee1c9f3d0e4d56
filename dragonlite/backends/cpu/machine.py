"""The shape of the processor that kernels are tiled for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dragonlite.backends.cpu.dots import Dot, best_dot
from dragonlite.graph.op import INTEGER_PRECISION
from dragonlite.kernels.language import Processor


@dataclass(frozen=True)
class Machine:
    #: float32 numbers in a vector register.
    lanes: int
    registers: int
    threads: int
    #: The instructions for the narrow precisions, where it has them.
    bfloat16: Dot | None = None
    int8: Dot | None = None

    @classmethod
    def with_features(cls, has: Callable[[str], bool], threads: int) -> Machine:
        lanes = 16 if has("avx512f") else 8 if has("avx") else 4
        registers = 16 if has("sse2") and lanes < 16 else 32
        dots = best_dot("bfloat16", lanes, has), best_dot("int8", lanes, has)
        return cls(lanes, registers, threads, *dots)

    @property
    def dots(self) -> dict[str, Dot]:
        """The instruction for each narrow precision that is faster here than float32."""
        listed = {"bfloat16": self.bfloat16, INTEGER_PRECISION: self.int8}
        return {precision: dot for precision, dot in listed.items() if dot}

    @property
    def processor(self) -> Processor:
        rounds = bool(self.bfloat16 and self.bfloat16.intrinsic)
        return Processor(self.lanes, grain=16384, shares=32, is_gpu=False, has_bfloat16=rounds)

    @property
    def tasks(self) -> int:
        """How many tasks to cut a heavy kernel into, so that the threads finish together."""
        return 1 if self.threads == 1 else 2 * self.threads
