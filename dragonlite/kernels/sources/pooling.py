"""The kernels of pooling and its gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dragonlite.core.dtypes import BOOL, FLOAT32, INT32, DType, is_float
from dragonlite.core.sizes import Dim, ceil_div, smaller
from dragonlite.graph.primitives import pooling
from dragonlite.graph.primitives.reduce import Max
from dragonlite.kernels.language import Kernel, LocalVariable
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.sources.parts import accumulator, box, is_unrolled, masked, under_window
from dragonlite.kernels.sources.registry import source
from dragonlite.kernels.values import Value, fma, least, most, select

# A pooling prefetches at least so many elements ahead.
_AHEAD = 256


def _windows_holding(
    k: Kernel, op: pooling.PoolPass, pixel: Sequence[Value]
) -> Iterator[list[Value]]:
    """Loops over just the windows that hold `pixel`."""
    if not pixel:
        yield []
        return
    window, axis = op.window, op.window.rank - len(pixel)
    shifted, stride = pixel[0] + window.pad[axis], window.stride[axis]
    first = most(shifted + (stride - window.kernel[axis]), 0) // stride
    for out in k.loop(first, least(shifted // stride + 1, op.out[axis])):
        yield from ([k.value(out), *rest] for rest in _windows_holding(k, op, pixel[1:]))


def _covering_windows(
    k: Kernel, op: pooling.PoolPass, pixel: Sequence[Value]
) -> Iterator[tuple[list[Value], Value]]:
    """The pooling windows that might hold `pixel`, and whether each does."""
    window = op.window
    counts = [ceil_div(*sizes) for sizes in zip(window.kernel, window.stride, strict=True)]
    if not is_unrolled(counts) and not any(i.vector for i in pixel):
        for place in _windows_holding(k, op, pixel):
            yield place, k.value(True, BOOL)
        return
    for back in box(k, counts if is_unrolled(counts) else list(map(smaller, counts, op.out))):
        place, holds = [], k.value(True, BOOL)
        for axis, i in enumerate(pixel):
            shifted = i + window.pad[axis]
            out = least(shifted // window.stride[axis], op.out[axis] - 1) - back[axis]
            reaches = shifted - out * window.stride[axis] < window.kernel[axis]
            holds = holds & (reaches & (out >= 0))
            place.append(most(out, 0))
        yield place, holds


def _flat(pixel: Sequence[Value], size: Sequence[Dim]) -> Value:
    """The index of `pixel` in its flattened image plane."""
    flat = pixel[0]
    for i, dim in zip(pixel[1:], size[1:], strict=True):
        flat = flat * dim + i
    return flat.astype(INT32)


def _share(k: Kernel, op: pooling.PoolPass, out: Sequence[Value], dtype: DType) -> Value:
    """The reciprocal of the area that the average of window `out` divides by."""
    window, share = op.window, k.value(1, dtype)
    for axis, i in enumerate(out):
        room = op.size[axis] + 2 * window.pad[axis] - i * window.stride[axis]
        share = share * (1.0 / least(room, window.kernel[axis]).astype(dtype))
    return share


def _tap(
    k: Kernel, op: pooling.PoolPass, x: Operand, index: Sequence[Value], pixel: Sequence[Value]
) -> Value:
    """The input at `pixel`. For a large input, a CPU also prefetches that of a later window."""
    if index[1].vector and x.streams:
        later = ceil_div(_AHEAD, x.shape[1] * op.window.stride[-1]) * op.window.stride[-1]
        ahead = [index[0], k.first_lane(index[1]), *pixel[:-1], pixel[-1] + later]
        (x.pointer + x.offset(ahead)).prefetch()
    return x[[*index[:2], *pixel]]


def _window_maximum(
    k: Kernel, op: pooling.PoolPass, index: Sequence[Value], x: Operand
) -> tuple[Value, Value]:
    """The maximum of one window, and its flat index in the image."""
    best = accumulator(k, index, Max(()).neutral(x.dtype), x.dtype)
    winner = accumulator(k, index, -1, INT32)
    for tap in box(k, op.window.kernel):
        # Clamping only repeats pixels of the same window, and a repeat never wins.
        pixel, _ = under_window(op.window, index[2:], tap, op.size, k, overhangs=True)
        value = _tap(k, op, x, index, pixel)
        wins = value > best.get()
        best.set(select(wins, value, best.get()))
        winner.set(select(wins, _flat(pixel, op.size), winner.get()))
    return best.get(), winner.get()


@source(pooling.MaxPool)
def max_pool(k: Kernel, op: pooling.MaxPool, index: Sequence[Value], x: Operand) -> Value:
    return _window_maximum(k, op, index, x)[0]


@source(pooling.MaxPoolIndex)
def max_pool_index(
    k: Kernel, op: pooling.MaxPoolIndex, index: Sequence[Value], x: Operand
) -> Value:
    return _window_maximum(k, op, index, x)[1]


@source(pooling.MaxPoolGrad)
def max_pool_grad(
    k: Kernel, op: pooling.MaxPoolGrad, index: Sequence[Value], dy: Operand, winners: Operand
) -> Value:
    total = accumulator(k, index, 0, dy.dtype)
    for out, holds in _covering_windows(k, op, index[2:]):
        place = [*index[:2], *out]
        won = winners[place].equal(select(holds, _flat(index[2:], op.size), -2))
        total.set(total.get() + select(won, dy[place], 0))
    return total.get()


@source(pooling.AvgPool)
def avg_pool(k: Kernel, op: pooling.AvgPool, index: Sequence[Value], x: Operand) -> Value:
    dtype = x.dtype if is_float(x.dtype) else FLOAT32
    total = accumulator(k, index, 0, dtype)
    for row in box(k, op.window.kernel[:-1]):
        part = accumulator(k, index, 0, dtype)  # one long sum would drift
        for last in box(k, op.window.kernel[-1:]):
            tap = [*row, *last]
            pixel, inside = under_window(op.window, index[2:], tap, op.size, k, overhangs=True)
            part.set(part.get() + masked(inside, _tap(k, op, x, index, pixel).astype(dtype)))
        total.set(total.get() + part.get())
    return total.get() * _share(k, op, index[2:], dtype)


@source(pooling.AvgPoolGrad)
def avg_pool_grad(k: Kernel, op: pooling.AvgPoolGrad, index: Sequence[Value], dy: Operand) -> Value:
    total = accumulator(k, index, 0, dy.dtype)
    for out, holds in _covering_windows(k, op, index[2:]):
        gradient = select(holds, dy[[*index[:2], *out]], 0)
        total.set(fma(gradient, _share(k, op, out, dy.dtype), total.get()))
    return total.get()


@source(pooling.SampledPoolIndex)
def sampled_index(
    k: Kernel, op: pooling.SampledPoolIndex, index: Sequence[Value], x: Operand, draws: Operand
) -> Value:
    def running_sums(total: LocalVariable) -> Iterator[tuple[list[Value], Value]]:
        for tap in box(k, op.window.kernel):
            pixel, inside = under_window(op.window, index[2:], tap, op.size, k, overhangs=True)
            assert inside is not None
            value = x[[*index[:2], *pixel]]
            total.set(total.get() + select(inside & (value > 0.0), value, 0))
            yield pixel, inside

    whole, part = (accumulator(k, index, 0, x.dtype) for _ in range(2))
    for _ in running_sums(whole):
        pass
    target, winner = draws[index] * whole.get(), accumulator(k, index, -1, INT32)
    for pixel, inside in running_sums(part):
        wins = inside & (part.get() >= target) & (winner.get() < 0)
        winner.set(select(wins, _flat(pixel, op.size), winner.get()))
    return winner.get()
