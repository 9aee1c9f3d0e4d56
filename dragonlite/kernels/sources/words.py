"""Packing narrow numbers into the words that a dot-product instruction takes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from dragonlite.compiler.lowered import Interleave
from dragonlite.core.dtypes import UINT8, DType
from dragonlite.core.narrow import UINT16
from dragonlite.core.sizes import replaced
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.sources.array import pad
from dragonlite.kernels.sources.registry import source
from dragonlite.kernels.values import Value


def word_of(terms: Sequence[Value], element: DType, word: DType) -> Value:
    """The terms, converted to `element`, side by side. The first is in the lowest bits."""
    if element == word:
        return terms[0]
    bits = (x.astype(element).view(UINT8 if element.itemsize == 1 else UINT16) for x in terms)
    shifted = (x.astype(word) << (8 * element.itemsize * i) for i, x in enumerate(bits))
    return functools.reduce(operator.or_, shifted)


@source(Interleave)
def interleave(k: Kernel, op: Interleave, index: Sequence[Value], x: Operand) -> Value:
    first = index[op.axis] * op.step
    places = (replaced(tuple(index), op.axis, first + i * op.gap) for i in range(op.depth))
    return word_of([pad(k, op.padding, place, x) for place in places], op.element, op.dtype)
