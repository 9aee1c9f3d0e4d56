"""Convolution with vectors along the pixels, for groups with too few channels to fill one.

A task copies a *patch* of each channel to a flat plane, with its padding, and with one plane for
each *phase* of a stride. Every tap is then a shift within a plane, so a row's end costs no lanes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dragonlite.backends.cpu.dots import FMA
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned import depthwise
from dragonlite.backends.cpu.tuned.conv import ceil_div_index
from dragonlite.backends.cpu.tuned.factors import dot_for
from dragonlite.backends.cpu.tuned.sums import fill_with_zeros, summed_parts
from dragonlite.backends.cpu.tuned.tile import LINE, Tile, steps_of
from dragonlite.compiler.lowered import arranged
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import (
    Dim,
    Shape,
    ceil_div,
    clamp,
    constant_shape,
    example,
    larger,
    product,
    round_up,
)
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad, ConvPass
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.skeletons import across_lanes
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, fma, least, most, select, unravel

# The pixels of a patch, and its longest row. A few planes of that size stay in the nearest cache.
_PATCH, _WIDEST = 2048, 512
# The channels that are copied at a time.
_CHANNELS = 4
# Measured, in cycles: a step of a tile that has one vector, copying an element to a plane, and
# turning one from channels last or back.
_THIN_STEP, _COPY, _TURN = 0.7, 0.3, 0.5


class _Axis(NamedTuple):
    """A window along one axis. If it is `transposed`, the output has phases, and not the input."""

    kernel: int
    stride: int
    pad: int
    dilation: int
    transposed: bool

    @property
    def halo(self) -> int:
        """How much longer a plane is than the patch that is computed from it."""
        return (self.kernel - 1) * self.dilation // self.stride

    @property
    def input_phases(self) -> int:
        return 1 if self.transposed else min(self.stride, (self.kernel - 1) * self.dilation + 1)

    @property
    def output_phases(self) -> int:
        return self.stride if self.transposed else 1

    def positions(self, size: Dim) -> Dim:
        """How many positions each phase has, in an output of this size."""
        return ceil_div(size + self.pad % self.stride, self.stride) if self.transposed else size

    def first_input(self, start: Index, phase: Index) -> tuple[Index, int]:
        """Where a plane for the positions from `start` begins in the input, and its step there."""
        if self.transposed:
            return start + (self.pad // self.stride - self.halo), 1
        return start * self.stride + phase - self.pad, self.stride

    def taps(self, k: Kernel, phase: Index) -> Iterator[tuple[Index, Index, Index]]:
        """A loop over the taps for an output's phase, with each one's input phase and shift."""
        if not self.transposed:
            for tap in steps_of(k, self.kernel, 1):
                yield tap, tap * self.dilation % self.stride, tap * self.dilation // self.stride
            return
        for i in steps_of(k, ceil_div_index(self.kernel - phase, self.stride), 1):
            yield phase + i * self.stride, 0, self.halo - i * self.dilation


class _Patch:
    """The planes of a few channels, for `size` of the output's positions along each axis."""

    def __init__(self, k: Kernel, axes: Sequence[_Axis], size: Shape, channels: int, slack: int):
        self._k, self._axes, self.size = k, axes, size
        self.pitch = size[1] + axes[1].halo
        self.plane = round_up((size[0] + axes[0].halo) * self.pitch + slack, LINE)
        self._phases = axes[0].input_phases * axes[1].input_phases
        self.start = k.scratch(channels * self._phases * self.plane)

    def offset(self, channel: Index, down: Index, across: Index) -> Index:
        """The offset of a channel's plane for these vertical and horizontal phases."""
        return (channel * self._phases + down * self._axes[1].input_phases + across) * self.plane

    def fill(
        self, x: Operand, image: Index, first: Index, count: Index, corner: Sequence[Index]
    ) -> None:
        """Copy `count` channels from the `first`, for the positions from `corner` on."""
        k, (down, across) = self._k, self._axes
        fill_with_zeros(k, self.start, self.offset(count, 0, 0))
        for c in k.loop(count):
            for phase in map(k.value, k.loop(self._phases)):
                phases = unravel(phase, [down.input_phases, across.input_phases])
                top, left = map(_Axis.first_input, self._axes, corner, phases)
                rows = _inside(*top, x.shape[2], self.size[0] + down.halo)
                low, high = _inside(*left, x.shape[3], self.pitch)
                for row in k.loop(*rows):
                    line = self.start + (self.offset(c, *phases) + row * self.pitch + low)
                    at = [image, first + c, top[0] + row * top[1]]
                    for i in k.vectors(most(high - low, 0)):
                        line[i] = x[[*at, (i + low) * left[1] + left[0]]]


def _inside(first: Index, step: int, size: Dim, count: Dim) -> tuple[Index, Index]:
    """The range of the i below `count` for which `first + i * step` lies from 0 to `size`."""
    low, high = (ceil_div_index(most(edge - first, 0), step) for edge in (0, size))
    return low, least(high, count)


@dataclass(frozen=True)
class PlanarPass(Tiled):
    axes: tuple[_Axis, ...]
    #: (groups, outputs in each, channels in each), where a transposed pass's outputs are images.
    filters: tuple[int, int, int]
    tasks: int
    narrows_result = True

    def _patches(self, out: Shape, images: Dim, pixels: int) -> tuple[Shape, Shape]:
        """The size of a patch of about so many `pixels`, and how many lie along each axis."""
        height, width = map(_Axis.positions, self.axes, out)
        wide = ceil_div(width, larger(ceil_div(width, larger(_WIDEST, pixels // height)), 1))
        tall = larger(pixels // (wide + self.axes[1].halo), self.axes[0].halo + 1)
        bands = larger(ceil_div(height, tall), ceil_div(self.tasks, larger(images, 1)))
        tall = larger(ceil_div(height, bands), 1)
        return (tall, wide), (ceil_div(height, tall), ceil_div(width, wide))


@dataclass(frozen=True)
class PlanarForward(PlanarPass):
    """The forward kernel, or with transposed axes the input's gradient.

    A tile's rows are output channels, and its columns pixels. Filters are (group, tile, c, r, s,
    row).
    """

    tile: Tile
    out: Shape

    def infer(self, x: Tensor, w: Tensor) -> Spec:
        return Spec((x.shape[0], self.filters[0] * self.filters[1], *self.out), FLOAT32)

    def emit(self, body: Body, x: Operand, w: Operand) -> None:
        k, tile, (groups, outputs, channels), (down, across) = (
            body.k,
            self.tile,
            self.filters,
            self.axes,
        )
        phases, each = down.output_phases * across.output_phases, min(channels, _CHANNELS)
        pixels = max(_PATCH // math.isqrt(phases), tile.width)
        size, counts = self._patches(self.out, x.shape[0] * groups, pixels)
        image, group, *numbers = k.split_tasks(x.shape[0], groups, *counts)
        corner = list(map(operator.mul, numbers, size))
        patch = _Patch(k, self.axes, size, each, tile.width + across.halo)
        plane = round_up(size[0] * patch.pitch, tile.width)
        sums = k.scratch(phases * w.shape[1] * tile.rows * plane)

        def steps(count: Index, phase: Value) -> Iterator[tuple[Index, Index]]:
            row_phase, column_phase = unravel(phase, [down.output_phases, across.output_phases])
            for c in k.loop(count):
                for r, from_row, rows in down.taps(k, row_phase if phases > 1 else 0):
                    for s, from_column, shift in across.taps(k, column_phase if phases > 1 else 0):
                        place = patch.offset(c, from_row, from_column) + rows * patch.pitch
                        yield w.offset([0, 0, c, r, s, 0]), place + shift

        for first in k.loop(0, channels, each):
            count = least(channels - first, each)
            patch.fill(x, image, group * channels + first, count, corner)
            for phase in map(k.value, k.loop(phases)):
                for number in k.loop(w.shape[1]):
                    weights = w.pointer + w.offset([group, number, first, 0, 0, 0])
                    rows = [weights + i for i in range(tile.rows)]
                    for left in k.loop(0, plane, tile.width):
                        lines = patch.start + left
                        found = tile.multiply(k, rows, lines, steps(count, phase), pitch=1)
                        block = sums + ((phase * w.shape[1] + number) * tile.rows * plane + left)
                        self._add_onto(k, block, plane, found, first)

        phase_step = w.shape[1] * tile.rows * plane
        for output in k.loop(outputs):
            place = {0: image, 1: group * outputs + output}
            self._finish(body, place, corner, patch, sums + output * plane, phase_step)

    def _add_onto(
        self, k: Kernel, block: Pointer, plane: Dim, found: list[list[Value]], first: Index
    ) -> None:
        """Store a tile's sums if `first`, their first channel, is 0, and otherwise add them on."""
        for i, line in enumerate(found):
            target = block + i * plane
            if isinstance(first, Value):
                earlier = self.tile.line(k, target, 0)
                line = [select(first > 0, a + b, b) for a, b in zip(earlier, line, strict=True)]
            self.tile.store(k, target, [line])

    def _finish(
        self,
        body: Body,
        place: dict[int, Index],
        corner: Sequence[Index],
        patch: _Patch,
        sums: Pointer,
        phase_step: Dim,
    ) -> None:
        """Run the epilogue on one output channel's patch, with its phases interleaved."""
        k, lanes = body.k, body.k.processor.lanes
        tall, wide = (axis.output_phases for axis in self.axes)
        top, left = (
            start * axis.output_phases - axis.pad % axis.output_phases
            for axis, start in zip(self.axes, corner, strict=True)
        )
        low, high = _inside(left, 1, self.out[1], patch.size[1] * wide)
        woven = k.scratch(round_up(patch.size[1], lanes) * wide)
        for row in k.loop(*_inside(top, 1, self.out[0], patch.size[0] * tall)):
            line = sums + (row % tall * wide * phase_step + row // tall * patch.pitch)
            if wide > 1:
                for phase in k.loop(wide):
                    for i in map(k.across, k.loop(0, patch.size[1], lanes)):
                        (woven + phase)[i * wide] = (line + phase * phase_step)[i]
                line = woven
            for i in k.vectors(most(high - low, 0)):
                body.run({**place, 2: top + row, 3: i + (left + low)}, (line + low)[i])


@dataclass(frozen=True)
class PlanarFilterGrad(PlanarPass):
    """The filters' gradient, as (parts, group, output, tap) to be summed. A tap is (c, r, s)."""

    #: The outputs and the taps whose sums are in registers.
    tall: int
    wide: int

    @property
    def _taps(self) -> int:
        return self.axes[0].kernel * self.axes[1].kernel

    def infer(self, x: Tensor, dy: Tensor) -> Spec:
        groups, outputs, channels = self.filters
        patches = dy.shape[0] * product(self._patches(dy.shape[2:], self.tasks, _PATCH)[1])
        wanted = math.ceil(2 * self.tasks / (groups * math.ceil(channels / _CHANNELS)))
        return Spec((clamp(patches, 1, wanted), groups, outputs, channels * self._taps), FLOAT32)

    def emit(self, body: Body, x: Operand, dy: Operand) -> None:
        k, (groups, outputs, channels), (down, across) = body.k, self.filters, self.axes
        lanes, each, parts = k.processor.lanes, min(channels, _CHANNELS), body.shape[0]
        part, group, block = k.split_tasks(parts, groups, math.ceil(channels / each))
        count = least(channels - block * each, each)
        size, counts = self._patches(dy.shape[2:], self.tasks, _PATCH)
        patch = _Patch(k, self.axes, size, each, lanes + across.halo)
        # With the same pitch, and zeros where a row of the input is longer.
        plane = round_up(size[0] * patch.pitch, LINE)
        grads, taps = k.scratch(outputs * plane), count * self._taps
        width = round_up(each * self._taps, self.wide)
        offsets, sums = k.scratch(width, INT64), k.scratch(round_up(outputs, self.tall) * width)
        for c in k.loop(count):
            for r, from_row, rows in down.taps(k, 0):
                for s, from_column, shift in across.taps(k, 0):
                    place = patch.offset(c, from_row, from_column) + rows * patch.pitch + shift
                    offsets[(c * down.kernel + r) * across.kernel + s] = k.value(place)
        for i in k.vectors(round_up(outputs, self.tall) * width):
            sums[i] = 0.0

        patches = dy.shape[0] * product(counts)
        share = ceil_div(patches, parts)
        for number in k.loop(part * share, least((part + 1) * share, patches)):
            image, *numbers = unravel(k.value(number), [dy.shape[0], *counts])
            top, left = corner = list(map(operator.mul, numbers, size))
            patch.fill(x, image, group * channels + block * each, count, corner)
            fill_with_zeros(k, grads, outputs * plane)
            for output in k.loop(outputs):
                for row in k.loop(least(dy.shape[2] - top, size[0])):
                    line = grads + (output * plane + row * patch.pitch)
                    for i in k.vectors(least(dy.shape[3] - left, size[1])):
                        line[i] = dy[image, group * outputs + output, top + row, i + left]
            for first in k.loop(0, outputs, self.tall):
                lefts = [grads + least(first + i, outputs - 1) * plane for i in range(self.tall)]
                for tap in k.loop(0, taps, self.wide):
                    shifts = (offsets[least(tap + j, taps - 1)] for j in range(self.wide))
                    found = _dots(
                        k, lefts, [patch.start + shift for shift in shifts], size[0] * patch.pitch
                    )
                    for down_by, totals in enumerate(found):
                        for j, total in enumerate(totals):
                            cell = sums + ((first + down_by) * width + tap + j)
                            cell[0] = cell[0] + total

        for output in k.loop(outputs):
            for i in k.vectors(taps):
                at = {0: part, 1: group, 2: output, 3: i + block * (each * self._taps)}
                body.run(at, (sums + output * width)[i])


def _dots(
    k: Kernel, lefts: Sequence[Pointer], rights: Sequence[Pointer], count: Dim
) -> list[list[Value]]:
    """The inner product of each pair, over `count` elements and the rest of their last vector."""
    sums = [[k.variable(k.value(0, FLOAT32).spread()) for _ in rights] for _ in lefts]
    for i in map(k.across, k.loop(0, count, k.processor.lanes)):
        line = [right[i] for right in rights]
        for left, totals in zip(lefts, sums, strict=True):
            factor = left[i]
            for vector, total in zip(line, totals, strict=True):
                total.set(fma(vector, factor, total.get()))
    return [[across_lanes(k, total.get(), operator.add) for total in totals] for totals in sums]


def _axes(op: ConvPass) -> tuple[_Axis, ...]:
    window = op.window
    fields = map(constant_shape, (window.kernel, window.stride, window.pad, window.dilation))
    return tuple(map(_Axis, *fields, [isinstance(op, ConvDataGrad)] * window.rank))


def _tile(machine: Machine, outputs: int) -> Tile:
    return Tile.choose(machine, 12 * machine.lanes, outputs)


def _filters(
    machine: Machine, op: ConvPass, x: Tensor, w: Shape, pixels: Shape
) -> tuple[int, int, int] | None:
    """(groups, outputs in each, channels in each), or None if another kernel would be faster."""
    if x.dtype != FLOAT32 or op.window.rank != 2 or dot_for(machine, op) != FMA:
        return None
    lanes, groups, (down, across) = machine.lanes, op.groups, _axes(op)
    outputs, channels = constant_shape((w[0] // groups, w[1]))
    taps, area = down.kernel * across.kernel, down.stride * across.stride
    moved = groups * (outputs + channels * area)
    if depthwise.applies(op, x, w):
        usual = math.ceil(groups / lanes) * (taps * _THIN_STEP + 4)
    elif down.transposed:
        vectors = down.kernel * math.ceil(across.kernel * channels / lanes)
        usual = groups * vectors * (outputs * _THIN_STEP + 6)
    else:
        usual = groups * math.ceil(outputs / lanes) * (taps * channels * _THIN_STEP + 6)
    if down.transposed:
        outputs, channels = channels, outputs
    if outputs >= lanes:
        return None
    tile, (height, width) = _tile(machine, outputs), (max(example(x), 1) for x in pixels)
    flat = round_up(height * (width + across.halo), tile.width)
    products = groups * channels * taps * tile.cycles(outputs, example(flat)) / (height * width)
    copies = moved * (_TURN + _COPY * (1 if area == 1 else 4) * max(2 * lanes / width, 1))
    return (groups, outputs, channels) if products + copies < usual else None


def _convolve(
    machine: Machine, op: ConvPass, filters: tuple[int, int, int], x: Tensor, w: Tensor, out: Shape
) -> Tensor:
    """Pack the filters `w`, which are (group, output, c, r, s), and apply `PlanarForward`."""
    tile = _tile(machine, filters[1])
    packed = Tile(1, tile.rows, 1, FMA).packed(w, 1, (0, 1, 3, 4, 5, 2))
    return PlanarForward(_axes(op), filters, machine.tasks, tile, out)(arranged(x), packed)


def lower_forward(machine: Machine, op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    out = op(x, w).shape[2:]
    if not (filters := _filters(machine, op, x, w.shape, out)):
        return None
    return _convolve(machine, op, filters, x, w.reshape((*filters, *w.shape[2:])), out)


def lower_data_grad(machine: Machine, op: ConvDataGrad, dy: Tensor, w: Tensor) -> Tensor | None:
    regular = all(1 in pair for pair in zip(op.window.stride, op.window.dilation, strict=True))
    if not (regular and (filters := _filters(machine, op, dy, w.shape, dy.shape[2:]))):
        return None
    by_group = w.reshape((op.groups, filters[2], *w.shape[1:])).transpose((0, 2, 1, 3, 4))
    return _convolve(machine, op, filters, dy, by_group, op.size)


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    shape = op(x, dy).shape
    # The zeros past a row's end are multiplied by pixels that no window has, and those may be NaN.
    if op.precision == "exact" or not (filters := _filters(machine, op, x, shape, dy.shape[2:])):
        return None
    tall = math.ceil(filters[1] / math.ceil(filters[1] / (machine.registers // 8)))
    wide = min((machine.registers - 2) // (tall + 1), 9)
    grad = PlanarFilterGrad(_axes(op), filters, machine.tasks, tall, wide)
    return summed_parts(grad(arranged(x), arranged(dy))).reshape(shape)
