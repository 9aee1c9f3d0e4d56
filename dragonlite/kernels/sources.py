"""Operators that compute any one element from their inputs in memory.

Each is `(kernel, op, index, *operands) -> value`. One entry of `index` may be a vector.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dragonlite.graph.matmul import MatMul
from dragonlite.graph.op import BOOL, INT32, DType, Op
from dragonlite.graph.sizes import Dim, ceil_div
from dragonlite.graph.views import Pad
from dragonlite.kernels.language import Kernel, Variable
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.values import Index, Value, fma, least, most, select
from dragonlite.ops import conv, pool
from dragonlite.ops.window import Window

# Larger windows are loops, to keep the code small.
_MAX_UNROLLED_TAPS = 9


def _box(k: Kernel, sizes: Sequence[Dim], unroll: bool = True) -> Iterator[tuple[Index, ...]]:
    """Every index into `sizes`."""
    known = [size for size in sizes if isinstance(size, int)]
    if not sizes or (
        unroll and len(known) == len(sizes) and math.prod(known) <= _MAX_UNROLLED_TAPS
    ):
        yield from itertools.product(*map(range, known))
        return
    for first in k.loop(sizes[0]):
        for rest in _box(k, sizes[1:], unroll):
            yield first, *rest


def _accumulator(k: Kernel, index: Sequence[Value], initial: float, dtype: DType) -> Variable:
    value = k.value(initial, dtype)
    return k.variable(value.spread() if any(i.vector for i in index) else value)


def _both(a: Value | None, b: Value) -> Value:
    return b if a is None else a & b


def _masked(inside: Value | None, value: Value) -> Value:
    return value if inside is None else select(inside, value, 0)


def _clamped(i: Value, size: Dim) -> Value:
    """Loads are never guarded: the index is made safe, and the value is masked afterwards."""
    return most(least(i, size - 1), 0)


def pad(k: Kernel, op: Pad, index: Sequence[Value], x: Operand) -> Value:
    place, inside = [], None
    for i, start, size, padded in zip(index, op.starts, x.shape, op.shape, strict=True):
        if size != padded:
            inside = _both(inside, (i >= start) & (i < start + size))
            i = _clamped(i - start, size)
        place.append(i)
    result = _accumulator(k, index, 0, x.dtype)
    with k.when(k.value(x.size) > 0):
        result.set(_masked(inside, x[place]))
    return result.get()


def _under_window(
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
            inside = _both(inside, (i >= 0) & (i < size[axis]))
            i = _clamped(i, size[axis])
        place.append(i)
    return place, inside


def _covering_windows(
    k: Kernel, op: pool.PoolPass, pixel: Sequence[Value]
) -> Iterator[tuple[list[Value], Value]]:
    """The pooling windows that might hold `pixel`, and whether each does."""
    window = op.window
    for back in _box(
        k, [ceil_div(*sizes) for sizes in zip(window.kernel, window.stride, strict=True)]
    ):
        place, holds = [], k.value(True, BOOL)
        for axis, i in enumerate(pixel):
            shifted = i + window.pad[axis]
            out = shifted // window.stride[axis] - back[axis]
            reaches = shifted - out * window.stride[axis] < window.kernel[axis]
            holds = holds & (reaches & (out >= 0) & (out < op.out[axis]))
            place.append(_clamped(out, op.out[axis]))
        yield place, holds


def _flat(pixel: Sequence[Value], size: Sequence[Dim]) -> Value:
    flat = pixel[0]
    for i, dim in zip(pixel[1:], size[1:], strict=True):
        flat = flat * dim + i
    return flat.astype(INT32)


def _share(k: Kernel, op: pool.PoolPass, out: Sequence[Value], dtype: DType) -> Value:
    """1 over the area that an average divides by."""
    window, share = op.window, k.value(1, dtype)
    for axis, i in enumerate(out):
        room = op.size[axis] + 2 * window.pad[axis] - i * window.stride[axis]
        share = share * (1.0 / least(room, window.kernel[axis]).astype(dtype))
    return share


def _window_maximum(
    k: Kernel, op: pool.PoolPass, index: Sequence[Value], x: Operand
) -> tuple[Value, Value]:
    best, winner = _accumulator(k, index, -math.inf, x.dtype), _accumulator(k, index, -1, INT32)
    for tap in _box(k, op.window.kernel):
        # Clamping only repeats pixels of the same window, and a repeat never wins.
        pixel, _ = _under_window(op.window, index[2:], tap, op.size, k, overhangs=True)
        value = x[[*index[:2], *pixel]]
        wins = value > best.get()
        best.set(select(wins, value, best.get()))
        winner.set(select(wins, _flat(pixel, op.size), winner.get()))
    return best.get(), winner.get()


def max_pool_grad(
    k: Kernel, op: pool.MaxPoolGrad, index: Sequence[Value], dy: Operand, winners: Operand
) -> Value:
    total = _accumulator(k, index, 0, dy.dtype)
    for out, holds in _covering_windows(k, op, index[2:]):
        place = [*index[:2], *out]
        won = winners[place].equal(select(holds, _flat(index[2:], op.size), -2))
        total.set(total.get() + select(won, dy[place], 0))
    return total.get()


def avg_pool(k: Kernel, op: pool.AvgPool, index: Sequence[Value], x: Operand) -> Value:
    total = _accumulator(k, index, 0, x.dtype)
    for tap in _box(k, op.window.kernel):
        pixel, inside = _under_window(op.window, index[2:], tap, op.size, k, overhangs=True)
        total.set(total.get() + _masked(inside, x[[*index[:2], *pixel]]))
    return total.get() * _share(k, op, index[2:], x.dtype)


def avg_pool_grad(k: Kernel, op: pool.AvgPoolGrad, index: Sequence[Value], dy: Operand) -> Value:
    total = _accumulator(k, index, 0, dy.dtype)
    for out, holds in _covering_windows(k, op, index[2:]):
        slope = select(holds, dy[[*index[:2], *out]], 0)
        total.set(fma(slope, _share(k, op, out, dy.dtype), total.get()))
    return total.get()


def matmul(k: Kernel, op: MatMul, index: Sequence[Value], a: Operand, b: Operand) -> Value:
    total = _accumulator(k, index, 0, a.dtype)
    for i in k.loop(a.shape[1]):
        total.set(fma(a[index[0], i], b[i, index[1]], total.get()))
    return total.get()


def _group_start(channel: Value, per_group: Dim, other_per_group: Dim, groups: int) -> Index:
    """The first channel on the other side of the convolution in `channel`'s group."""
    return 0 if groups == 1 else channel // per_group * other_per_group


def convolve(k: Kernel, op: conv.Conv, index: Sequence[Value], x: Operand, w: Operand) -> Value:
    image, output, *out = index
    first = _group_start(output, w.shape[0] // op.groups, w.shape[1], op.groups)
    total = _accumulator(k, index, 0, x.dtype)
    for tap in _box(k, op.window.kernel, unroll=w.shape[1] == 1):
        pixel, inside = _under_window(op.window, out, tap, x.shape[2:], k, overhangs=False)
        for c in k.loop(w.shape[1]):
            seen = _masked(inside, x[[image, first + c, *pixel]])
            total.set(fma(seen, w[[output, c, *tap]], total.get()))
    return total.get()


def conv_data_grad(
    k: Kernel, op: conv.ConvDataGrad, index: Sequence[Value], dy: Operand, w: Operand
) -> Value:
    image, channel, *pixel = index
    window, outputs = op.window, w.shape[0] // op.groups
    first = _group_start(channel, w.shape[1], outputs, op.groups)
    c = channel if op.groups == 1 else channel % w.shape[1]
    total = _accumulator(k, index, 0, dy.dtype)
    for tap in _box(k, window.kernel, unroll=outputs == 1):
        out, hit = [], None
        for axis, i in enumerate(pixel):
            start = i + window.pad[axis] - tap[axis] * window.dilation[axis]
            nearest = least(most(start, 0) // window.stride[axis], dy.shape[2 + axis] - 1)
            hit = _both(hit, start.equal(nearest * window.stride[axis]))
            out.append(nearest)
        for output in k.loop(outputs):
            slope = _masked(hit, dy[[image, first + output, *out]])
            total.set(fma(slope, w[[first + output, c, *tap]], total.get()))
    return total.get()


def conv_filter_grad(
    k: Kernel, op: conv.ConvFilterGrad, index: Sequence[Value], x: Operand, dy: Operand
) -> Value:
    output, c, *tap = index
    first = _group_start(output, dy.shape[1] // op.groups, x.shape[1] // op.groups, op.groups)
    total = _accumulator(k, index, 0, x.dtype)
    for image in k.loop(x.shape[0]):
        part = _accumulator(k, index, 0, x.dtype)  # short sums lose fewer digits
        for out in _box(k, dy.shape[2:], unroll=False):
            pixel, inside = _under_window(op.window, out, tap, x.shape[2:], k, overhangs=False)
            seen = _masked(inside, x[[image, first + c, *pixel]])
            part.set(fma(seen, dy[[image, output, *out]], part.get()))
        total.set(total.get() + part.get())
    return total.get()


SOURCES: dict[type[Op], Callable[..., Any]] = {
    Pad: pad,
    MatMul: matmul,
    conv.Conv: convolve,
    conv.ConvDataGrad: conv_data_grad,
    conv.ConvFilterGrad: conv_filter_grad,
    pool.MaxPool: lambda *args: _window_maximum(*args)[0],
    pool.MaxPoolIndex: lambda *args: _window_maximum(*args)[1],
    pool.MaxPoolGrad: max_pool_grad,
    pool.AvgPool: avg_pool,
    pool.AvgPoolGrad: avg_pool_grad,
}
