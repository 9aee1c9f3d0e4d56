"""Convolution, its transpose and Im2col, with any number of spatial axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dragonlite import ops
from dragonlite.caffe.catalog.window import window_setting
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.core.sizes import product
from dragonlite.errors import blaming
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor

_BLOCK = "convolution_param"


def _channel_axis(ctx: LayerContext, x: Tensor) -> int:
    if x.ndim < 2 and not ctx.proto.convolution_param.HasField("axis"):
        message = f"it needs a bottom with a batch and channels, but that has shape {x.shape}"
        raise ctx.error(message, "bottom", "give it images, which have 4 axes")
    with blaming(ctx.origin(f"{_BLOCK}.axis")):
        return normalize_axis(ctx.proto.convolution_param.axis, x.ndim)


def _window(ctx: LayerContext, rank: int) -> list[tuple[int, ...]]:
    names = "kernel_size", "stride", "pad", "dilation"
    return [window_setting(ctx, _BLOCK, name, rank) for name in names]


def _by_image(x: Tensor, axis: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to `x`, with all the axes before the channels merged into its batch."""
    y = function(x.reshape((product(x.shape[:axis]), *x.shape[axis:])))
    return y.reshape((*x.shape[:axis], *y.shape[1:]))


def _filtered(ctx: LayerContext, xs: Sequence[Tensor], transposed: bool) -> list[Tensor]:
    p = ctx.proto.convolution_param
    if len(xs) != ctx.top_count:
        raise ctx.error("it needs one top for each bottom", "top", "add or remove tops")
    axis = _channel_axis(ctx, xs[0])
    kernel, stride, pad, dilation = _window(ctx, xs[0].ndim - axis - 1)
    if not p.num_output:
        raise ctx.error("it has no outputs", _BLOCK, "set num_output")
    if not p.group or p.num_output % p.group:
        message = f"{p.num_output} outputs cannot be split into {p.group} groups"
        raise ctx.error(message, f"{_BLOCK}.group", "make group divide num_output")
    channels = xs[0].shape[axis]
    message = f"{{}} channels cannot be split into {p.group} groups"
    require_equal(
        channels // p.group * p.group, channels, message, channels, fix="make group divide them"
    )

    whole, grouped = (channels, p.num_output) if transposed else (p.num_output, channels)
    weight = ctx.add_blob((whole, grouped // p.group, *kernel), p.weight_filler)
    bias = ctx.add_blob((p.num_output,), p.bias_filler) if p.bias_term else None

    def convolve(x: Tensor) -> Tensor:
        operator = ops.conv_transpose if transposed else ops.conv
        return operator(x, weight, bias, stride, pad, dilation, p.group)

    return [_by_image(x, axis, convolve) for x in xs]


@layer("Convolution", bottoms=(1, None), tops=(1, None), optional_bias=True)
def convolution(ctx: LayerContext, *xs: Tensor) -> list[Tensor]:
    return _filtered(ctx, xs, transposed=False)


@layer("Deconvolution", bottoms=(1, None), tops=(1, None), optional_bias=True)
def deconvolution(ctx: LayerContext, *xs: Tensor) -> list[Tensor]:
    return _filtered(ctx, xs, transposed=True)


@layer("Im2col", bottoms=1, tops=1)
def im2col(ctx: LayerContext, x: Tensor) -> Tensor:
    axis = _channel_axis(ctx, x)
    window = _window(ctx, x.ndim - axis - 1)
    return _by_image(x, axis, lambda images: ops.im2col(images, *window))
