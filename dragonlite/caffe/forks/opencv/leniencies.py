"""Caffe's layers, with the settings, weights and bottoms that only OpenCV accepts for them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.catalog import (
    activation,
    arithmetic,
    convolution,
    dense,
    norm,
    pooling,
    shape,
)
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.forks import deeplab, mobile, rfcn
from dragonlite.caffe.forks.batch_norm import by_averages, scale_and_shift
from dragonlite.caffe.forks.checks import require_channels
from dragonlite.caffe.forks.nvidia.layers import has_scale_and_bias, scaled_batch_norm
from dragonlite.caffe.forks.opencv.importer import Imported, own_layer, reads, reads_alike
from dragonlite.caffe.forks.rcnn import regions
from dragonlite.caffe.forks.ssd import features
from dragonlite.core.sizes import constant_shape, product
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full
from dragonlite.proto import Message

for _plain in (
    activation.sigmoid,
    activation.tanh,
    activation.bnll,
    arithmetic.abs_val,
    mobile.axpy,
):
    reads_alike(_plain)
reads_alike(activation.relu, "relu_param")
reads_alike(activation.elu, "elu_param")
reads_alike(activation.swish)
reads_alike(activation.dropout, "dropout_param")
reads_alike(arithmetic.power, "power_param")
reads_alike(arithmetic.exp, "exp_param")
reads_alike(arithmetic.log)
reads_alike(shape.split)
reads_alike(shape.flatten, "flatten_param")
reads_alike(shape.crop, "crop_param")
reads_alike(features.permute, "permute_param")
reads_alike(mobile.shuffle_channel, "shuffle_channel_param")
reads_alike(deeplab.interp, "interp_param")
reads_alike(regions.roi_pooling, "roi_pooling_param")
reads_alike(rfcn.psroi_pooling, "psroi_pooling_param")

_SIDES = (("pad_t", "pad_b"), ("pad_l", "pad_r"))


def _choose_spellings(p: Message) -> None:
    """Keep one spelling of each window setting, as OpenCV chooses it.

    A pair such as `stride_h` and `stride_w` overrules `stride`, and half a pair is ignored.
    """
    for name in ("kernel_size", "stride", "pad"):
        pair = [f"{name.removesuffix('_size')}_{axis}" for axis in "hw"]
        stated = {field.name for field, _ in p.ListFields()}
        if stated.issuperset(pair):
            p.ClearField(name)
        elif name != "pad" or name in stated:  # to Caffe, a lone pad_h means that pad_w is 0
            for half in pair:
                p.ClearField(half)


def _overrule(ctx: LayerContext, p: Message, name: str, value: int) -> None:
    if getattr(p, name) != value:
        stated = f"{name} is {getattr(p, name)}, but the weights and the bottom make it {value}"
        warnings.warn(f"{ctx.origin('')}: {stated}; following them, as OpenCV does", stacklevel=2)
        setattr(p, name, value)


def _padded(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    """`x` with any padding that `convolution_param` cannot express, which is then cleared there."""
    p, extras = ctx.proto.convolution_param, layer.extras
    if "pads" not in layer.decided:
        pads = None
        if all(side in extras for pair in _SIDES for side in pair):
            pads = [[extras.get(side, 0) for side in pair] for pair in _SIDES]
        elif len(p.pad) == 4 == x.ndim:
            pads = [p.pad[0::2], p.pad[1::2]]
        layer.decided["pads"] = pads
        for name in ("pad", "pad_h", "pad_w") if pads else ():
            p.ClearField(name)
    return ops.pad(x, [(0, 0), (0, 0), *layer.decided["pads"]]) if layer.decided["pads"] else x


@reads(convolution.convolution, "convolution_param")
def _convolution(ctx: LayerContext, layer: Imported, *xs: Tensor) -> list[Tensor]:
    p, stored = ctx.proto.convolution_param, layer.stored
    if not layer.decided:
        _choose_spellings(p)
        if stored and len(stored[0]) == xs[0].ndim > 2 and p.axis == 1:
            (outputs, each), channels = stored[0][:2], constant_shape(xs[0].shape)[1]
            if each and channels % each == 0 and channels and outputs % (channels // each) == 0:
                _overrule(ctx, p, "num_output", outputs)
                _overrule(ctx, p, "group", channels // each)
        p.bias_term = len(stored) > 1 or p.bias_term
    return convolution.convolution(ctx, *(_padded(ctx, layer, x) for x in xs))


@reads(mobile.depthwise_convolution, "convolution_param", optional_bias=True)
def _depthwise_convolution(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    if not layer.stored or len(layer.stored[0]) != x.ndim:
        return mobile.depthwise_convolution(ctx, x)
    if not layer.decided and layer.stored[0][1:2] == (1,):  # the type itself says so
        p = ctx.proto.convolution_param
        p.num_output, p.group = layer.stored[0][0], constant_shape(x.shape)[1]
    return _convolution(ctx, layer, x)[0]


@reads(convolution.deconvolution, "convolution_param")
def _deconvolution(ctx: LayerContext, layer: Imported, *xs: Tensor) -> list[Tensor]:
    p, stored = ctx.proto.convolution_param, layer.stored
    _choose_spellings(p)
    if stored and len(stored[0]) > 2 and 0 < stored[0][1] <= p.num_output:
        _overrule(ctx, p, "group", p.num_output // stored[0][1])
    p.bias_term = len(stored) > 1 or p.bias_term
    return convolution.deconvolution(ctx, *xs)


@reads(dense.inner_product, "inner_product_param")
def _inner_product(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    y = dense.inner_product(ctx, x)
    if len(layer.stored) == 2 and not ctx.proto.inner_product_param.bias_term:
        ctx.add_blob(layer.stored[1])  # unlike a convolution's, this bias is ignored
    return y


@reads(pooling.pooling, "pooling_param")
def _pooling(ctx: LayerContext, layer: Imported, x: Tensor) -> list[Tensor]:
    p = ctx.proto.pooling_param
    _choose_spellings(p)
    tops = pooling.pooling(ctx, x)
    if not layer.extras.get("ave_pool_padded_area", True) and p.pool == p.AVE:
        return [tops[0] / pooling.pooling(ctx, full(1, x.shape, x.dtype))[0]]
    return tops


@reads(norm.batch_norm, "batch_norm_param")
@reads(scaled_batch_norm, "batch_norm_param")
def _batch_norm(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    p, count = ctx.proto.batch_norm_param, len(layer.stored)
    gain, shift = (
        layer.extras.get(name, False) or p.scale_bias for name in ("has_weight", "has_bias")
    )
    as_in_caffe = count == (5 if has_scale_and_bias(p) else 3) and gain == shift == p.scale_bias
    if as_in_caffe or count - gain - shift not in (2, 3) or (count == 3 and not (gain or shift)):
        if count == 3 and not p.scale_bias:  # NVIDIA's fillers, with BVLC's weights
            p.ClearField("scale_filler")
            p.ClearField("bias_filler")
        return scaled_batch_norm(ctx, x)
    require_channels(ctx, x)
    mean, variance = (ctx.add_blob(x.shape[1:2]) for _ in range(2))
    if count - gain - shift == 3:
        ctx.add_blob(layer.stored[2])  # BVLC's weight of the sums, which these have no use for
    scale = ctx.add_blob(mean.shape) if gain else full(1, mean.shape, x.dtype)
    bias = ctx.add_blob(mean.shape) if shift else full(0, mean.shape, x.dtype)
    return scale_and_shift(by_averages(x, mean, variance, p.eps), scale, bias)


def _spread(ctx: LayerContext, layer: Imported, values: Tensor, x: Tensor, axis: int) -> Tensor:
    """`values`, whatever their shape, along as many axes of `x` from `axis` as they fill."""
    if "axes" not in layer.decided:
        sizes, count = constant_shape(x.shape), math.prod(constant_shape(values.shape))
        start = normalize_axis(axis, x.ndim) if count != 1 else 0
        stops = (stop for stop in range(start, x.ndim + 1) if math.prod(sizes[start:stop]) == count)
        if (stop := next(stops, None)) is None:
            message = f"{count} values do not fit a bottom of shape {sizes}, from axis {axis}"
            raise ctx.error(message, fix="check the axis, the weights and the size of the input")
        layer.decided["axes"] = start, stop
    start, stop = layer.decided["axes"]
    return values.reshape(x.shape[start:stop] + (1,) * (x.ndim - stop))


def _stored(ctx: LayerContext, layer: Imported, index: int) -> Tensor:
    """A blob of weights, as a vector."""
    return ctx.add_blob((math.prod(layer.stored[index]),))


@reads(arithmetic.scale, "scale_param")
def _scale(ctx: LayerContext, layer: Imported, x: Tensor, factor: Tensor | None = None) -> Tensor:
    p, count = ctx.proto.scale_param, len(layer.stored)
    if factor is not None and not count:
        if "as in Caffe" not in layer.decided:
            along = x.shape[p.axis :][: factor.ndim]
            layer.decided["as in Caffe"] = along == factor.shape and not p.bias_term
        if not layer.decided["as in Caffe"]:
            values = _spread(ctx, layer, factor, x, p.axis)
            return x + values if p.bias_term else x * values
    if factor is not None or not count:
        return arithmetic.scale(ctx, x, factor)
    first = _spread(ctx, layer, _stored(ctx, layer, 0), x, p.axis)
    if count == 1:
        return x + first if p.bias_term else x * first
    return x * first + _spread(ctx, layer, _stored(ctx, layer, 1), x, p.axis)


@own_layer("Shift", bottoms=(1, 2))
def _shift(ctx: LayerContext, layer: Imported, x: Tensor, offset: Tensor | None = None) -> Tensor:
    if offset is None:
        offset = _stored(ctx, layer, 0) if layer.stored else ctx.add_blob(())
    return x + _spread(ctx, layer, offset, x, 0)


@reads(activation.prelu, "prelu_param")
def _prelu(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    if not layer.stored:
        return activation.prelu(ctx, x)
    return ops.where(x > 0, x, x * _spread(ctx, layer, _stored(ctx, layer, 0), x, 1))


@reads(features.normalize, "norm_param")
def _normalize(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    p, extras = ctx.proto.norm_param, layer.extras
    start = normalize_axis(extras.get("start_axis", 1), x.ndim)
    end = normalize_axis(extras.get("end_axis", -1 if p.across_spatial else start), x.ndim)
    axes, power = tuple(range(start, end + 1)), extras.get("p", 2.0)
    if not power > 0:
        raise extras.refusal("p", "make it positive")
    if power == 2:
        y = ops.l2_norm(x, axes, p.eps)
    else:
        y = x / ops.pow(ops.pow(ops.abs(x), power).sum(axes, keepdims=True) + p.eps, 1 / power)
    if layer.stored:
        return y * _spread(ctx, layer, _stored(ctx, layer, 0), x, start)
    return y


@reads(arithmetic.eltwise, "eltwise_param")
def _eltwise(ctx: LayerContext, layer: Imported, *xs: Tensor) -> Tensor:
    """Eltwise, which also broadcasts a bottom that has one value for each image and channel."""
    if "gates" not in layer.decided:
        gates = [product(x.shape[2:]) == 1 for x in xs]
        layer.decided["gates"] = [gate and not all(gates) for gate in gates]
    pairs = list(zip(xs, layer.decided["gates"], strict=True))
    whole = next(x for x, gate in pairs if not gate)

    def spread(gate: Tensor) -> Tensor:
        wanted = whole.shape[:2] + (1,) * (gate.ndim - 2)
        message = "its bottoms have different shapes, {} and {}"
        require_same_shape(gate.shape, wanted, message, whole.shape, gate.shape)
        return gate.reshape(whole.shape[:2] + (1,) * (whole.ndim - 2)).broadcast_to(whole.shape)

    return arithmetic.eltwise(ctx, *(spread(x) if gate else x for x, gate in pairs))


def _explicit_range(sizes: Sequence[int], start: int, stop: int, count: int) -> int:
    """The axis nearest to `start` from which the axes up to `stop` hold `count` elements."""
    firsts = [first for first in range(stop + 1) if math.prod(sizes[first:stop]) == count]
    return min(firsts, key=lambda first: abs(first - start), default=start)


@reads(shape.reshape, "reshape_param", "reshape_param.shape", bottoms=(1, 2))
def _reshape(ctx: LayerContext, layer: Imported, x: Tensor, like: Tensor | None = None) -> Tensor:
    """Reshape, in which a shape with no 0 or -1 replaces only the axes that it fills.

    So a net that states a batch of 1 also takes a larger one.
    """
    p = ctx.proto.reshape_param
    if like is not None:
        return x.reshape(like.shape)
    if not layer.decided and min(p.shape.dim, default=0) > 0 and p.axis >= 0:
        stop = x.ndim if p.num_axes == -1 else p.axis + p.num_axes
        p.axis = _explicit_range(constant_shape(x.shape), p.axis, stop, math.prod(p.shape.dim))
        p.num_axes = layer.decided["axes"] = stop - p.axis
    return shape.reshape(ctx, x)


@reads(shape.concat, "concat_param")
def _concat(ctx: LayerContext, layer: Imported, *xs: Tensor) -> Tensor:
    if ctx.proto.concat_param.HasField("axis"):
        ctx.proto.concat_param.ClearField("concat_dim")
    return shape.concat(ctx, *xs)


@reads(shape.slice_layer, "slice_param")
def _slice(ctx: LayerContext, layer: Imported, x: Tensor) -> list[Tensor]:
    """Slice, which may have fewer tops than parts. The last parts are then dropped."""
    p, count = ctx.proto.slice_param, ctx.top_count
    if p.HasField("axis"):
        p.ClearField("slice_dim")
    ctx.top_count = max(count, len(p.slice_point) + 1)
    return shape.slice_layer(ctx, x)[:count]


@reads(activation.softmax, "softmax_param")
def _softmax(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    if ctx.proto.type == "SoftMax" and not ctx.proto.softmax_param.HasField("axis"):
        ctx.proto.softmax_param.axis = -1
    if layer.extras.get("log_softmax", False):
        return ops.log_softmax(x, ctx.proto.softmax_param.axis)
    return activation.softmax(ctx, x)


@reads(mobile.relu6, "relu_param")
def _relu6(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    if "min_value" in layer.extras or "max_value" in layer.extras:
        return ops.clip(x, layer.extras.get("min_value", 0.0), layer.extras.get("max_value", 6.0))
    return mobile.relu6(ctx, x)


@reads(norm.lrn, "lrn_param")
def _lrn(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    p = ctx.proto.lrn_param
    if "bias" not in layer.extras and "norm_by_size" not in layer.extras:
        return norm.lrn(ctx, x)
    within = p.norm_region == p.WITHIN_CHANNEL
    terms = 1 if layer.extras.get("norm_by_size", True) else p.local_size ** (1 + within)
    return ops.lrn(x, p.local_size, p.alpha * terms, p.beta, layer.extras.get("bias", 1.0), within)


@reads(norm.mvn, "mvn_param")
def _mvn(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    return norm.mvn(ctx, x).reshape(x.shape)


@reads(shape.silence, tops=(0, None))
@own_layer("Identity", bottoms=(1, None), tops=(1, None))
def _identity(ctx: LayerContext, layer: Imported, *xs: Tensor) -> list[Tensor]:
    return [xs[index if index < len(xs) else 0] for index in range(len(ctx.proto.top))]
