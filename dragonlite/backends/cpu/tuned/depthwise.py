"""Convolution with one filter for each channel, in its three passes.

Vectors run along the channels, and a few neighbouring pixels share their loads. Narrow images are
widened as they are loaded: float32 holds a sum of 16 x 16 products of int8 levels exactly.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.factors import narrowed, rounded
from dragonlite.backends.cpu.tuned.sums import summed_parts
from dragonlite.compiler.lowered import Order, arranged, channels_last
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Dim, Shape, ceil_div, clamp, constant_shape, example, larger
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad, ConvPass
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.lowering import MOST_TERMS, images
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, fma, least, most, select, unravel

# A kernel's row is unrolled, so wider ones (such as the filters that upsample) run elsewhere.
_WIDEST = 32


@dataclass(frozen=True)
class DepthwisePass(Tiled):
    window: Window
    #: How many pixels of a row are computed together.
    run: int
    tasks: int
    narrows_result = True

    def _runs(self, k: Kernel, width: Dim) -> Iterator[tuple[Value, int]]:
        """The first pixel and the length of each run of a row. The rest go one by one."""
        whole = width // self.run * self.run
        for left in k.loop(0, whole, self.run):
            yield k.value(left), self.run
        for left in k.loop(whole, width, self._least_run):
            yield k.value(left), self._least_run

    @property
    def _least_run(self) -> int:
        return 1

    def _filter_rows(self, k: Kernel) -> Iterable[Index]:
        (height,) = constant_shape(self.window.kernel[:1])
        return range(height) if height <= 3 else k.loop(height)

    def _ahead(self, x: Operand, r: Index) -> int:
        """How far to prefetch under this row of the filter. Earlier rows have been read before."""
        height, stride, _, _ = self._along(0)
        fresh = isinstance(r, int) and r >= height - stride
        return self.run * self._along(1)[1] if x.streams and fresh else 0

    def _taps(self, run: int) -> list[_Tap]:
        width, stride, pad, gap = self._along(1)
        return [_Tap(j, s, j * stride + s * gap - pad) for s in range(width) for j in range(run)]

    def _inside(self, run: int) -> range:
        """The input's columns that exist wherever the run is."""
        width, stride, pad, gap = self._along(1)
        return range((run - 1) * stride + (width - 1) * gap + 1 - 2 * pad)

    def _along(self, axis: int) -> tuple[int, ...]:
        """The window's kernel size, stride, padding and dilation along `axis`."""
        window = self.window
        fields = window.kernel, window.stride, window.pad, window.dilation
        return constant_shape(tuple(field[axis] for field in fields))


class _Tap(NamedTuple):
    """A pixel of a run and a column of the filter, and the input's column where they meet."""

    pixel: int
    weight: int
    column: int


class _Pixels:
    """Loads from an image, with zeros to its left and right."""

    def __init__(self, k: Kernel, x: Operand):
        self._k, self._x, self._zeros = k, x, k.scratch(x.shape[1], x.stored_dtype)
        for c in k.vectors(x.shape[1]):
            self._zeros[c] = 0

    def has(self, row: Value) -> Value:
        return (row >= 0) & (row < self._x.shape[2])

    def line(
        self,
        image: Index,
        row: Value,
        left: Value,
        taps: list[_Tap],
        inside: range,
        c: Value,
        ahead: int,
    ) -> Iterator[tuple[_Tap, Value]]:
        """Load one row's pixels for `taps`, and yield each tap with its vector of channels.

        They come in column order, so that each load is used up before the next. Unless it is 0, it
        prefetches so many pixels `ahead`.
        """
        k, x = self._k, self._x
        start: Pointer = x.pointer + x.offset([image, 0, row, left])
        for column in sorted({tap.column for tap in taps}):
            step = column * x.strides[3]
            if column in inside:  # a constant offset, which takes no register
                value = (pixel := start + k.first_lane(c) + step)[k.across()]
                if ahead:
                    (pixel + ahead * x.strides[3]).prefetch()
            else:
                outside = (left < -column) | (left >= x.shape[3] - column)
                value = (start + step).unless(outside, self._zeros)[c]
            yield from ((tap, value.astype(FLOAT32)) for tap in taps if tap.column == column)


@dataclass(frozen=True)
class DepthwiseForward(DepthwisePass):
    """The forward kernel, or if `transposed` the input's gradient. Filters are (r, s, channel)."""

    out: Shape
    transposed: bool

    def order(self, ndim: int) -> Order:
        return channels_last(ndim)

    def infer(self, x: Tensor, w: Tensor) -> Spec:
        return Spec((x.shape[0], w.shape[2], *self.out), FLOAT32)

    @property
    def _least_run(self) -> int:
        """The shortest run. Transposed runs start at multiples of the stride, and may overhang."""
        return self._along(1)[1] if self.transposed else 1

    def _taps(self, run: int) -> list[_Tap]:
        if not self.transposed:
            return super()._taps(run)
        width, stride, pad, gap = self._along(1)
        places = ((j, s, j + pad - s * gap) for s in range(width) for j in range(run))
        return [_Tap(j, s, place // stride) for j, s, place in places if not place % stride]

    def _inside(self, run: int) -> range:
        if not self.transposed:
            return super()._inside(run)
        width, stride, pad, gap = self._along(1)
        certain = run if run > self._least_run else 1
        return range((certain + 2 * pad - (width - 1) * gap - 1) // stride + 1)

    def _ahead(self, x: Operand, r: Index) -> int:
        if not self.transposed:
            return super()._ahead(x, r)
        return self.run // self._least_run if x.streams and isinstance(r, int) and r == 0 else 0

    def _rows_under(self, k: Kernel, y: Value) -> Iterator[tuple[Index, Value]]:
        _, stride, pad, gap = self._along(0)
        for r in self._filter_rows(k):
            if not self.transposed:
                yield r, y * stride + (r * gap - pad)
            elif stride == 1:
                yield r, y + (pad - r * gap)
            else:
                spread = y + (pad - r * gap)
                under = most(spread, 0) // stride
                yield r, select((under * stride).equal(spread), under, -1)

    def emit(self, body: Body, x: Operand, w: Operand) -> None:
        k, (batch, channels, height, width) = body.k, body.shape
        each = larger(k.processor.grain // larger(2 * channels * width, 1), 1)
        (band,) = k.split_tasks(ceil_div(batch * height, each))
        self.emit_rows(body, band * each, least((band + 1) * each, batch * height), x, w)

    def emit_rows(self, body: Body, start: Index, stop: Index, x: Operand, w: Operand) -> None:
        """Emit rows `start` to `stop` of the result, counted through all its images."""
        k, (batch, channels, height, width) = body.k, body.shape
        source, stride = _Pixels(k, x), self._along(1)[1]
        for row in k.loop(start, stop):
            image, y = unravel(k.value(row), [batch, height])
            for left, run in self._runs(k, width):
                first = left // stride if self.transposed else left * stride
                taps, inside = self._taps(run), self._inside(run)
                for c in k.vectors(channels):
                    sums = [k.variable(k.value(0, FLOAT32).spread()) for _ in range(run)]
                    for r, under in self._rows_under(k, y):
                        with k.when(source.has(under)):
                            weights: dict[int, Value] = {}  # loaded late, to spare registers
                            for (j, s, _), value in source.line(
                                image, under, first, taps, inside, c, self._ahead(x, r)
                            ):
                                if s not in weights:
                                    weights[s] = w[r, s, c]
                                sums[j].set(fma(value, weights[s], sums[j].get()))
                    for j, total in enumerate(sums):
                        if body.streams:
                            body.prefetch({0: image, 1: c, 2: y, 3: left + (j + run)})
                        overhangs = j > 0 and run == self._least_run
                        with k.when(left < width - j) if overhangs else nullcontext():
                            body.run({0: image, 1: c, 2: y, 3: left + j}, total.get())


class DepthwiseFilterGrad(DepthwisePass):
    """The filters' gradient, as (parts, r, s, channel). Each part sums a share of the rows."""

    def infer(self, x: Tensor, dy: Tensor) -> Spec:
        rows = dy.shape[0] * dy.shape[2]
        parts = clamp(rows, 1, larger(2 * self.tasks, rows * dy.shape[3] // MOST_TERMS))
        return Spec((parts, *self.window.kernel, dy.shape[1]), FLOAT32)

    def emit(self, body: Body, x: Operand, dy: Operand) -> None:
        k, (parts, tall, wide, channels) = body.k, body.shape
        (batch, _, height, width), (_, stride, pad, gap) = dy.shape, self._along(0)
        (part,), each = k.split_tasks(parts), ceil_div(batch * height, parts)
        pitch = (ceil_div(channels, k.processor.lanes) + 2) * k.processor.lanes
        sums, source = k.scratch(tall * wide * pitch), _Pixels(k, x)
        for i in k.vectors(tall * wide * pitch):
            sums[i] = 0.0
        for row in k.loop(part * each, least((part + 1) * each, batch * height)):
            image, y = unravel(k.value(row), [batch, height])
            for left, run in self._runs(k, width):
                first, taps, inside = left * self._along(1)[1], self._taps(run), self._inside(run)
                for c in k.vectors(channels):
                    grads = dy.pointer + dy.offset([image, k.first_lane(c), y, left])
                    grad = [(grads + j * dy.strides[3])[k.across()] for j in range(run)]
                    for j in range(run, 2 * run) if dy.streams else ():
                        (grads + j * dy.strides[3]).prefetch()
                    for r in self._filter_rows(k):
                        under = y * stride + (r * gap - pad)
                        with k.when(source.has(under)):
                            places = {s: sums + (r * wide + s) * pitch for _, s, _ in taps}
                            totals: dict[int, Value] = {}
                            for (j, s, _), value in source.line(
                                image, under, first, taps, inside, c, self._ahead(x, r)
                            ):
                                totals[s] = fma(value, grad[j], totals[s] if j else places[s][c])
                                if j == run - 1:
                                    places[s][c] = totals[s]
        for r in k.loop(tall):
            for tap in k.loop(wide):
                for c in k.vectors(channels):
                    body.run({0: part, 1: r, 2: tap, 3: c}, (sums + (r * wide + tap) * pitch)[c])


def applies(op: ConvPass, x: Tensor, filters: Shape) -> bool:
    if x.dtype != FLOAT32 or op.window.rank != 2 or not 1 < op.groups == filters[0]:
        return False
    kernel, stride = (max(constant_shape(x)) for x in (op.window.kernel, op.window.stride))
    return filters[1] == 1 and kernel <= _WIDEST and stride <= _WIDEST // 2


def _run_for(width: Dim, multiple: int = 1) -> int:
    """The run length that is cheapest for rows of this width. Over 7 would run out of registers."""
    runs = [run for run in range(4, 8) if run % multiple == 0] or [multiple]
    return min(runs, key=lambda run: example(width) // run * (run + 1) + example(width) % run * 2)


def _by_tap(w: Tensor) -> Tensor:
    return arranged(w.reshape((w.shape[0], *w.shape[2:])).transpose((1, 2, 0)))


def lower_forward(machine: Machine, op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    if not applies(op, x, w.shape):
        return None
    out = op(x, w).shape[2:]
    forward = DepthwiseForward(op.window, _run_for(out[1]), machine.tasks, out, False)
    return forward(images(narrowed(op, x)), _by_tap(rounded(op, w)))


def lower_data_grad(machine: Machine, op: ConvDataGrad, dy: Tensor, w: Tensor) -> Tensor | None:
    if not applies(op, dy, w.shape):
        return None
    run = _run_for(op.size[1], constant_shape(op.window.stride)[1])
    transposed = DepthwiseForward(op.window, run, machine.tasks, op.size, True)
    return transposed(images(narrowed(op, dy)), _by_tap(rounded(op, w)))


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    if not applies(op, x, shape := op(x, dy).shape):
        return None
    grad = DepthwiseFilterGrad(op.window, _run_for(dy.shape[3]), machine.tasks)
    parts = grad(images(narrowed(op, x)), images(narrowed(op, dy)))
    return summed_parts(parts).transpose((2, 0, 1)).reshape(shape)
