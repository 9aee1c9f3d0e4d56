"""The instructions that multiply and add inside a register tile: one for each precision.

In each lane, such an instruction takes a *word* of either factor, multiplies the words' terms pair
by pair, and adds all the products to the lane's sum. A word of float32 has one term.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dragonlite.core.dtypes import FLOAT32, INT32, INT64, UINT8, UINT32, DType
from dragonlite.core.narrow import BFLOAT16, INT8, INT16
from dragonlite.kernels.ir import Intrinsic
from dragonlite.kernels.values import Value, fma


@dataclass(frozen=True)
class Dot:
    """A multiply-accumulate instruction, with the dtypes of its factors and its sums."""

    #: The dtypes of the terms: of the activations, which are broadcast, and of the weights.
    left: DType
    right: DType
    #: The dtype of the sums.
    total: DType
    intrinsic: Intrinsic | None = None
    #: Whether it only multiplies, so that the sum takes an instruction and a register more.
    adds_apart: bool = False
    #: The rows that it takes at once. With 2, it gives a 2 by 2 square, from words of 64 bits.
    side: int = 1

    @property
    def word(self) -> DType:
        return FLOAT32 if self.left == FLOAT32 else UINT32 if self.side == 1 else INT64

    @property
    def depth(self) -> int:
        """The terms in a word."""
        return self.word.itemsize // self.left.itemsize

    def __call__(self, total: Value, left: Value, right: Value) -> Value:
        if self.intrinsic is None:
            return fma(right, left, total)
        factors = left.spread(), right
        args = factors if self.adds_apart else (total, *factors)
        result = total.tracer.pure("intrinsic", args, self.total, True, detail=self.intrinsic)
        return total + result if self.adds_apart else result


FMA = Dot(FLOAT32, FLOAT32, FLOAT32)


def _vnni(bits: int) -> Dot:
    return Dot(UINT8, INT8, INT32, Intrinsic(f"x86.avx512.vpdpbusd.{bits}", "i32"))


def _pairs(name: str) -> Dot:
    """An int8 dot on pmaddwd, with 16-bit levels: the instruction for bytes would saturate."""
    return Dot(INT16, INT16, INT32, Intrinsic(name, "i16"), adds_apart=True)


#: For each precision, the best first: the lanes of the machine, the feature that it needs, the dot.
_DOTS = {
    "bfloat16": [
        (
            16,
            "avx512bf16",
            Dot(BFLOAT16, BFLOAT16, FLOAT32, Intrinsic("x86.avx512bf16.dpbf16ps.512", "bfloat")),
        ),
        (
            4,
            "bf16",
            Dot(BFLOAT16, BFLOAT16, FLOAT32, Intrinsic("aarch64.neon.bfmmla", "bfloat"), side=2),
        ),
    ],
    "int8": [
        (16, "avx512vnni", _vnni(512)),
        (16, "avx512bw", _pairs("x86.avx512.pmaddw.d.512")),
        (8, "avxvnni", _vnni(256)),
        (8, "avx2", _pairs("x86.avx2.pmadd.wd")),
        (4, "sse2", _pairs("x86.sse2.pmadd.wd")),
        (4, "dotprod", Dot(INT8, INT8, INT32, Intrinsic("aarch64.neon.sdot.v4i32.v16i8", "i8"))),
    ],
}


def best_dot(precision: str, lanes: int, has: Callable[[str], bool]) -> Dot | None:
    """The best instruction for this precision, or None if none is faster here than float32."""
    fitting = (dot for width, feature, dot in _DOTS[precision] if width == lanes and has(feature))
    return next(fitting, None)
