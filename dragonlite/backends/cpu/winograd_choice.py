"""Whether a convolution uses Winograd's algorithm, and with what tiles: a model of the cycles."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dragonlite.backends.cpu.conv import summed_parts, tiled_filters
from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tile import Tile
from dragonlite.backends.cpu.toom_cook import TILES
from dragonlite.backends.cpu.winograd import (
    BAND_TILES,
    BLOCK_CHANNELS,
    WinogradFilterGrad,
    WinogradFilters,
    WinogradForward,
)
from dragonlite.compiler.steady import is_steady
from dragonlite.graph.sizes import Dim, Shape, ceil_div, constant_shape, example, product
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.lowering import images
from dragonlite.ops.convolution import Conv, ConvDataGrad, ConvFilterGrad, ConvPass

# Measured, in the cycles of `Tile.cycles`, for one vector of one point: to transform an image's
# tile, to transform a filter, and to read a transformed filter from memory.
_IMAGE_CYCLES, _FILTER_CYCLES, _READ_CYCLES = 2.5, 1.5, 2.5
# What each point adds to all the work, since more planes fit less well in the cache.
_SPILL = 0.005
# Transformed filters of more floats than this are never stored.
_MOST_STORED = 1 << 20


@dataclass(frozen=True, order=True)
class _Choice:
    cycles: float
    step: int
    #: Whether the transformed filters are stored, and not made by each task.
    stored: bool


def _tiles(result: Shape, step: int) -> Dim:
    return result[0] * product(ceil_div(size, step) for size in result[2:])


def _choose(
    machine: Machine, op: ConvPass, x: Tensor, channels: Dim, result: Shape, w: Tensor | None
) -> _Choice | None:
    """None if the direct kernel is faster at the first sizes. The filter gradient has no `w`."""
    window = op.window
    if (
        window.kernel not in ((3, 3), (5, 5))
        or (op.groups, window.stride, window.dilation) != (1, (1, 1), (1, 1))
        or not tiled_filters(op, x, (result[1], channels))
    ):
        return None
    kernel, channels, outputs = constant_shape((window.kernel[0], channels, result[1]))
    inward, outward = (math.ceil(count / machine.lanes) for count in (channels, outputs))

    def products(rows: Dim) -> float:
        return channels * Tile.choose(machine, outputs, rows).cycles(example(rows), outputs)

    choices = []
    for step in TILES[kernel]:
        points, tiles = (step + kernel - 1) ** 2, _tiles(result, step)
        common = products(tiles) + example(tiles) * (inward + outward) * _IMAGE_CYCLES
        common *= 1 + points * _SPILL
        filters = channels * outward
        remade = 2 if w is None else math.ceil(example(tiles) / BAND_TILES)
        choices.append(_Choice(points * (common + remade * filters * _FILTER_CYCLES), step, False))
        if w is not None and points * channels * outputs <= _MOST_STORED:
            once = _READ_CYCLES if is_steady(w) else _READ_CYCLES + _FILTER_CYCLES
            choices.append(_Choice(points * (common + filters * once), step, True))
    best = min(choices)
    return best if best.cycles < kernel**2 * products(_tiles(result, 1)) else None


def _convolve(
    machine: Machine, choice: _Choice, x: Tensor, w: Tensor, pad: Shape, out: Shape, flipped: bool
) -> Tensor:
    outputs, channels, kernel, _ = constant_shape(w.shape)
    tile = Tile.choose(machine, outputs, _tiles((x.shape[0], outputs, *out), choice.step))
    filters = tile.packed(w.reshape((outputs, channels, kernel**2)), 0, (0, 2, 3, 1))
    form = machine, tile, kernel, choice.step
    if choice.stored:
        filters = WinogradFilters(*form, flipped)(filters)
    pending = None if choice.stored else flipped
    return WinogradForward(*form, constant_shape(pad), outputs, out, pending)(images(x), filters)


def lower_forward(machine: Machine, op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    result = op(x, w).shape
    if not (choice := _choose(machine, op, x, w.shape[1], result, w)):
        return None
    return _convolve(machine, choice, x, w, op.window.pad, result[2:], flipped=False)


def lower_data_grad(machine: Machine, op: ConvDataGrad, dy: Tensor, w: Tensor) -> Tensor | None:
    if not (choice := _choose(machine, op, dy, w.shape[0], op(dy, w).shape, w)):
        return None
    pad = tuple(w.shape[2] - 1 - pad for pad in op.window.pad)
    return _convolve(machine, choice, dy, w.transpose((1, 0, 2, 3)), pad, op.size, flipped=True)


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    if not (choice := _choose(machine, op, x, x.shape[1], dy.shape, None)):
        return None
    outputs, channels, kernel, _ = constant_shape(op(x, dy).shape)
    tile = Tile.choose(machine, outputs, min(channels, BLOCK_CHANNELS))
    grad = WinogradFilterGrad(machine, tile, kernel, choice.step, constant_shape(op.window.pad))
    return summed_parts(grad(images(x), images(dy))).transpose((3, 0, 1, 2))
