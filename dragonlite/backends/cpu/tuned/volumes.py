"""Convolution in three or more dimensions, on the kernels for two.

The first spatial axis, the *depth*, joins the batch, and the window's taps along it join the
channels. With groups, each of those taps is a convolution of its own.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

from dragonlite.backends.cpu.machine import Machine
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Dim, constant_shape
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad, ConvPass
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.lowering import images
from dragonlite.ops.arithmetic import equal, where
from dragonlite.ops.array import along, arange, concat

# Each tap has a kernel that copies its slices.
_DEEPEST = 32


def _runs(op: ConvPass, x: Tensor) -> list[range] | None:
    """The taps along the depth for each convolution of lower rank; None if this does not apply."""
    (depth,) = constant_shape(op.window.kernel[:1])
    if op.window.rank < 3 or x.dtype != FLOAT32 or depth > _DEEPEST:
        return None
    return [range(depth)] if op.groups == 1 else [range(tap, tap + 1) for tap in range(depth)]


def _flatter(window: Window) -> Window:
    return Window(window.kernel[1:], window.stride[1:], window.pad[1:], window.dilation[1:])


def _as_batch(x: Tensor) -> Tensor:
    slices = x.transpose((0, 2, 1, *range(3, x.ndim)))
    return slices.reshape((x.shape[0] * x.shape[2], x.shape[1], *x.shape[3:]))


def _as_volumes(x: Tensor, batch: Dim, depth: Dim) -> Tensor:
    return x.reshape((batch, depth, *x.shape[1:])).transpose((0, 2, 1, *range(3, x.ndim + 1)))


def _slices(x: Tensor, places: Tensor, exists: Tensor | None = None) -> Tensor:
    """The slices of `x` at `places` along the depth; zeros where outside, or `exists` is false."""
    inside = (places >= 0) & (places < x.shape[2])
    inside = inside if exists is None else inside & exists
    return where(along(inside, 2, x.ndim), Gather(2)(x, along(places, 2, x.ndim)), 0)


def _shift(window: Window, tap: int) -> Dim:
    return tap * window.dilation[0] - window.pad[0]


def _seen(window: Window, x: Tensor, taps: range, depth: Dim) -> Tensor:
    """What these taps of `depth` windows see, as flatter images with channels (tap, c)."""
    x, starts = images(x), arange(depth) * window.stride[0]

    def under(tap: int) -> Tensor:
        shift = _shift(window, tap)
        same = (window.stride[0], shift, depth) == (1, 0, x.shape[2])
        return x if same else _slices(x, starts + shift)

    return _as_batch(concat(list(map(under, taps)), 1) if len(taps) > 1 else under(taps[0]))


def _filters(w: Tensor, taps: range) -> Tensor:
    by_tap = narrow(w, 2, taps.start, len(taps)).transpose((0, 2, 1, *range(3, w.ndim)))
    return by_tap.reshape((w.shape[0], len(taps) * w.shape[1], *w.shape[3:]))


def lower_forward(machine: Machine, op: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    if not (runs := _runs(op, x)):
        return None
    flat, depth = replace(op, window=_flatter(op.window)), op(x, w).shape[2]
    parts = (flat(_seen(op.window, x, taps, depth), _filters(w, taps)) for taps in runs)
    return _as_volumes(functools.reduce(operator.add, parts), x.shape[0], depth)


def lower_data_grad(machine: Machine, op: ConvDataGrad, dy: Tensor, w: Tensor) -> Tensor | None:
    if not (runs := _runs(op, dy)):
        return None
    window, channels, parts = op.window, w.shape[1] * op.groups, []
    flat = replace(op, window=_flatter(window), size=op.size[1:])
    for taps in runs:
        spread = flat(_as_batch(images(dy)), _filters(w, taps))
        spread = _as_volumes(spread, dy.shape[0], dy.shape[2])
        for number, tap in enumerate(taps):
            starts, stride = arange(op.size[0]) - _shift(window, tap), window.stride[0]
            own = narrow(spread, 1, number * channels, channels)
            parts.append(_slices(own, starts // stride, equal(starts % stride, 0)))
    return functools.reduce(operator.add, parts)


def lower_filter_grad(machine: Machine, op: ConvFilterGrad, x: Tensor, dy: Tensor) -> Tensor | None:
    if not (runs := _runs(op, x)):
        return None
    flat, (outputs, channels, _, *rest) = replace(op, window=_flatter(op.window)), op(x, dy).shape
    parts = [
        flat(_seen(op.window, x, taps, dy.shape[2]), _as_batch(images(dy))).reshape(
            (outputs, len(taps), channels, *rest)
        )
        for taps in runs
    ]
    return (concat(parts, 1) if parts[1:] else parts[0]).transpose((0, 2, 1, *range(3, x.ndim)))
