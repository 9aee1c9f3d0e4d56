"""Activations and dropout."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.layers.context import LayerContext
from dragonlite.caffe.layers.registry import layer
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


@layer("Softmax", bottoms=1, tops=1)
def softmax(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.softmax(x, ctx.proto.softmax_param.axis)


@layer("Dropout", bottoms=1, tops=1)
def dropout(ctx: LayerContext, x: Tensor) -> Tensor:
    ratio = ctx.proto.dropout_param.dropout_ratio
    if not ctx.training or ratio == 0:
        return x
    if not 0 < ratio < 1:
        fix = "make it at least 0 and below 1"
        raise ctx.error(f"dropout_ratio is {ratio:g}", "dropout_param.dropout_ratio", fix)
    return drop(x, ratio, ctx.random_stream())
