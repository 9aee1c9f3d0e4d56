"""Whether a convolution uses Winograd's algorithm, and with what tiles: a model of the cycles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dragonlite.backends.cpu.machine import Machine
from dragonlite.backends.cpu.tuned.conv import tiled_filters
from dragonlite.backends.cpu.tuned.factors import dot_for, narrowed
from dragonlite.backends.cpu.tuned.sums import summed_parts
from dragonlite.backends.cpu.tuned.tile import Tile
from dragonlite.backends.cpu.tuned.toom_cook import TILES
from dragonlite.backends.cpu.tuned.winograd import (
    BAND_TILES,
    WinogradFilterGrad,
    WinogradFilters,
    WinogradForward,
    tile_grid,
)
from dragonlite.compiler.constants import is_constant
from dragonlite.core.sizes import Dim, Shape, constant_shape, example, product
from dragonlite.graph.op import INTEGER_PRECISION
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad, ConvPass
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.functions import ROUNDER
from dragonlite.kernels.lowering import images
from dragonlite.ops.array import concat, split

# Measured, in the cycles of `Tile.cycles`, for one vector of one point: to transform an image's
# tile, to transform a filter, and to read a transformed filter from memory.
_IMAGE_CYCLES, _FILTER_CYCLES, _READ_CYCLES = 5, 3, 5
# What each point adds to all the work, since more planes fit less well in the cache.
_SPILL = 0.005
# A task of the filter gradient: its channels on either side, and its tiles at a time.
_BLOCK_CHANNELS, _BLOCK_TILES = 64, 36
# Groups become convolutions of their own, which costs copies, and kernels to compile.
_MOST_GROUPS, _SPLIT_COST = 4, 1.2
# Measured: the cost of a narrow dot's step beside the model of Winograd's, which is in float32. The
# direct kernel runs nearer to its model, unless each step takes two instructions.
_NARROW_DOT, _TWO_INSTRUCTIONS = 0.8, 1.4
# Transformed filters of more floats than this are never stored.
_MOST_STORED = 1 << 20


@dataclass(frozen=True, order=True)
class _Choice:
    cycles: float
    step: int
    #: Whether the transformed filters are stored, and not made by each task.
    stored: bool


def _gap(op: ConvPass) -> int:
    return constant_shape(op.window.dilation)[0]


def _tiles(op: ConvPass, result: Shape, step: int) -> Dim:
    return product(tile_grid(result, step, _gap(op)))


def _by_group(op: ConvPass, inputs: Sequence[tuple[Tensor, int]], axis: int) -> Tensor:
    """Each group as a convolution of its own. The inputs come with their axes of channels."""
    parts = zip(*(split(x, op.groups, along) for x, along in inputs), strict=True)
    return concat([replace(op, groups=1)(*each) for each in parts], axis)


def _choose(
    machine: Machine, op: ConvPass, x: Tensor, channels: Dim, result: Shape, w: Tensor | None
) -> _Choice | None:
    """The cheapest Winograd variant, or None if the direct kernel is faster at the typical sizes.

    `w` is None for the filters' gradient.
    """
    window, dot = op.window, dot_for(machine, op)
    if (
        op.precision == "exact"
        or (op.precision == INTEGER_PRECISION and (op.groups > 1 or not dot.adds_apart))
        or window.kernel not in ((3, 3), (5, 5))
        or (window.stride, window.dilation) != ((1, 1), (_gap(op),) * 2)
        or op.groups > _MOST_GROUPS
        or not tiled_filters(op, x, (result[1], channels))
    ):
        return None
    kernel, channels, outputs = constant_shape((window.kernel[0], channels, result[1] // op.groups))
    inward, outward = (math.ceil(count / machine.lanes) for count in (channels, outputs))

    def products(rows: Dim) -> float:
        return channels * Tile.choose(machine, outputs, rows).cycles(example(rows), outputs)

    choices = []
    for step in TILES[kernel]:
        points, tiles = (step + kernel - 1) ** 2, _tiles(op, result, step)
        common = products(tiles) + example(tiles) * (inward + outward) * _IMAGE_CYCLES
        common *= 1 + points * _SPILL
        filters = channels * outward
        remade = 2 if w is None else math.ceil(example(tiles) / BAND_TILES)
        choices.append(_Choice(points * (common + remade * filters * _FILTER_CYCLES), step, False))
        if w is not None and points * channels * outputs <= _MOST_STORED:
            once = _READ_CYCLES if is_constant(w) else _READ_CYCLES + _FILTER_CYCLES
            choices.append(_Choice(points * (common + filters * once), step, True))
    best = min(choices)
    direct = kernel**2 * products(result[0] * product(result[2:]))
    if dot.depth > 1:
        direct *= (_TWO_INSTRUCTIONS if dot.adds_apart else _NARROW_DOT) / dot.depth
    return best if best.cycles * (1 if op.groups == 1 else _SPLIT_COST) < direct else None


def _convolve(
    machine: Machine, op: ConvPass, choice: _Choice, x: Tensor, w: Tensor, out: Shape
) -> Tensor:
    """The Winograd kernels for a forward pass, or with flipped filters for the input's gradient."""
    outputs, channels, kernel, _ = constant_shape(w.shape)
    flipped, pad = isinstance(op, ConvDataGrad), constant_shape(op.window.pad)
    if flipped:
        pad = tuple((kernel - 1) * _gap(op) - side for side in pad)
    tiles = _tiles(op, (x.shape[0], outputs, *out), choice.step)
    tile = Tile.choose(machine, outputs, tiles)
    bands = math.ceil(example(tiles) / (tile.rows if choice.stored else BAND_TILES))
    tile = Tile.choose(machine, outputs, tiles, math.ceil(machine.threads / max(bands, 1)))
    filters = tile.packed(w.reshape((outputs, channels, kernel**2)), 0, (0, 2, 3, 1))
    filters = narrowed(op, filters) if op.precision == "bfloat16" else filters
    form = machine, tile, kernel, choice.step, _gap(op)
    if choice.stored:
        filters = WinogradFilters(*form, flipped)(filters)
    pending = None if choice.stored else flipped
    return WinogradForward(*form, pad, outputs, out, pending)(images(narrowed(op, x)), filters)


def lower_forward(machine: Machine, op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    result = op(x, w).shape
    if not (choice := _choose(machine, op, x, w.shape[1], result, w)):
        return None
    if op.groups > 1:
        return _by_group(op, [(x, 1), (w, 0)], 1)
    y = _convolve(machine, op, choice, x, w, result[2:])
    # Sums of levels are whole numbers, so rounding takes away an error that is under a half.
    return y + ROUNDER - ROUNDER if op.precision == INTEGER_PRECISION else y


def lower_data_grad(machine: Machine, op: ConvDataGrad, dy: Tensor, w: Tensor) -> Tensor | None:
    if not (choice := _choose(machine, op, dy, w.shape[0] // op.groups, op(dy, w).shape, w)):
        return None
    if op.groups > 1:
        return _by_group(op, [(dy, 1), (w, 0)], 1)
    return _convolve(machine, op, choice, dy, w.transpose((1, 0, 2, 3)), op.size)


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    if not (choice := _choose(machine, op, x, x.shape[1] // op.groups, dy.shape, None)):
        return None
    if op.groups > 1:
        return _by_group(op, [(x, 1), (dy, 1)], 0)
    outputs, channels, kernel, _ = constant_shape(op(x, dy).shape)
    each, tiles = min(channels, _BLOCK_CHANNELS), example(_tiles(op, dy.shape, choice.step))
    tile = Tile.choose(machine, outputs, each)
    tiles_each = 2 * _BLOCK_TILES if _BLOCK_TILES < tiles <= 2 * _BLOCK_TILES else _BLOCK_TILES
    # Panels in one task share the transform of the input, but leave fewer tasks.
    panels = math.ceil(outputs / tile.width)
    spare = panels * math.ceil(channels / each) * math.ceil(tiles / tiles_each) // machine.tasks
    panels_each = max(min(math.ceil(_BLOCK_CHANNELS / tile.width), panels, spare), 1)
    form = machine, tile, kernel, choice.step, _gap(op), constant_shape(op.window.pad)
    grad = WinogradFilterGrad(*form, each, panels_each, tiles_each)
    parts = grad(images(narrowed(op, x)), images(narrowed(op, dy)))
    return summed_parts(parts).transpose((3, 0, 1, 2))
