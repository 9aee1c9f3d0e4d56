"""The layers of MobileNet, ShuffleNet, SENet and waifu2x."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.catalog.window import window_setting
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_channels, require_positive
from dragonlite.core.sizes import constant_shape
from dragonlite.errors import blaming
from dragonlite.graph.primitives.views import Slice
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor


@layer("ConvolutionDepthwise", bottoms=1, tops=1)
@layer("DepthwiseConvolution", bottoms=1, tops=1)
def depthwise_convolution(ctx: LayerContext, x: Tensor) -> Tensor:
    """A convolution with one group for each channel, whatever `group` says."""
    require_channels(ctx, x)
    block, p, channels = "convolution_param", ctx.proto.convolution_param, x.shape[1]
    names = "kernel_size", "stride", "pad", "dilation"
    kernel, *window = (window_setting(ctx, block, name, x.ndim - 2) for name in names)
    if p.group > 1 and p.num_output % p.group:
        message = f"{p.num_output} outputs cannot be split into {p.group} groups"
        raise ctx.error(message, f"{block}.group", "make group divide num_output")
    stated, count = ("group", p.group) if p.group > 1 else ("num_output", p.num_output)
    if count:
        message = f"{stated} is {count}, but the bottom has {{}} channels"
        fix = "make group the number of channels, and num_output that or a multiple of it"
        require_equal(channels, count, message, channels, fix=fix)
    weight = ctx.add_blob((p.num_output or channels, 1, *kernel), p.weight_filler)
    (outputs,) = constant_shape(weight.shape[:1])
    bias = ctx.add_blob((outputs,), p.bias_filler) if p.bias_term else None
    stride, pad, dilation = window
    return ops.conv(x, weight, bias, stride, pad, dilation, count or outputs)


@layer("ReLU6", bottoms=1, tops=1)
def relu6(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.minimum(ops.relu(x, ctx.proto.relu_param.negative_slope), 6)


@layer("ShuffleChannel", bottoms=1, tops=1)
def shuffle_channel(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    require_positive(ctx, "shuffle_channel_param", "group")
    with blaming(ctx.origin("shuffle_channel_param.group")):
        return ops.channel_shuffle(x, ctx.proto.shuffle_channel_param.group)


@layer("Axpy", bottoms=3, tops=1)
def axpy(ctx: LayerContext, factor: Tensor, x: Tensor, y: Tensor) -> Tensor:
    require_channels(ctx, x)
    message = "its bottoms have shapes {}, {} and {}"
    shapes = factor.shape, x.shape, y.shape
    fix = "give a factor for each image and channel, then two bottoms of one shape"
    require_same_shape(x.shape, y.shape, message, *shapes, fix=fix)
    ones = (1,) * (factor.ndim - 2)
    require_same_shape(factor.shape, x.shape[:2] + ones, message, *shapes, fix=fix)
    return factor.reshape(x.shape[:2] + (1,) * (x.ndim - 2)) * x + y


@layer("CropCenter", bottoms=1, tops=1)
def crop_center(ctx: LayerContext, x: Tensor) -> Tensor:
    margins = tuple(ctx.proto.crop_center_param.crop_size)
    if len(margins) != x.ndim:
        message = f"it has {len(margins)} crop_size for a bottom with {x.ndim} axes"
        raise ctx.error(message, "crop_center_param.crop_size", "give one for each axis")
    shape = tuple(size - 2 * margin for size, margin in zip(x.shape, margins, strict=True))
    for size, margin in zip(shape, margins, strict=True):
        message = f"taking {margins} off both ends leaves nothing of shape {{}}"
        require_at_least(size, min(margin, 1), message, x.shape, fix="use a larger input")
    return Slice(margins, shape)(x)
