"""Rewrites that keep a pooling's cost low, however large its window."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TypeVar

from dragonlite.compiler.rewrite import Rule
from dragonlite.core.dtypes import INT32, INT64, is_float
from dragonlite.core.sizes import Shape, ceil_div, example, product, replaced
from dragonlite.graph.primitives.gather import Gather, ScatterAdd
from dragonlite.graph.primitives.pooling import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolGrad,
    MaxPoolIndex,
    PoolPass,
)
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import equal, where
from dragonlite.ops.array import arange

_Pass = TypeVar("_Pass", bound=PoolPass)

# With more taps for an element than this, pooling in two passes is faster than in one.
_MOST_TAPS = 27
# Picking an index for each window takes as long as so many taps.
_PICK_TAPS = 40


def _is_global(op: PoolPass) -> bool:
    return op.window.kernel == op.size and not any(op.window.pad) and product(op.out) == 1


def _planes(x: Tensor) -> Tensor:
    return x.reshape((*x.shape[:2], product(x.shape[2:])))


def _taps(op: PoolPass) -> int:
    return example(product(op.window.kernel))


def _covering(op: PoolPass) -> int:
    """The most windows that hold one pixel."""
    axes = zip(op.window.kernel, op.window.stride, op.out, strict=True)
    return math.prod(min(example(ceil_div(k, s)), example(out)) for k, s, out in axes)


def _in_two(op: _Pass) -> tuple[_Pass, _Pass] | None:
    """A pass along the window's last long axis, and one along the others. They amount to `op`."""
    window = op.window
    long = [axis for axis, length in enumerate(window.kernel) if length != 1]
    if len(long) < 2:
        return None
    last, between = long[-1], replaced(op.size, long[-1], op.out[long[-1]])

    def only(dims: Shape, neutral: int) -> Shape:
        return replaced((neutral,) * window.rank, last, dims[last])

    def without(dims: Shape, neutral: int) -> Shape:
        return replaced(dims, last, neutral)

    first, second = (
        replace(
            window, kernel=f(window.kernel, 1), stride=f(window.stride, 1), pad=f(window.pad, 0)
        )
        for f in (only, without)
    )
    return replace(op, window=first, out=between), replace(op, window=second, size=between)


def _global_maximum(op: MaxPool, x: Tensor) -> Tensor | None:
    """Global max pooling as a reduction, which reads any layout and splits among threads."""
    if not _is_global(op):
        return None
    numbers = where(equal(x, x), x, -math.inf) if is_float(x.dtype) else x
    return numbers.max(range(2, x.ndim), keepdims=True)


def _global_index(op: MaxPoolIndex, x: Tensor) -> Tensor | None:
    """The index of a global max pooling as a reduction: the first pixel with the maximum."""
    if not _is_global(op):
        return None
    best = MaxPool(op.window, op.size, op.out)(x)
    backwards = -arange(product(op.size)).astype(INT32).reshape((1, 1, *op.size))
    first = where(equal(x, best), backwards, -(2**31)).max(range(2, x.ndim), keepdims=True)
    return where(best > -math.inf, -first, -1)


def _axis_by_axis(op: MaxPool | AvgPool, x: Tensor) -> Tensor | None:
    passes = _in_two(op) if _taps(op) > _MOST_TAPS else None
    return passes and passes[1](passes[0](x))


def _index_axis_by_axis(op: MaxPoolIndex, x: Tensor) -> Tensor | None:
    """A large window's index in two passes: its first maximum is in the first row that has it."""
    if _taps(op) <= _MOST_TAPS + _PICK_TAPS or not (passes := _in_two(op)):
        return None
    first, second = passes
    row = second(MaxPool(first.window, first.size, first.out)(x))
    picked = Gather(2)(_planes(first(x)), _planes(row).astype(INT64))
    return where(row < 0, -1, picked.reshape(row.shape))


def _spread_axis_by_axis(op: AvgPoolGrad, dy: Tensor) -> Tensor | None:
    passes = _in_two(op) if _covering(op) > _MOST_TAPS else None
    return passes and passes[0](passes[1](dy))


def _scatter_to_maxima(lanes: int, op: MaxPoolGrad, dy: Tensor, index: Tensor) -> Tensor | None:
    """Max pooling's gradient as a scatter, where that beats each pixel searching its windows.

    The costs are in cycles, as measured. A GPU has a thread for each pixel, and never scatters.
    """
    channels, pixels, windows = (example(product(x)) for x in (dy.shape[1:2], op.size, op.out))
    by_pixel = (1.5 * _covering(op) + 2) * pixels * math.ceil(channels / lanes)
    by_window = (2.5 * windows + 2 * pixels / lanes) * channels
    if lanes == 1 or by_pixel <= by_window:
        return None
    values, places = _planes(where(index < 0, 0, dy)), _planes(index).astype(INT64)
    return ScatterAdd(2, product(op.size))(values, places).reshape(dy.shape[:2] + op.size)


def pooling_rules(lanes: int) -> list[Rule]:
    return [
        Rule(MaxPool, _global_maximum),
        Rule(MaxPool, _axis_by_axis),
        Rule(MaxPoolIndex, _global_index),
        Rule(MaxPoolIndex, _index_axis_by_axis),
        Rule(MaxPoolGrad, partial(_scatter_to_maxima, lanes)),
        Rule(AvgPool, _axis_by_axis),
        Rule(AvgPoolGrad, _spread_axis_by_axis),
    ]
