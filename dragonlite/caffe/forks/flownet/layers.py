"""FlowNet's layers that compare, warp and resize images."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.arithmetic import eltwise
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import (
    require_channels,
    require_choice,
    require_images,
    require_positive,
)
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import Dim, Shape, constant_shape, larger, replaced, round_up
from dragonlite.errors import NetError
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.views import Slice, narrow
from dragonlite.graph.requirements import require_at_least, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import sqrt_flat_at_zero
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.sampling import bilinear_at, cubic_share


def correlated(
    a: Tensor,
    b: Tensor,
    pad: int,
    kernel: int,
    reach: int,
    stride: int,
    step: int,
    subtracts: bool = False,
) -> Tensor:
    """For each displacement, a channel with the mean product of a patch of `a` and one of `b`."""
    require_same_shape(a.shape, b.shape, "its bottoms have shapes {} and {}", a.shape, b.shape)
    if kernel % 2 == 0 or min(kernel, stride, step, reach + 1, pad + 1) < 1:
        fix = "give an odd kernel_size, strides from 1, and a pad and max_displacement from 0"
        raise NetError("its sizes are out of range", fix=fix)
    a, b = (ops.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) for x in (a, b))
    inner = [size - 2 * reach for size in a.shape[2:]]
    for size in inner:
        require_at_least(size, kernel, "no patch fits in shape {}", a.shape, fix="raise pad")
    centre = ops.expand_dims(Slice((0, 0, reach, reach), (*a.shape[:2], *inner))(a), 3)
    starts = range(reach % step, 2 * reach + 1, step)
    # Gathering the columns for all displacements at once keeps the graph small.
    columns = along(arange(len(starts)) * step + starts[0], 0, 2) + arange(inner[1])
    rows = []
    for top in starts:
        moved = take_unchecked(narrow(b, 2, top, inner[0]), columns, 3)
        compared = ops.abs(centre - moved) if subtracts else moved * centre
        rows.append(compared.mean(1).transpose((0, 2, 1, 3)))
    return ops.avg_pool(ops.concat(rows, 1), kernel, stride, ceil_mode=False)


@layer("Correlation", bottoms=2, tops=1)
def correlation(ctx: LayerContext, a: Tensor, b: Tensor) -> Tensor:
    require_images(ctx, a, b)
    p = ctx.proto.correlation_param
    return correlated(
        a,
        b,
        p.pad,
        p.kernel_size,
        p.max_displacement,
        p.stride_1,
        p.stride_2,
        p.correlation_type == p.SUBTRACT,
    )


def pixel_grid(height: Dim, width: Dim) -> tuple[Tensor, Tensor]:
    """Each pixel's column and row, to broadcast against (images, height, width)."""
    return along(arange(width).astype(FLOAT32), 2, 3), along(arange(height).astype(FLOAT32), 1, 3)


def require_flow(flow: Tensor, image: Tensor) -> None:
    wanted = replaced(image.shape, 1, 2)
    require_same_shape(flow.shape, wanted, "the flow has shape {}, not {}", flow.shape, wanted)


def warped(image: Tensor, flow: Tensor, fill: float = 0) -> Tensor:
    """`image` sampled bilinearly where `flow` points, with `fill` where that is outside it."""
    require_flow(flow, image)
    places, inside = [], []
    for axis, grid in enumerate(pixel_grid(*image.shape[2:])):
        place, size = flow[:, axis] + grid, full(image.shape[3 - axis], (), FLOAT32)
        inside.append((place >= 0) & (place < size))
        places.append(ops.minimum(place, size - 1))
    return ops.where(
        (inside[0] & inside[1])[:, None], bilinear_at(image, places[0], places[1]), fill
    )


@layer("FlowWarp", bottoms=2, tops=1)
def flow_warp(ctx: LayerContext, image: Tensor, flow: Tensor) -> Tensor:
    require_images(ctx, image, flow)
    p = ctx.proto.flow_warp_param
    return warped(image, flow, 0 if p.fill_value == p.ZERO else math.nan)


@layer("ChannelNorm", bottoms=1, tops=1)
def channel_norm(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    return sqrt_flat_at_zero((x * x).sum(1, keepdims=True))


def _size_for(ctx: LayerContext, like: Tensor | None, block: str, *names: str) -> Shape:
    if like is not None:
        require_images(ctx, like)
        return like.shape[2:]
    require_positive(ctx, block, *names)
    return tuple(getattr(getattr(ctx.proto, block), name) for name in names)


def _filtered(x: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Images, with their rows and columns mixed by two matrices of (new size, old size)."""
    batch, channels, height, width = x.shape
    rows = x.reshape((batch * channels * height, width)) @ across.T
    columns = (
        rows.reshape((batch * channels, height, -1)).transpose((0, 2, 1)).reshape((-1, height))
    )
    return (
        (columns @ down.T)
        .reshape((batch, channels, across.shape[0], down.shape[0]))
        .transpose((0, 1, 3, 2))
    )


def _distances(centres: Tensor, size: Dim) -> Tensor:
    return ops.abs(centres[:, None] - arange(size).astype(FLOAT32))


@layer("Downsample", bottoms=(1, 2), tops=1, constants=[1])
def downsample(ctx: LayerContext, x: Tensor, like: Tensor | None = None) -> Tensor:
    """A weighted mean around each new pixel, which leaves out NaNs.

    The result is NaN where NaNs have over a third of the weight.
    """
    require_images(ctx, x)
    size, matrices = _size_for(ctx, like, "downsample_param", "top_height", "top_width"), []
    for old, new in zip(x.shape[2:], size, strict=True):
        step = full(larger(old - 1, 1), (), FLOAT32) / larger(new - 1, 1)
        matrices.append(ops.relu(1 - _distances(arange(new).astype(FLOAT32) * step, old) / step))
    known = ops.equal(x, x)
    total, weight = (
        _filtered(y, *matrices) for y in (ops.where(known, x, 0), known.astype(FLOAT32))
    )
    unknown = matrices[0].sum(1)[:, None] * matrices[1].sum(1) - weight
    return ops.where(unknown > weight / 2, math.nan, total / ops.maximum(weight, 1e-12))


@layer("Resample", bottoms=(1, 2), tops=1, constants=[1])
def resample(ctx: LayerContext, x: Tensor, like: Tensor | None = None) -> Tensor:
    """Resized images. As in the fork, each axis is shifted by half the step of the other."""
    require_images(ctx, x)
    p, size = ctx.proto.resample_param, _size_for(ctx, like, "resample_param", "height", "width")
    require_choice(ctx, "resample_param", "type", p.NEAREST, p.LINEAR, p.CUBIC)
    steps = [full(old, (), FLOAT32) / new for old, new in zip(x.shape[2:], size, strict=True)]
    centres = [
        arange(size[i]).astype(FLOAT32) * steps[i] + steps[1 - i] / 2 - 0.5 for i in range(2)
    ]
    if p.type == p.NEAREST:
        rows, columns = (ops.floor(places + 0.5).astype(INT64) for places in centres)
        return take_unchecked(take_unchecked(x, rows, 2), columns, 3)
    matrices, smooths = [], ((steps[0] > 1) | (steps[1] > 1)) & p.antialias
    for places, old, step in zip(centres, x.shape[2:], steps, strict=True):
        far = _distances(places, old) / ops.where(smooths, step, 1)
        weights = ops.relu(1 - far) if p.type == p.LINEAR else cubic_share(far, -0.5)
        total = weights.sum(1, keepdims=True)
        matrices.append(weights / ops.where(ops.equal(total, 0), 1, total))
    return _filtered(x, *matrices)


def accumulated(xs: Sequence[Tensor], size: Shape) -> Tensor:
    return ops.concat([ops.resize_bilinear(x, size, align_corners=True) for x in xs], 1)


def largest_size(xs: Sequence[Tensor]) -> Shape:
    return tuple(functools.reduce(larger, (x.shape[axis] for x in xs)) for axis in (2, 3))


@layer("Accum", bottoms=(1, None), tops=1)
def accum(ctx: LayerContext, *xs: Tensor) -> Tensor:
    require_images(ctx, *xs)
    p, size = ctx.proto.accum_param, largest_size(xs)
    if p.have_reference and xs[1:]:
        return accumulated(xs[:-1], xs[-1].shape[2:])
    stated: Shape = p.top_height, p.top_width
    if p.size_divisible_by:
        stated = tuple(round_up(side, p.size_divisible_by) for side in size)
    grows = ctx.constant(
        lambda: np.greater(constant_shape(stated), constant_shape(size)).astype(np.int64)
    )
    return accumulated(xs, stated if grows.get_value().all() else size)


@layer("Eltwise", bottoms=(1, None), tops=1)
def scaling_eltwise(ctx: LayerContext, *xs: Tensor) -> Tensor:
    return eltwise(ctx, *xs)
