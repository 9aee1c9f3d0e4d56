"""3x3 and 5x5 convolution at stride 1 with 4 to 6 times fewer products, in all three passes.

A task transforms a few tiles, multiplies and transforms back, all within its own cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dragonlite.backends.cpu.conv import summed_parts, tiled_filters
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tile import Tile, steps_of
from dragonlite.backends.cpu.toom_cook import TILE, transform, transforms
from dragonlite.compiler.lowered import Order, arranged, channels_last
from dragonlite.graph.memory import Array
from dragonlite.graph.op import FLOAT32, Spec
from dragonlite.graph.sizes import (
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
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.lowering import images
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, Value, least, unravel
from dragonlite.ops.convolution import Conv, ConvDataGrad, ConvFilterGrad, ConvPass

# Planes a power of two apart would evict each other; one cache line between them prevents it.
_PLANE_GAP = 16
# Transformed filters of up to this many floats stay in the second-level cache between tasks.
_CACHED_FILTERS = 1 << 17
# The filter gradient's tiles at a time, and input channels in a task.
_BLOCK_TILES, _BLOCK_CHANNELS = 24, 64
# Measured cycles to transform one vector of one point of a tile, and one weight of one point.
_TRANSFORM_CYCLES, _FILTER_CYCLES = 4.0, 1.5


@dataclass(frozen=True)
class WinogradPass(Tiled):
    tile: Tile
    kernel: int
    pad: tuple[int, ...]
    tasks: int

    @property
    def side(self) -> int:
        return TILE + self.kernel - 1

    @property
    def points(self) -> int:
        return self.side**2

    def spreader(
        self, k: Kernel, matrix: Array, x: Operand, pad: tuple[int, ...]
    ) -> Callable[..., None]:
        """A function that transforms channels of one patch of `x` into a place in each plane."""
        middle, zeros = k.scratch(self.points * self.tile.lanes), k.scratch(0)
        zeros[k.across()] = 0.0

        def spread(
            where: list[Value], first: Index, count: Index, planes: Pointer, stride: Dim
        ) -> None:
            top, left = where[1] * TILE - pad[0], where[2] * TILE - pad[1]
            corner = x.pointer + x.offset([where[0], first, 0, 0])
            for c in k.vectors(count):
                channel = k.first_lane(c)

                def load(i: Index, j: int, channel: Index = channel) -> Value:
                    row, column = top + i, left + j
                    outside = (
                        (row < 0) | (row >= x.shape[2]) | ((column < 0) | (column >= x.shape[3]))
                    )
                    pixel = corner + (channel + row * x.strides[2]) + column * x.strides[3]
                    return pixel.unless(outside, zeros)[k.across()]

                def store(i: int, j: Index, value: Value, c: Value = c) -> None:
                    (planes + j * stride + i * self.side * stride)[c] = value

                transform(k, matrix, load, store, middle)

        return spread


def _tile_grid(shape: Shape) -> list[Dim]:
    return [shape[0], ceil_div(shape[2], TILE), ceil_div(shape[3], TILE)]


@dataclass(frozen=True)
class WinogradForward(WinogradPass):
    """The transformed filters are (point, panel, channel, column)."""

    outputs: int
    out: Shape

    def order(self, ndim: int) -> Order:
        return channels_last(ndim)

    def infer(self, x: Tensor, u: Tensor) -> Spec:
        return Spec((x.shape[0], self.outputs, *self.out), FLOAT32)

    def emit(self, body: Body, x: Operand, u: Operand) -> None:
        k, tile = body.k, self.tile
        _, panels, channels, _ = constant_shape(u.shape)
        grid = _tile_grid(body.shape)
        tiles = product(grid)
        # Filters that come from further away must serve more tiles.
        most = tile.rows * (1 if math.prod(constant_shape(u.shape)) <= _CACHED_FILTERS else 8)
        bands = ceil_div(tiles, most)
        each = round_up(ceil_div(tiles, bands), tile.rows)
        panels_each = ceil_div(panels, clamp(ceil_div(self.tasks, larger(bands, 1)), 1, panels))
        band, share = k.split_tasks(ceil_div(tiles, each), ceil_div(panels, panels_each))
        first = band * each
        count = least(tiles - first, each)

        row = round_up(channels, tile.lanes)
        inputs_stride, sums_stride = most * row + _PLANE_GAP, most * tile.width + _PLANE_GAP
        inputs, sums = k.scratch(self.points * inputs_stride), k.scratch(self.points * sums_stride)
        spread = self.spreader(k, transforms(self.kernel).input, x, self.pad)
        for t in k.loop(count):
            spread(unravel(k.value(first + t), grid), 0, channels, inputs + t * row, inputs_stride)

        for panel in k.loop(share * panels_each, least((share + 1) * panels_each, panels)):
            for point in k.loop(self.points):
                weights = u.pointer + u.offset([point, panel, 0, 0])
                for top in k.loop(0, count, tile.rows):
                    start = inputs + (point * inputs_stride + top * row)
                    rows = [start + i * row for i in range(tile.rows)]
                    products = tile.multiply(
                        k, rows, weights, ((c, c) for c in steps_of(k, channels))
                    )
                    tile.store(k, sums + (point * sums_stride + top * tile.width), products)
            for t in k.loop(count):
                where = unravel(k.value(first + t), grid)
                self._gather(body, where, panel, sums + t * tile.width, sums_stride)

    def _gather(
        self, body: Body, where: list[Value], panel: Index, sums: Pointer, stride: Dim
    ) -> None:
        """Transform one tile of one panel back, and finish its pixels."""
        k, tile, (height, width) = body.k, self.tile, self.out
        middle, block = k.scratch(self.points * tile.lanes), k.scratch(TILE * TILE * tile.width)
        columns = tile.columns_in(panel, self.outputs)
        for column in k.loop(0, columns, tile.lanes):

            def load(i: Index, j: int, column: Index = column) -> Value:
                return (sums + column + i * self.side * stride)[k.across(j * stride)]

            def store(i: int, j: Index, value: Value, column: Index = column) -> None:
                (block + column + j * tile.width)[k.across(i * TILE * tile.width)] = value

            transform(k, transforms(self.kernel).output, load, store, middle)

        pixels, top, left = body.span((0, 2, 3)), where[1] * TILE, where[2] * TILE
        for i in k.loop(least(height - top, TILE)):
            first = (where[0] * height + top + i) * width + left

            def use(j: Index, column: Value, value: Value, first: Value = first) -> None:
                body.run({**pixels.place(first + j), 1: column + panel * tile.width}, value)

            tile.finish(k, block + i * (TILE * tile.width), least(width - left, TILE), columns, use)


@dataclass(frozen=True)
class WinogradFilterGrad(WinogradPass):
    """Gives the gradient of the transformed filters as (parts, point, channel, output)."""

    def infer(self, x: Tensor, dy: Tensor) -> Spec:
        pieces = ceil_div(x.shape[1], _BLOCK_CHANNELS) * self.tile.panels(dy.shape[1])
        blocks = ceil_div(product(_tile_grid(dy.shape)), _BLOCK_TILES)
        parts = clamp(blocks, 1, ceil_div(self.tasks, pieces))
        return Spec((parts, self.points, x.shape[1], dy.shape[1]), FLOAT32)

    def emit(self, body: Body, x: Operand, dy: Operand) -> None:
        k, tile = body.k, self.tile
        parts, _, channels, outputs = body.shape
        each = clamp(channels, 1, _BLOCK_CHANNELS)
        part, band, panel = k.split_tasks(parts, ceil_div(channels, each), tile.panels(outputs))
        height = (
            each
            if round_up(channels, constant_shape((each,))[0]) == channels
            else least(channels - band * each, each)
        )
        columns = tile.columns_in(panel, outputs)

        row = round_up(round_up(each, tile.rows), tile.lanes)
        inputs_stride, slopes_stride = (_BLOCK_TILES * n + _PLANE_GAP for n in (row, tile.width))
        sums_stride = round_up(each, tile.rows) * tile.width
        inputs, slopes, sums = (
            k.scratch(self.points * n) for n in (inputs_stride, slopes_stride, sums_stride)
        )
        for i in k.loop(0, self.points * sums_stride, tile.lanes):
            sums[k.across(i)] = 0.0
        spread_input = self.spreader(k, transforms(self.kernel).input, x, self.pad)
        spread_slope = self.spreader(k, transforms(self.kernel).output.T, dy, (0, 0))

        grid = _tile_grid(dy.shape)
        share = ceil_div(product(grid), parts)
        stop = least((part + 1) * share, product(grid))
        for first in k.loop(part * share, stop, _BLOCK_TILES):
            count = least(stop - first, _BLOCK_TILES)
            for t in k.loop(count):
                where = unravel(k.value(first + t), grid)
                spread_input(where, band * each, height, inputs + t * row, inputs_stride)
                spread_slope(
                    where, panel * tile.width, columns, slopes + t * tile.width, slopes_stride
                )
            for point in k.loop(self.points):
                for top in k.loop(0, height, tile.rows):
                    rows = [inputs + (point * inputs_stride + top) + i for i in range(tile.rows)]
                    block = sums + (point * sums_stride + top * tile.width)
                    steps = ((t * row, t) for t in k.loop(count))
                    tile.store(
                        k,
                        block,
                        tile.multiply(k, rows, slopes + point * slopes_stride, steps, block),
                    )

        for point in k.loop(self.points):

            def use(c: Index, column: Value, value: Value, point: Index = point) -> None:
                body.run(
                    {0: part, 1: point, 2: band * each + c, 3: column + panel * tile.width}, value
                )

            tile.finish(k, sums + point * sums_stride, height, columns, use)


def _pays(machine: Machine, op: ConvPass, x: Tensor, channels: Dim, result: Shape) -> bool:
    """Whether Winograd applies, and beats the direct kernel at the sizes first seen."""
    window = op.window
    if (
        window.kernel not in ((3, 3), (5, 5))
        or (op.groups, window.stride, window.dilation) != (1, (1, 1), (1, 1))
        or not tiled_filters(op, x, (result[1], channels))
    ):
        return False
    kernel, channels, outputs = constant_shape((window.kernel[0], channels, result[1]))
    points, tile = (TILE + kernel - 1) ** 2, Tile.choose(machine, outputs)
    pixels, tiles = example(result[0] * product(result[2:])), example(product(_tile_grid(result)))
    vectors = math.ceil(channels / tile.lanes) + math.ceil(outputs / tile.lanes)
    cycles = points * (
        channels * tile.cycles(tiles, outputs)
        + tiles * vectors * _TRANSFORM_CYCLES
        + channels * outputs * _FILTER_CYCLES
    )
    return cycles < kernel**2 * channels * tile.cycles(pixels, outputs)


def _filter_transform(kernel: int, flipped: bool = False) -> Tensor:
    """G g G' for flattened filters, as one matrix."""
    matrix = np.kron(*[transforms(kernel).filter] * 2)
    return Tensor.of((matrix[:, ::-1] if flipped else matrix).astype(FLOAT32))


def _convolve(
    machine: Machine, x: Tensor, w: Tensor, pad: tuple[int, ...], out: Shape, flipped: bool
) -> Tensor:
    outputs, channels, kernel, _ = constant_shape(w.shape)
    tile = Tile.choose(machine, outputs)
    packed = tile.packed(w.reshape((outputs, channels, kernel**2)), 0, (3, 0, 2, 1))
    u = _filter_transform(kernel, flipped) @ packed.reshape((kernel**2, -1))
    forward = WinogradForward(tile, kernel, pad, machine.tasks, outputs, out)
    return forward(images(x), arranged(u.reshape((-1, *packed.shape[1:]))))


def lower_forward(machine: Machine, op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    result = op(x, w).shape
    if not _pays(machine, op, x, w.shape[1], result):
        return None
    return _convolve(machine, x, w, constant_shape(op.window.pad), result[2:], flipped=False)


def lower_data_grad(machine: Machine, op: ConvDataGrad, dy: Tensor, w: Tensor) -> Tensor | None:
    if not _pays(machine, op, dy, w.shape[0], op(dy, w).shape):
        return None
    pad = constant_shape(tuple(w.shape[2] - 1 - pad for pad in op.window.pad))
    return _convolve(machine, dy, w.transpose((1, 0, 2, 3)), pad, op.size, flipped=True)


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    if not _pays(machine, op, x, x.shape[1], dy.shape):
        return None
    outputs, channels, kernel, _ = constant_shape(op(x, dy).shape)
    tile = Tile.choose(machine, outputs, min(channels, _BLOCK_CHANNELS))
    pad = constant_shape(op.window.pad)
    parts = WinogradFilterGrad(tile, kernel, pad, machine.tasks)(images(x), images(dy))
    dw = _filter_transform(kernel).T @ summed_parts(parts).reshape((-1, channels * outputs))
    return dw.reshape((kernel, kernel, channels, outputs)).transpose((3, 2, 0, 1))
