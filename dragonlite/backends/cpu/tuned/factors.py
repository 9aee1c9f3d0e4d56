"""The factors of a contraction in its precision: as words for a tile, or as narrow numbers."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from dragonlite.backends.cpu.dots import FMA, Dot
from dragonlite.backends.cpu.machine import Machine
from dragonlite.compiler.lowered import Words
from dragonlite.core.dtypes import FLOAT32, INT32, UINT8
from dragonlite.core.narrow import BFLOAT16, INT8, INT16
from dragonlite.core.quantization import LAST_LEVEL, WEIGHT_ZERO
from dragonlite.core.sizes import Shape
from dragonlite.graph.op import INTEGER_PRECISION, NARROW_PRECISIONS, Contraction
from dragonlite.graph.primitives.convolution import Conv
from dragonlite.graph.primitives.elementwise import Cast
from dragonlite.graph.primitives.matmul import MatMul
from dragonlite.graph.primitives.quantization import Dequantize
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full
from dragonlite.ops.convolution import zero_padded

# A longer sum of products of levels might not fit 32 bits.
_MOST_INTEGER_TERMS = 2**31 // (LAST_LEVEL * WEIGHT_ZERO)


def dot_for(machine: Machine, op: Contraction) -> Dot:
    return machine.dots.get(op.precision or "", FMA)


def _takes_levels(op: Contraction, x: Tensor, w: Tensor) -> bool:
    """Whether both factors are dequantised levels, whose sum of products fits 32 bits."""
    if not (isinstance(op, Conv | MatMul) and isinstance(x.op, Dequantize) and x.op.scale == 1):
        return False
    terms = w.size // (w.shape[0 if isinstance(op, Conv) else 1] or 1)
    short = isinstance(terms, int) and terms <= _MOST_INTEGER_TERMS
    return short and w.op == Dequantize(1, WEIGHT_ZERO)


def in_float32_if_no_faster(
    machine: Machine, op: Contraction, a: Tensor, b: Tensor
) -> Tensor | None:
    """A rule that drops a narrow precision, unless the machine has an instruction that fits it."""
    if op.precision not in NARROW_PRECISIONS:
        return None
    fits = _takes_levels(op, a, b) if op.precision == INTEGER_PRECISION else a.dtype == FLOAT32
    return None if fits and op.precision in machine.dots else replace(op, precision=None)(a, b)


def on_rounded_factors(machine: Machine, op: Contraction, a: Tensor, b: Tensor) -> Tensor | None:
    """The last rule: a bfloat16 contraction with no tuned kernel, as float32 on rounded factors."""
    if op.precision != "bfloat16":
        return None
    return replace(op, precision=None)(rounded(op, a), rounded(op, b))


def rounded(op: Contraction, x: Tensor) -> Tensor:
    """A factor's values as the precision has them, in float32."""
    return Cast(FLOAT32)(narrowed(op, x)) if op.precision == "bfloat16" else x


def narrowed(op: Contraction, x: Tensor) -> Tensor:
    """A factor's values in the fewest bytes, for a kernel that widens them to float32."""
    if op.precision == INTEGER_PRECISION:
        assert isinstance(x.op, Dequantize)
        return Cast(INT16)(x.inputs[0]) - x.op.zero if x.op.zero else x.inputs[0]
    return Cast(BFLOAT16)(x) if op.precision == "bfloat16" else x


def left_words(dot: Dot, terms: Tensor, axis: int) -> Tensor:
    return terms if dot.word == FLOAT32 else Words(dot.left, dot.word, axis)(terms)


def right_words(dot: Dot, terms: Tensor, axis: int) -> Tensor:
    return terms if dot.word == FLOAT32 else Words(dot.right, dot.word, axis)(terms)


class LeftFactor(NamedTuple):
    """Activations as a dot takes them: `terms - zero` are their values."""

    dot: Dot
    terms: Tensor
    zero: int

    @classmethod
    def of(cls, dot: Dot, x: Tensor) -> LeftFactor:
        if dot.total == FLOAT32:
            return cls(dot, x, 0)
        assert isinstance(x.op, Dequantize)
        levels, zero = x.inputs[0], x.op.zero
        if dot.left == UINT8:
            return cls(dot, levels, zero)
        if dot.left == INT8:
            return cls(dot, Cast(INT8)(levels ^ WEIGHT_ZERO), zero - WEIGHT_ZERO)
        return cls(dot, Cast(INT16)(levels) - zero, 0)

    def padded(self, words: Tensor, pad: Shape) -> Tensor:
        """Images of these terms' words, with the terms that stand for 0 around them."""
        inside = zero_padded(words, pad)
        if not (self.zero and any(pad)):
            return inside
        filler = int.from_bytes(bytes([self.zero % 256]) * 4)
        return inside | (zero_padded(full(filler, words.shape, words.dtype), pad) ^ filler)

    def finished(self, sums: Tensor, w: Tensor, axis: int) -> Tensor:
        """The result, from the sums of these terms times `w`, whose outputs lie along `axis`."""
        if self.zero:
            totals = Sum(tuple(other for other in range(w.ndim) if other != axis))(w)
            shape = (1, w.shape[axis]) + (1,) * (sums.ndim - 2)
            sums = sums - totals.astype(INT32).reshape(shape) * self.zero
        return sums.astype(FLOAT32)
