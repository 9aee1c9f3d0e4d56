"""Fully connected layers, embeddings and bare weights."""

from __future__ import annotations

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.core.sizes import product
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.tensor import Tensor
from dragonlite.proto import Message


@layer("InnerProduct", bottoms=1, tops=1, optional_bias=True)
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


@layer("Embed", bottoms=1, tops=1, constants=[0])
def embed(ctx: LayerContext, words: Tensor) -> Tensor:
    p = ctx.proto.embed_param
    for name in ("num_output", "input_dim"):
        if not getattr(p, name):
            raise ctx.error(f"it has no {name}", f"embed_param.{name}", "make it 1 or more")
    table = ctx.add_blob((p.input_dim, p.num_output), p.weight_filler)
    fix = "number the words from 0, or raise input_dim"
    rows = CheckedIndices(p.input_dim, counted="words", fix=fix).whole_numbers(words)
    y = take_unchecked(table, rows, 0)
    return y + ctx.add_blob((p.num_output,), p.bias_filler) if p.bias_term else y


@layer("Parameter", bottoms=0, tops=1)
def parameter(ctx: LayerContext, filler: Message | None = None) -> Tensor:
    shape = tuple(ctx.proto.parameter_param.shape.dim)
    if any(dim < 0 for dim in shape):
        message = f"shape {shape} has a negative size"
        raise ctx.error(message, "parameter_param.shape", "give every size")
    return ctx.add_blob(shape, filler)
