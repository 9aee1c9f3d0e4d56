"""Activations and dropout."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.random import drop


@layer("ReLU", bottoms=1, tops=1)
def relu(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.relu(x, ctx.proto.relu_param.negative_slope)


@layer("ELU", bottoms=1, tops=1)
def elu(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.elu(x, ctx.proto.elu_param.alpha)


@layer("Sigmoid", bottoms=1, tops=1)
def sigmoid(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.sigmoid(x)


@layer("TanH", bottoms=1, tops=1)
def tanh(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.tanh(x)


@layer("Softmax", bottoms=1, tops=1, softmax=True)
def softmax(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.softmax(x, ctx.proto.softmax_param.axis)


@layer("Dropout", bottoms=1, tops=1)
def dropout(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.dropout_param
    ratio = p.dropout_ratio
    if not p.scale_train:  # Faster R-CNN scales down in TEST, in place of up in TRAIN
        x = x * (1 - ratio)
    if not (ctx.training or p.sample_weights_test) or ratio == 0:
        return x
    if not 0 < ratio < 1:
        fix = "make it at least 0 and below 1"
        raise ctx.error(f"dropout_ratio is {ratio:g}", "dropout_param.dropout_ratio", fix)
    return drop(x, ratio, ctx.random_stream())


@layer("PReLU", bottoms=1, tops=1)
def prelu(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.prelu_param
    if x.ndim < 2:
        message = f"it needs a bottom with a batch and channels, but that has shape {x.shape}"
        raise ctx.error(message, "bottom", "reshape the bottom to 2 or more axes")
    shape = () if p.channel_shared else (x.shape[1],)
    return ops.prelu(x, ctx.add_blob(shape, p.filler if p.HasField("filler") else None, value=0.25))


@layer("BNLL", bottoms=1, tops=1)
def bnll(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.softplus(x)


@layer("Swish", bottoms=1, tops=1)
def swish(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.swish(x, ctx.proto.swish_param.beta)


@layer("Threshold", bottoms=1, tops=1, discontinuous=True)
def threshold(ctx: LayerContext, x: Tensor) -> Tensor:
    limit: float = ctx.proto.threshold_param.threshold
    return (x > limit).astype(x.dtype)


@layer("Clip", bottoms=1, tops=1)
def clip(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.clip_param
    if not (p.HasField("min") and p.HasField("max")):
        raise ctx.error("it has no limits", "clip_param", "set min and max in clip_param")
    if p.min > p.max:
        raise ctx.error(f"min {p.min:g} is above max {p.max:g}", "clip_param.min", "swap them")
    return ops.clip(x, p.min, p.max)
