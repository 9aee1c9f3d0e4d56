"""The shape of the processor that kernels are tiled for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dragonlite.kernels.language import Processor


@dataclass(frozen=True)
class Machine:
    #: float32 numbers in a vector register.
    lanes: int
    registers: int
    threads: int

    @classmethod
    def with_features(cls, has: Callable[[str], bool], threads: int) -> Machine:
        if has("avx512f"):
            return cls(16, 32, threads)
        if has("avx"):
            return cls(8, 16, threads)
        return cls(4, 16 if has("sse2") else 32, threads)

    @property
    def processor(self) -> Processor:
        return Processor(self.lanes, grain=16384, shares=32, has_math=False)

    @property
    def tasks(self) -> int:
        """Enough heavy tasks that the threads finish together."""
        return 1 if self.threads == 1 else 2 * self.threads
