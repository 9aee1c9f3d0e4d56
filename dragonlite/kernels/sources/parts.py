"""The loops, accumulators and clamped indices that the kernels in this package are made of."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from dragonlite.core.dtypes import DType
from dragonlite.core.sizes import Dim, constant_shape, example, product
from dragonlite.graph.primitives.window import Window
from dragonlite.kernels.language import Kernel, LocalVariable
from dragonlite.kernels.values import Index, Value, least, most, select

# Larger windows are loops, to keep the code small.
_MAX_UNROLLED_TAPS = 9


def is_unrolled(sizes: Sequence[Dim]) -> bool:
    return all(isinstance(x, int) for x in sizes) and example(product(sizes)) <= _MAX_UNROLLED_TAPS


def box(k: Kernel, sizes: Sequence[Dim], unroll: bool = True) -> Iterator[tuple[Index, ...]]:
    """Nested loops over every index into `sizes`. Small ones are unrolled."""
    if not sizes or (unroll and is_unrolled(sizes)):
        yield from itertools.product(*map(range, constant_shape(tuple(sizes))))
        return
    for first in k.loop(sizes[0]):
        for rest in box(k, sizes[1:], unroll):
            yield first, *rest


def accumulator(k: Kernel, index: Sequence[Value], initial: float, dtype: DType) -> LocalVariable:
    """A local variable that starts as `initial`. It is a vector if an entry of `index` is."""
    value = k.value(initial, dtype)
    return k.variable(value.spread() if any(i.vector for i in index) else value)


def both(a: Value | None, b: Value) -> Value:
    return b if a is None else a & b


def masked(inside: Value | None, value: Value) -> Value:
    return value if inside is None else select(inside, value, 0)


def clamped(i: Value, size: Dim) -> Value:
    """`i` clamped to an axis of this size. A load uses that, and its value is masked afterwards."""
    return most(least(i, size - 1), 0)


def under_window(
    window: Window,
    out: Sequence[Index],
    tap: Sequence[Index],
    size: Sequence[Dim],
    k: Kernel,
    overhangs: bool,
) -> tuple[list[Value], Value | None]:
    """The input pixel that `tap` of window `out` sees, and whether that is in the image."""
    place, inside = [], None
    for axis in range(window.rank):
        start = k.value(out[axis]) * window.stride[axis] - window.pad[axis]
        i = start + tap[axis] * window.dilation[axis]
        if overhangs or window.pad[axis]:
            inside = both(inside, (i >= 0) & (i < size[axis]))
            i = clamped(i, size[axis])
        place.append(i)
    return place, inside
