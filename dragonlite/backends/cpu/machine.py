"""The shape of the processor that kernels are tiled for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from dragonlite.errors import DeviceError
from dragonlite.kernels.language import Processor


@dataclass(frozen=True)
class Machine:
    #: float32 numbers in a vector register.
    lanes: int
    registers: int
    threads: int

    @classmethod
    def with_features(cls, features: Mapping[str, bool], threads: int) -> Machine:
        if features.get("avx512f"):
            return cls(16, 32, threads)
        if features.get("avx"):
            return cls(8, 16, threads)
        return cls(4, 16 if features.get("sse2") else 32, threads)

    @property
    def processor(self) -> Processor:
        return Processor(self.lanes, grain=16384, shares=32, has_math=False)

    @property
    def tasks(self) -> int:
        """Enough heavy tasks that the threads finish together."""
        return 1 if self.threads == 1 else 2 * self.threads


def thread_count() -> int:
    """DRAGONLITE_NUM_THREADS, or else the cores that this process may use."""
    text = os.environ.get("DRAGONLITE_NUM_THREADS")
    if not text:
        affinity = getattr(os, "sched_getaffinity", None)
        return len(affinity(0)) if affinity else os.cpu_count() or 1
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise DeviceError(f"DRAGONLITE_NUM_THREADS is {text!r}", fix="set it from 1 to 1024")
    return int(text)
