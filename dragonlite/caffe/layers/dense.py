"""Fully connected layers."""

from __future__ import annotations

from dragonlite.caffe.layers.context import LayerContext
from dragonlite.caffe.layers.registry import layer
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.sizes import product
from dragonlite.graph.tensor import Tensor


@layer("InnerProduct", bottoms=1, tops=1)
def inner_product(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.inner_product_param
    if not p.num_output:
        raise ctx.error("it has no outputs", "inner_product_param", "set num_output")
    axis = normalize_axis(p.axis, x.ndim)
    fan_in = product(x.shape[axis:])
    shape = (fan_in, p.num_output) if p.transpose else (p.num_output, fan_in)
    weight = ctx.add_blob(shape, p.weight_filler)
    weight = weight if p.transpose else weight.T
    y = x.reshape((product(x.shape[:axis]), weight.shape[0])) @ weight
    if p.bias_term:
        y = y + ctx.add_blob((p.num_output,), p.bias_filler)
    return y.reshape((*x.shape[:axis], p.num_output))
