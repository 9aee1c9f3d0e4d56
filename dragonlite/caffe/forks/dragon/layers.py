"""Dragon's arithmetic, normalisation and resizing layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.batch_norm import by_averages, by_batch, filler_of, scale_and_shift
from dragonlite.caffe.forks.checks import given, require_channels, require_images, require_positive
from dragonlite.caffe.forks.ssd.features import normalized_and_scaled
from dragonlite.core.dtypes import INT64
from dragonlite.errors import blaming
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.drop import drop_blocks

_FLOATS = ("float16", "float32", "float64")
_INTEGERS = ("int8", "uint8", "int32", "int64")


@layer("Add", bottoms=2, tops=1)
def add(ctx: LayerContext, a: Tensor, b: Tensor) -> Tensor:
    """The sum of two bottoms, with broadcasting.

    A symbolic size never broadcasts, so the axes that do are those that did at the first build.
    """
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    first = ctx.constant(lambda: np.array([a.shape, b.shape], np.int64)).get_value()
    if first.shape[1] == rank:
        spread = (first == 1) & (first[::-1] != 1)
        a, b = (
            x.reshape([1 if one else size for one, size in zip(ones, x.shape, strict=True)])
            for x, ones in zip((a, b), spread, strict=True)
        )
    return a + b


@layer("SELU", bottoms=1, tops=1)
def selu(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.selu(x)


@layer("StopGradient", bottoms=1, tops=1)
def stop_gradient(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.stop_gradient(x)


@layer("ExpandDims", bottoms=1, tops=1)
def expand_dims(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.expand_dims(x, ctx.proto.expand_dims_param.axis)


@layer("Cast", bottoms=1, tops=1)
def cast(ctx: LayerContext, x: Tensor) -> Tensor:
    """`x` converted to `dtype` and back to float32, which is the only type that a blob has."""
    name = ctx.proto.cast_param.dtype.lower()
    if name in _FLOATS:
        return x
    if name not in (*_INTEGERS, "bool"):
        fix = f"use one of {', '.join((*_FLOATS, *_INTEGERS))} or bool"
        raise ctx.error(f"dtype is {name!r}", "cast_param.dtype", fix)
    return (ops.not_equal(x, 0) if name == "bool" else x.astype(INT64)).astype(x.dtype)


@layer("DropBlock", bottoms=1, tops=1)
def drop_block(ctx: LayerContext, x: Tensor) -> Tensor:
    block, p = "drop_block_param", ctx.proto.drop_block_param
    require_positive(ctx, block, "block_size", "keep_prob", "alpha")
    if p.keep_prob > 1:
        raise ctx.error(f"keep_prob is {p.keep_prob:g}", f"{block}.keep_prob", "use at most 1")
    if not ctx.training:
        return x
    ratio = 1 - p.keep_prob
    if p.decrement > 0:  # the share that is dropped grows from nothing
        earlier = ctx.carried((1,))
        ratio = ops.minimum(earlier + p.decrement, ratio)
        ctx.update(earlier, ratio)
    return drop_blocks(x, ratio * p.alpha, p.block_size, ctx.random_stream())


@layer("BN", bottoms=1, tops=1, batch_norm=True, gains_only=True)
def bn(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    p, affine, shape = ctx.proto.batch_norm_param, ctx.proto.scale_param, (x.shape[1],)
    mean, variance = (ctx.add_blob(shape, gradient=False) for _ in range(2))
    scale = ctx.add_blob(shape, filler_of(affine, "filler"), value=1)
    shift = ctx.add_blob(shape, affine.bias_filler)
    if ctx.uses_stored_statistics(p.use_global_stats if p.HasField("use_global_stats") else None):
        return scale_and_shift(by_averages(x, mean, variance, p.eps), scale, shift)
    y = by_batch(ctx, x, mean, variance, p.eps, p.moving_average_fraction)
    return scale_and_shift(y, scale, shift)


@layer("Normalize", bottoms=1, tops=1)
def normalize(ctx: LayerContext, x: Tensor) -> Tensor:
    return normalized_and_scaled(ctx, x, ctx.proto.normalize_param)


def _by_groups(ctx: LayerContext, x: Tensor, learned: bool) -> Tensor:
    require_channels(ctx, x)
    require_positive(ctx, "group_norm_param", "group")
    p, affine, shape = ctx.proto.group_norm_param, ctx.proto.scale_param, (x.shape[1],)
    gain = ctx.add_blob(shape, filler_of(affine, "filler"), value=1, gradient=learned)
    bias = ctx.add_blob(shape, affine.bias_filler, gradient=learned)
    with blaming(ctx.origin("group_norm_param.group")):
        return ops.group_norm(x, p.group, gain, bias, p.eps)


@layer("GroupNorm", bottoms=1, tops=1, gains_only=True)
def group_norm(ctx: LayerContext, x: Tensor) -> Tensor:
    """Group normalisation, whose gain and bias are stored but not learned.

    A Scale layer follows it to do that.
    """
    return _by_groups(ctx, x, learned=False)


@layer("GN", bottoms=1, tops=1)
def group_norm_and_scale(ctx: LayerContext, x: Tensor) -> Tensor:
    return _by_groups(ctx, x, learned=True)


def _resized(
    ctx: LayerContext, x: Tensor, like: Tensor | None, resize: Callable[..., Tensor]
) -> Tensor:
    block, p = "resize_param", ctx.proto.resize_param
    require_images(ctx, x)
    if p.HasField("shape"):
        if len(p.shape.dim) != 2:
            message = f"shape has {len(p.shape.dim)} sizes"
            raise ctx.error(message, f"{block}.shape", "give a height and a width")
        return resize(x, tuple(p.shape.dim))
    if like is not None:
        require_images(ctx, like)
        return resize(x, like.shape[2:])
    if not given(ctx, block, "fy", "fx"):
        fix = "set shape, or fy and fx, or add a second bottom of that size"
        raise ctx.error("it has no size for its top", block, fix)
    require_positive(ctx, block, "fy", "fx")
    return resize(x, None, (p.fy, p.fx))


@layer("NNResize", bottoms=(1, 2), tops=1, constants=[1])
def nearest_resize(ctx: LayerContext, x: Tensor, like: Tensor | None = None) -> Tensor:
    return _resized(ctx, x, like, ops.resize_nearest)


@layer("BilinearResize", bottoms=(1, 2), tops=1, constants=[1])
def bilinear_resize(ctx: LayerContext, x: Tensor, like: Tensor | None = None) -> Tensor:
    return _resized(ctx, x, like, partial(ops.resize_bilinear, half_pixel=False))
