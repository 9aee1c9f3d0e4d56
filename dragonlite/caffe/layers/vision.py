"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.layers.context import LayerContext
from dragonlite.caffe.layers.registry import layer
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.pool import max_pool_with_index
from dragonlite.ops.window import per_axis
from dragonlite.proto import Message


def _setting(
    ctx: LayerContext, block: str, name: str, rank: int, default: int | None
) -> tuple[int, ...]:
    """A size for each spatial axis, from `name` or from its _h and _w fields."""
    p: Message = getattr(ctx.proto, block)
    stem = name.removesuffix("_size")
    pair = [f"{stem}_{axis}" for axis in "hw" if hasattr(p, f"{stem}_{axis}")]
    values = getattr(p, name)
    if not isinstance(values, Sequence) and not hasattr(values, "__len__"):
        values = [values] if p.HasField(name) else []
    if any(p.HasField(field) for field in pair):
        if values or rank != 2:
            message = f"{' and '.join(pair)} are for 2-d layers that do not set {name}"
            raise ctx.error(message, f"{block}.{pair[0]}", f"keep only {name}")
        values = [getattr(p, field) for field in pair]
    if not values and default is None:
        raise ctx.error(f"it has no {name}", block, f"set {name}, or {' and '.join(pair)}")
    return per_axis(list(values) or [default or 0], rank, name, least=0 if name == "pad" else 1)


def _require_images(ctx: LayerContext, x: Tensor) -> None:
    message = "it needs a bottom of (batch, channels, height, width), but that has shape {}"
    require_equal(x.ndim, 4, message, x.shape, fix="reshape the bottom to 4 axes")


@layer("Convolution", bottoms=(1, None), tops=(1, None))
def convolution(ctx: LayerContext, *xs: Tensor) -> list[Tensor]:
    block = "convolution_param"
    p = ctx.proto.convolution_param
    if len(xs) != ctx.top_count:
        raise ctx.error("it needs one top for each bottom", "top", "add or remove tops")
    _require_images(ctx, xs[0])
    if p.axis not in (1, -3):
        raise ctx.error(
            f"axis {p.axis} is not supported", f"{block}.axis", "reshape so that it is 1"
        )
    kernel = _setting(ctx, block, "kernel_size", 2, None)
    stride, pad, dilation = (
        _setting(ctx, block, name, 2, default)
        for name, default in (("stride", 1), ("pad", 0), ("dilation", 1))
    )
    if not p.num_output:
        raise ctx.error("it has no outputs", block, "set num_output")
    if not p.group or p.num_output % p.group:
        message = f"{p.num_output} outputs cannot be split into {p.group} groups"
        raise ctx.error(message, f"{block}.group", "make group divide num_output")
    channels = xs[0].shape[1]
    message = f"{{}} channels cannot be split into {p.group} groups"
    require_equal(
        channels // p.group * p.group, channels, message, channels, fix="make group divide them"
    )

    weight = ctx.add_blob((p.num_output, channels // p.group, *kernel), p.weight_filler)
    bias = ctx.add_blob((p.num_output,), p.bias_filler) if p.bias_term else None
    return [ops.conv2d(x, weight, bias, stride, pad, dilation, p.group) for x in xs]


@layer("Pooling", bottoms=1, tops=(1, 2))
def pooling(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    block = "pooling_param"
    p = ctx.proto.pooling_param
    _require_images(ctx, x)
    stride, pad = _setting(ctx, block, "stride", 2, 1), _setting(ctx, block, "pad", 2, 0)
    kernel = None if p.global_pooling else _setting(ctx, block, "kernel_size", 2, None)
    sized = any(p.HasField(name) for name in ("kernel_size", "kernel_h", "kernel_w"))
    if p.global_pooling and (sized or any(pad) or max(stride) > 1):
        message = "global pooling has no kernel size, padding or stride"
        raise ctx.error(message, f"{block}.global_pooling", "remove them, or global_pooling")
    window = kernel, stride, pad, p.round_mode == p.CEIL
    if p.pool == p.MAX:
        y, index = max_pool_with_index(x, *window)
        return [y, index.astype(x.dtype)][: ctx.top_count]
    if ctx.top_count > 1:
        raise ctx.error("only MAX pooling has a second top, its mask", "top", "remove that top")
    if p.pool != p.AVE:
        raise ctx.error("stochastic pooling is not supported", f"{block}.pool", "use MAX or AVE")
    return [ops.avg_pool(x, *window)]
