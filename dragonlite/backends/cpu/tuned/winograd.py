"""3x3 and 5x5 convolution at stride 1 with 4 to 6 times fewer products, in all three passes.

A task transforms a few tiles, multiplies and transforms back, all within its own cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned import toom_cook
from dragonlite.backends.cpu.tuned.sums import fill_with_zeros
from dragonlite.backends.cpu.tuned.tile import LINE, Tile, fetching, steps_of
from dragonlite.compiler.lowered import Order, channels_last
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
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
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, least, unravel

# Planes a power of two apart would evict each other; one cache line between them prevents it.
_PLANE_GAP = LINE
#: The tiles that share one transform of the filters, where a task makes its own.
BAND_TILES = 48
# The channels whose filters such a task transforms at a time.
_FILTER_BLOCK = 32

_Load = Callable[[Index, int], Value]
_Store = Callable[[int, Index, Value], None]


def tile_grid(shape: Shape, step: int, gap: int) -> list[Dim]:
    return [shape[0], *(ceil_div(size, step * gap) * gap for size in shape[2:])]


@dataclass(frozen=True)
class WinogradPass(Tiled):
    machine: Machine
    tile: Tile
    kernel: int
    #: The side of a tile of outputs.
    step: int
    #: A tile's pixels are this far apart, so the tiles of a dilated convolution interleave.
    gap: int
    narrows_result = True

    @property
    def side(self) -> int:
        return self.step + self.kernel - 1

    @property
    def points(self) -> int:
        return self.side**2

    @property
    def matrices(self) -> toom_cook.Transforms:
        return toom_cook.transforms(self.kernel, self.step)

    def grid(self, shape: Shape) -> list[Dim]:
        return tile_grid(shape, self.step, self.gap)

    def corner(self, number: Value) -> Value:
        """The first pixel of a tile, along one axis."""
        if self.gap == 1:
            return number * self.step
        return number // self.gap * (self.gap * self.step) + number % self.gap

    def transform(self, k: Kernel, matrix: Array, load: _Load, store: _Store) -> None:
        middle = k.scratch(self.points * self.tile.lanes)
        toom_cook.transform(k, matrix, load, store, middle, self.machine.registers)

    def transform_filter(self, k: Kernel, taps: Pointer, flipped: bool, store: _Store) -> None:
        """Transform one vector of filters, whose taps are a panel's width apart."""

        def load(i: Index, j: int) -> Value:
            return (taps + i * (self.kernel * self.tile.width))[k.across(j * self.tile.width)]

        matrix = self.matrices.filter
        self.transform(k, matrix[:, ::-1] if flipped else matrix, load, store)

    def transform_back(
        self, k: Kernel, matrix: Array, sums: Pointer, stride: Dim, columns: Index, block: Pointer
    ) -> None:
        """Transform one place in each plane of `sums` to a square in `block`, a panel wide."""
        width = self.tile.width
        for column in k.loop(0, columns, self.tile.lanes):

            def load(i: Index, j: int, column: Index = column) -> Value:
                return (sums + column + i * self.side * stride)[k.across(j * stride)]

            def store(i: int, j: Index, value: Value, column: Index = column) -> None:
                (block + column + j * width)[k.across(i * len(matrix) * width)] = value

            self.transform(k, matrix, load, store)

    def spreader(
        self, k: Kernel, matrix: Array, x: Operand, pad: tuple[int, ...]
    ) -> Callable[..., None]:
        """A function that transforms channels of one patch of `x` into a place in each plane."""
        zeros = k.scratch(0, x.stored_dtype)
        zeros[k.across()] = 0

        def spread(
            where: list[Value], first: Index, count: Index, planes: Pointer, stride: Dim
        ) -> None:
            top, left = self.corner(where[1]) - pad[0], self.corner(where[2]) - pad[1]
            corner = x.pointer + x.offset([where[0], first, 0, 0])
            for c in k.vectors(count):
                channel = k.first_lane(c)

                def load(i: Index, j: int, channel: Index = channel) -> Value:
                    row, column = top + i * self.gap, left + j * self.gap
                    outside = (
                        (row < 0) | (row >= x.shape[2]) | ((column < 0) | (column >= x.shape[3]))
                    )
                    pixel = corner + (channel + row * x.strides[2]) + column * x.strides[3]
                    if j >= matrix.shape[1] - self.step:  # hardware does not foresee the next tile
                        (pixel + self.step * self.gap * x.strides[3]).prefetch()
                    return pixel.unless(outside, zeros)[k.across()].astype(FLOAT32)

                def store(i: int, j: Index, value: Value, c: Value = c) -> None:
                    (planes + k.first_lane(c) + j * stride + i * self.side * stride)[k.across()] = (
                        value
                    )

                self.transform(k, matrix, load, store)

        return spread


@dataclass(frozen=True)
class WinogradFilters(WinogradPass):
    """Transforms filters, from (panel, channel, tap, column) to (panel, point, channel, column)."""

    flipped: bool

    def infer(self, w: Tensor) -> Spec:
        return Spec((w.shape[0], self.points, w.shape[1], w.shape[3]), FLOAT32)

    def emit(self, body: Body, w: Operand) -> None:
        k, (panels, channels, _, width) = body.k, constant_shape(w.shape)
        each = clamp(panels * channels // self.machine.tasks, 1, _FILTER_BLOCK)
        panel, band = k.split_tasks(panels, ceil_div(channels, each))
        for c in k.loop(band * each, least((band + 1) * each, channels)):
            for column in k.loop(0, width, self.tile.lanes):

                def store(i: int, j: Index, value: Value, at: Any = (c, column)) -> None:
                    body.run({0: panel, 1: j + i * self.side, 2: at[0], 3: k.across(at[1])}, value)

                taps = w.pointer + w.offset([panel, c, 0, column])
                self.transform_filter(k, taps, self.flipped, store)


@dataclass(frozen=True)
class WinogradForward(WinogradPass):
    """The convolution itself, on images and the result of `WinogradFilters`.

    Large filters would outgrow every cache once transformed. So it also takes plain filters, and
    then transforms them a block at a time.
    """

    pad: tuple[int, ...]
    outputs: int
    out: Shape
    #: Whether to flip the filters while transforming them; None if they come transformed.
    flipped: bool | None

    def order(self, ndim: int) -> Order:
        return channels_last(ndim)

    def infer(self, x: Tensor, u: Tensor) -> Spec:
        return Spec((x.shape[0], self.outputs, *self.out), FLOAT32)

    def emit(self, body: Body, x: Operand, u: Operand) -> None:
        k, tile = body.k, self.tile
        shape = constant_shape(u.shape)
        panels, channels = shape[0], shape[2 if self.flipped is None else 1]
        grid = self.grid(body.shape)
        tiles = product(grid)
        most = tile.rows if self.flipped is None else round_up(BAND_TILES, tile.rows)
        bands = ceil_div(tiles, most)
        each = round_up(ceil_div(tiles, bands), tile.rows)
        shares = clamp(ceil_div(self.machine.tasks, larger(bands, 1)), 1, panels)
        panels_each = ceil_div(panels, shares)
        share, band = k.split_tasks(ceil_div(panels, panels_each), ceil_div(tiles, each))
        first = band * each
        count = least(tiles - first, each)

        row = round_up(channels, tile.lanes) + (_PLANE_GAP if channels % 256 == 0 else 0)
        inputs_stride, sums_stride = (each * n + _PLANE_GAP for n in (row, tile.width))
        if self.flipped is None:  # known strides make the transforms' addresses constants
            inputs_stride, sums_stride = (most * n + _PLANE_GAP for n in (row, tile.width))
        inputs, sums = k.scratch(self.points * inputs_stride), k.scratch(self.points * sums_stride)
        spread = self.spreader(k, self.matrices.input, x, self.pad)
        for t in k.loop(count):
            spread(unravel(k.value(first + t), grid), 0, channels, inputs + t * row, inputs_stride)

        def multiply(
            filters: Pointer, stride: Dim, start: Index, depth: Any, upcoming: Pointer | None
        ) -> None:
            """With `upcoming` filters to fetch, this block is one of several that add up."""
            for point in k.loop(self.points):
                line = filters + point * stride
                ahead = [fetching(upcoming + point * (block_size * tile.lanes))] if upcoming else []
                for top in k.loop(0, count, tile.rows):
                    corner = inputs + start + (point * inputs_stride + top * row)
                    rows = [corner + i * row for i in range(tile.rows)]
                    block = sums + (point * sums_stride + top * tile.width)
                    steps = ((c, c) for c in steps_of(k, depth))
                    earlier = block if upcoming else None
                    tile.store(k, block, tile.multiply(k, rows, line, steps, earlier, ahead))

        # A short block stays nearer, and a long one loads the sums less often.
        block_size = _FILTER_BLOCK // (2 if example(tiles) <= 16 else 1)
        for panel in k.loop(share * panels_each, least((share + 1) * panels_each, panels)):
            filters = u.pointer + u.offset([panel, 0, 0, 0])
            if self.flipped is None:
                multiply(filters, u.strides[1], 0, channels, None)
            else:
                fill_with_zeros(k, sums, self.points * sums_stride)
                for start in k.loop(0, channels, block_size):
                    whole = channels % block_size == 0
                    depth = block_size if whole else least(channels - start, block_size)
                    taps = filters + start * u.strides[1]
                    planes, stride = self._transformed(k, taps, depth, block_size)
                    multiply(planes, stride, start, depth, taps + block_size * u.strides[1])
            for t in k.loop(count):
                where = unravel(k.value(first + t), grid)
                self._gather(body, where, panel, sums + t * tile.width, sums_stride)

    def _transformed(
        self, k: Kernel, filters: Pointer, channels: Index, most: int
    ) -> tuple[Pointer, int]:
        """Some channels of one panel of filters, transformed; and the stride of the points."""
        width = self.tile.width
        stride = most * width + _PLANE_GAP
        planes = k.scratch(self.points * stride)
        for c in k.loop(channels):
            for column in k.loop(0, width, self.tile.lanes):

                def store(i: int, j: Index, value: Value, at: Index = c * width + column) -> None:
                    (planes + at + j * stride)[k.across(i * self.side * stride)] = value

                taps = filters + (c * (self.kernel**2 * width) + column)
                self.transform_filter(k, taps, bool(self.flipped), store)
        return planes, stride

    def _gather(
        self, body: Body, where: list[Value], panel: Index, sums: Pointer, stride: Dim
    ) -> None:
        """Transform one tile of one panel back, and finish its pixels."""
        k, tile, step, (height, width) = body.k, self.tile, self.step, self.out
        block = k.scratch(step * step * tile.width)
        columns = tile.columns_in(panel, self.outputs)
        self.transform_back(k, self.matrices.output, sums, stride, columns, block)

        pixels, gap, (top, left) = body.span((0, 2, 3)), self.gap, map(self.corner, where[1:])

        def inside(size: Dim, start: Value) -> Index:
            return least(size - start if gap == 1 else (size + (gap - 1) - start) // gap, step)

        for i in k.loop(inside(height, top)):
            first = (where[0] * height + top + i * gap) * width + left

            def use(j: Index, column: Value, value: Value, first: Value = first) -> None:
                channel = column + panel * tile.width
                if body.streams:
                    body.prefetch({**pixels.place(first + (j + step) * gap), 1: channel})
                body.run({**pixels.place(first + j * gap), 1: channel}, value)

            tile.finish(k, block + i * (step * tile.width), inside(width, left), columns, use)


@dataclass(frozen=True)
class WinogradFilterGrad(WinogradPass):
    """The filters' gradient, as (parts, channel, r, s, output) to be summed over the parts."""

    pad: tuple[int, ...]
    #: A task's sums cover so many input channels and panels, and it takes so many tiles at a time.
    channels_each: int
    panels_each: int
    tiles_each: int

    def infer(self, x: Tensor, dy: Tensor) -> Spec:
        pieces = ceil_div(x.shape[1], self.channels_each)
        pieces *= ceil_div(self.tile.panels(dy.shape[1]), self.panels_each)
        blocks = ceil_div(product(self.grid(dy.shape)), self.tiles_each)
        parts = clamp(blocks, 1, ceil_div(self.machine.tasks, pieces))
        return Spec((parts, x.shape[1], self.kernel, self.kernel, dy.shape[1]), FLOAT32)

    def emit(self, body: Body, x: Operand, dy: Operand) -> None:
        k, tile, each = body.k, self.tile, self.channels_each
        parts, (channels, outputs) = body.shape[0], constant_shape(body.shape[1::3])
        panels = tile.panels(outputs)
        part, band, group = k.split_tasks(
            parts, ceil_div(channels, each), ceil_div(panels, self.panels_each)
        )
        height = least(channels - band * each, each) if channels % each else each
        first_panel = group * self.panels_each
        own_panels = least(panels - first_panel, self.panels_each)

        row = round_up(round_up(each, tile.rows), tile.lanes)
        inputs_stride, grads_stride = (self.tiles_each * n + _PLANE_GAP for n in (row, tile.width))
        sums_stride = round_up(each, tile.rows) * tile.width + _PLANE_GAP
        inputs, grads = (k.scratch(self.points * n) for n in (inputs_stride, grads_stride))
        panel_sums = self.points * sums_stride
        sums = k.scratch(self.panels_each * panel_sums)
        fill_with_zeros(k, sums, own_panels * panel_sums)
        spread_input = self.spreader(k, self.matrices.input, x, self.pad)
        spread_grad = self.spreader(k, self.matrices.output.T, dy, (0, 0))

        grid = self.grid(dy.shape)
        share = ceil_div(product(grid), parts)
        stop = least((part + 1) * share, product(grid))
        for first in k.loop(part * share, stop, self.tiles_each):
            count = least(stop - first, self.tiles_each)
            for t in k.loop(count):
                where = unravel(k.value(first + t), grid)
                spread_input(where, band * each, height, inputs + t * row, inputs_stride)
            for number in k.loop(own_panels):
                panel = first_panel + number
                for t in k.loop(count):
                    where, line = unravel(k.value(first + t), grid), grads + t * tile.width
                    columns = tile.columns_in(panel, outputs)
                    spread_grad(where, panel * tile.width, columns, line, grads_stride)
                for point in k.loop(self.points):
                    for top in k.loop(0, height, tile.rows):
                        corner = inputs + (point * inputs_stride + top)
                        rows = [corner + i for i in range(tile.rows)]
                        block = (
                            sums + number * panel_sums + (point * sums_stride + top * tile.width)
                        )
                        steps = ((t * row, t) for t in steps_of(k, count))
                        line = grads + point * grads_stride
                        tile.store(k, block, tile.multiply(k, rows, line, steps, block))

        for c in k.loop(height):
            for number in k.loop(own_panels):
                place, panel = {0: part, 1: band * each + c}, first_panel + number
                done = sums + (number * panel_sums + c * tile.width)
                self._gather(body, place, panel, tile.columns_in(panel, outputs), done, sums_stride)

    def _gather(
        self, body: Body, place: Place, panel: Index, columns: Index, sums: Pointer, stride: Dim
    ) -> None:
        """Transform one channel of one panel back to taps."""
        k, tile, kernel = body.k, self.tile, self.kernel
        block = k.scratch(kernel * kernel * tile.width)
        self.transform_back(k, self.matrices.filter.T, sums, stride, columns, block)
        for r in k.loop(kernel):

            def use(s: Index, column: Value, value: Value, r: Index = r) -> None:
                body.run({**place, 2: r, 3: s, 4: column + panel * tile.width}, value)

            tile.finish(k, block + r * (kernel * tile.width), kernel, columns, use)
