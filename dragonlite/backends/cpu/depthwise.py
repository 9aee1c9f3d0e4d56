"""Convolution with one filter for each channel, in its three passes.

Vectors run along the channels, and a few neighbouring pixels share their loads.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dragonlite.backends.cpu.conv import summed_parts
from dragonlite.backends.cpu.machine import Machine
from dragonlite.compiler.lowered import Order, arranged, channels_last
from dragonlite.graph.op import FLOAT32, Spec
from dragonlite.graph.sizes import Dim, Shape, ceil_div, clamp, constant_shape, example, larger
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.lowering import images
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, fma, least, most, unravel
from dragonlite.ops.convolution import Conv, ConvDataGrad, ConvFilterGrad, ConvPass
from dragonlite.ops.window import Window

# A kernel's row is unrolled, so wider ones (such as the filters that upsample) run elsewhere.
_WIDEST = 16


@dataclass(frozen=True)
class DepthwisePass(Tiled):
    window: Window
    #: How many pixels of a row are computed together.
    run: int
    tasks: int

    def _filter_rows(self, k: Kernel) -> Iterable[Index]:
        (height,) = constant_shape(self.window.kernel[:1])
        return range(height) if height <= 3 else k.loop(height)

    def _taps(self) -> Iterator[tuple[int, int, int]]:
        """Each pixel of a run and column of the filter, and the input's column that they meet."""
        width, stride, pad, gap = self._along(1)
        for s in range(width):
            for j in range(self.run):
                yield j, s, j * stride + s * gap - pad

    def _along(self, axis: int) -> tuple[int, ...]:
        window = self.window
        fields = window.kernel, window.stride, window.pad, window.dilation
        return constant_shape(tuple(field[axis] for field in fields))


class _Pixels:
    """Loads from an image, with zeros around it."""

    def __init__(self, k: Kernel, x: Operand):
        self._x, self._zeros = x, k.scratch(x.shape[1])
        for c in k.vectors(x.shape[1]):
            self._zeros[c] = 0.0

    def line(
        self, image: Index, row: Value, left: Value, columns: Iterable[int], c: Value
    ) -> dict[int, Value]:
        x, (height, width) = self._x, self._x.shape[2:]
        start: Pointer = x.pointer + x.offset([image, 0, row, left])
        loads = {}
        for column in sorted(set(columns)):
            outside = (left < -column) | (left >= width - column)
            pixel = start + column * x.strides[3]
            loads[column] = pixel.unless((row < 0) | (row >= height) | outside, self._zeros)[c]
        return loads


@dataclass(frozen=True)
class DepthwiseForward(DepthwisePass):
    """The filters are (r, s, channel). If `transposed`, this is the gradient of the input."""

    out: Shape
    transposed: bool

    def order(self, ndim: int) -> Order:
        return channels_last(ndim)

    def infer(self, x: Tensor, w: Tensor) -> Spec:
        return Spec((x.shape[0], w.shape[2], *self.out), FLOAT32)

    def _taps(self) -> Iterator[tuple[int, int, int]]:
        if not self.transposed:
            yield from super()._taps()
            return
        width, stride, pad, gap = self._along(1)
        for s in range(width):
            for j in range(self.run):
                if (j + pad - s * gap) % stride == 0:  # runs start at multiples of the stride
                    yield j, s, (j + pad - s * gap) // stride

    def _rows_under(self, k: Kernel, y: Value) -> Iterator[tuple[Index, Value]]:
        _, stride, pad, gap = self._along(0)
        for r in self._filter_rows(k):
            if not self.transposed:
                yield r, y * stride + (r * gap - pad)
            elif stride == 1:
                yield r, y + (pad - r * gap)
            else:
                spread = y + (pad - r * gap)
                with k.when((most(spread, 0) // stride * stride).equal(spread)):
                    yield r, most(spread, 0) // stride

    def emit(self, body: Body, x: Operand, w: Operand) -> None:
        k, (batch, channels, height, width) = body.k, body.shape
        rows, stride = batch * height, self._along(1)[1]
        worthwhile = k.processor.grain // larger(2 * channels * width, 1)
        each = larger(worthwhile, 1)
        (band,) = k.split_tasks(ceil_div(rows, each))
        source, taps = _Pixels(k, x), list(self._taps())
        for row in k.loop(band * each, least((band + 1) * each, rows)):
            image, y = unravel(k.value(row), [batch, height])
            for left in map(k.value, k.loop(0, width, self.run)):
                first = left // stride if self.transposed else left * stride
                for c in k.vectors(channels):
                    sums = [k.variable(k.value(0, FLOAT32).spread()) for _ in range(self.run)]
                    for r, under in self._rows_under(k, y):
                        line = source.line(image, under, first, [tap[2] for tap in taps], c)
                        weights = {s: w[r, s, c] for s in dict.fromkeys(tap[1] for tap in taps)}
                        for j, s, column in taps:
                            sums[j].set(fma(line[column], weights[s], sums[j].get()))
                    for j, total in enumerate(sums):
                        with k.when(left < width - j):
                            body.run({0: image, 1: c, 2: y, 3: left + j}, total.get())


@dataclass(frozen=True)
class DepthwiseFilterGrad(DepthwisePass):
    """Gives (parts, r, s, channel), to be summed. Each part covers a share of the rows."""

    def infer(self, x: Tensor, dy: Tensor) -> Spec:
        parts = clamp(dy.shape[0] * dy.shape[2], 1, 2 * self.tasks)
        return Spec((parts, *self.window.kernel, dy.shape[1]), FLOAT32)

    def emit(self, body: Body, x: Operand, dy: Operand) -> None:
        k, (parts, tall, wide, channels) = body.k, body.shape
        (batch, _, height, width), (_, stride, pad, gap) = dy.shape, self._along(0)
        (part,), each = k.split_tasks(parts), ceil_div(batch * height, parts)
        pitch = ceil_div(channels, k.processor.lanes) * k.processor.lanes
        sums, taps = k.scratch(tall * wide * pitch), list(self._taps())
        for i in k.vectors(tall * wide * pitch):
            sums[i] = 0.0
        inputs, slopes = _Pixels(k, x), _Pixels(k, dy)
        for row in k.loop(part * each, least((part + 1) * each, batch * height)):
            image, y = unravel(k.value(row), [batch, height])
            for left in map(k.value, k.loop(0, width, self.run)):
                for c in k.vectors(channels):
                    slope = slopes.line(image, y, left, range(self.run), c)
                    for r in self._filter_rows(k):
                        under, first = y * stride + (r * gap - pad), left * self._along(1)[1]
                        line = inputs.line(image, under, first, [tap[2] for tap in taps], c)
                        places = {s: sums + (r * wide + s) * pitch for _, s, _ in taps}
                        totals = {s: place[c] for s, place in places.items()}
                        for j, s, column in sorted(taps):
                            totals[s] = fma(line[column], slope[j], totals[s])
                        for s, total in totals.items():
                            places[s][c] = total
        for r in k.loop(tall):
            for tap in k.loop(wide):
                for c in k.vectors(channels):
                    body.run({0: part, 1: r, 2: tap, 3: c}, (sums + (r * wide + tap) * pitch)[c])


def _applies(op: ConvPass, x: Tensor, filters: Shape) -> bool:
    if x.dtype != FLOAT32 or op.window.rank != 2 or not 1 < op.groups == filters[0]:
        return False
    return filters[1] == 1 and max(constant_shape(op.window.kernel + op.window.stride)) <= _WIDEST


def _run_for(width: Dim, multiple: int = 1) -> int:
    """The run that wastes least at the end of a row. Longer ones would run out of registers."""
    runs = [run for run in range(4, 8) if run % multiple == 0] or [multiple]
    return min(runs, key=lambda run: math.ceil(example(width) / run) * (run + 1))


def _by_tap(w: Tensor) -> Tensor:
    return arranged(w.reshape((w.shape[0], *w.shape[2:])).transpose((1, 2, 0)))


def lower_forward(machine: Machine, op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    if not _applies(op, x, w.shape):
        return None
    out = op(x, w).shape[2:]
    forward = DepthwiseForward(op.window, _run_for(out[1]), machine.tasks, out, False)
    return forward(images(x), _by_tap(w))


def lower_data_grad(machine: Machine, op: ConvDataGrad, dy: Tensor, w: Tensor) -> Tensor | None:
    if not _applies(op, dy, w.shape):
        return None
    run = _run_for(op.size[1], constant_shape(op.window.stride)[1])
    return DepthwiseForward(op.window, run, machine.tasks, op.size, True)(images(dy), _by_tap(w))


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    if not _applies(op, x, shape := op(x, dy).shape):
        return None
    grad = DepthwiseFilterGrad(op.window, _run_for(dy.shape[3]), machine.tasks)
    return summed_parts(grad(images(x), images(dy))).transpose((2, 0, 1)).reshape(shape)
