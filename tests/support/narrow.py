"""Machines with each kind of dot. Plain instructions stand in for those that this CPU lacks."""

from dataclasses import asdict

import ml_dtypes
import numpy as np

from dragonlite.backends.cpu.codegen.llvm import host
from dragonlite.backends.cpu.dots import Dot, best_dot
from dragonlite.backends.cpu.machine import Machine
from dragonlite.core.dtypes import FLOAT32, INT32, UINT8, UINT32
from dragonlite.core.narrow import UINT16


class Emulated(Dot):
    def __call__(self, total, left, right):
        left, k = left.spread(), total.tracer
        if self.side == 2:
            left, right = k.shuffle(left, left, (0, 0, 1, 1)), k.shuffle(right, right, (0, 1, 0, 1))
        for place in range(self.depth):
            total = total + self._term(left, self.left, place) * self._term(
                right, self.right, place
            )
        return total

    def _term(self, word, dtype, place):
        bits = (word >> 8 * dtype.itemsize * place).astype(UINT8 if dtype.itemsize == 1 else UINT16)
        if self.total == FLOAT32:
            return (bits.astype(UINT32) << 16).view(FLOAT32)
        return bits.view(dtype).astype(INT32)


def _dot(precision, lanes, feature):
    dot = best_dot(precision, lanes, feature.__eq__)
    return dot if host().has(feature) else Emulated(**asdict(dot) | {"intrinsic": None})


BFLOAT16_MACHINES = {
    "avx512bf16": Machine(16, 32, 2, bfloat16=_dot("bfloat16", 16, "avx512bf16")),
    "bfmmla": Machine(4, 32, 3, bfloat16=_dot("bfloat16", 4, "bf16")),
}
INT8_MACHINES = {
    feature: Machine(lanes, registers, threads, int8=_dot("int8", lanes, feature))
    for feature, lanes, registers, threads in [
        ("avx512vnni", 16, 32, 2),
        ("avx512bw", 16, 32, 1),
        ("avxvnni", 8, 16, 3),
        ("avx2", 8, 16, 2),
        ("sse2", 4, 16, 5),
        ("dotprod", 4, 32, 4),
    ]
}


def to_bfloat16(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def relative_error(actual, expected):
    return np.linalg.norm(np.ravel(actual - expected)) / np.linalg.norm(np.ravel(expected))
