"""happynear's Caffe (happynear/caffe-windows), with which NormFace and AM-Softmax were trained."""

from __future__ import annotations

import math

from dragonlite import ops
from dragonlite.caffe.catalog.dense import inner_product
from dragonlite.caffe.catalog.loss import as_rows
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import (
    require_channels,
    require_choice,
    require_images,
    require_shape,
)
from dragonlite.caffe.forks.faces import rows_and_table, unit_rows
from dragonlite.caffe.forks.gradients import passes_so_far, valued_as
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import product, replaced
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full
from dragonlite.ops.loss import read_labels
from dragonlite.ops.random import uniform

_EPS = 1e-6


@layer("Normalize", bottoms=1, tops=(1, 2))
def normalize(ctx: LayerContext, x: Tensor) -> list[Tensor]:
    """Divides each pixel by its norm across the channels, which is the second top."""
    p = ctx.proto.normalize_param
    require_choice(ctx, "normalize_param", "normalize_type", "L2", "L1")
    require_choice(ctx, "normalize_param", "fix_gradient", False)
    x = x.reshape(x.shape + (1,) * (4 - x.ndim))
    total = (x * x if p.normalize_type == "L2" else ops.abs(x)).sum(1, keepdims=True) + _EPS
    norm = ops.sqrt(total) if p.normalize_type == "L2" else total
    return [x / norm, norm if p.bp_norm else ops.stop_gradient(norm)][: ctx.top_count]


@layer("InnerProduct", bottoms=(1, 3), tops=1, optional_bias=True)
def normalized_inner_product(ctx: LayerContext, x: Tensor, *given: Tensor) -> Tensor:
    """InnerProduct whose weights may be normalised to length 1.

    A second bottom gives the weights, which are then not normalised, and a third the bias.
    """
    p = ctx.proto.inner_product_param
    if given:
        axis, count = normalize_axis(p.axis, x.ndim), given[0].shape[0]
        rows = x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))
        shape = (rows.shape[1], count) if p.transpose else (count, rows.shape[1])
        weight = require_shape(given[0], shape, "the weights", "give a row for each output")
        y = rows @ (weight if p.transpose else weight.T)
        if p.bias_term:
            bias = given[1] if given[1:] else ctx.add_blob((count,), p.bias_filler)
            y = y + require_shape(bias, (count,), "the biases", "give one for each output")
        return y.reshape((*x.shape[:axis], count))

    def prepared(index: int, blob: Tensor) -> Tensor:
        scales = p.normalize and index == 0
        return unit_rows(ctx, blob, _EPS, int(not p.transpose)) if scales else blob

    return inner_product(ctx.preparing(prepared), x)


@layer("InnerDistance", bottoms=1, tops=1)
def inner_distance(ctx: LayerContext, x: Tensor) -> Tensor:
    block, p = "inner_distance_param", ctx.proto.inner_distance_param
    require_choice(ctx, block, "distance_type", "L2", "L1")
    rows, points = rows_and_table(ctx, x, block, "weight_filler")
    gaps = rows[:, None] - (unit_rows(ctx, points, _EPS) if p.normalize else points)
    distances = (gaps * gaps if p.distance_type == "L2" else ops.abs(gaps)).sum(2)
    return distances.reshape((*x.shape[: normalize_axis(p.axis, x.ndim)], p.num_output))


@layer("Flip", bottoms=1, tops=1)
def flip(ctx: LayerContext, x: Tensor) -> Tensor:
    require_images(ctx, x)
    p = ctx.proto.flip_param
    return x[:, :, :: -1 if p.flip_height else 1, :: -1 if p.flip_width else 1]


@layer("Insanity", bottoms=1, tops=1)
def insanity(ctx: LayerContext, x: Tensor) -> Tensor:
    low, high = ctx.proto.insanity_param.lb, ctx.proto.insanity_param.ub
    if not 0 < low * high < math.inf:
        raise ctx.error(
            f"lb is {low:g} and ub {high:g}", "insanity_param", "keep 0 out of that range"
        )
    if ctx.training:
        return ops.where(x > 0, x, x / (uniform(ctx.random_stream(), x.shape) * (high - low) + low))
    return ops.relu(x, math.log(high / low) / (high - low) if high != low else 1 / low)


@layer("ChannelScale", bottoms=2, tops=1)
def channel_scale(ctx: LayerContext, x: Tensor, factors: Tensor) -> Tensor:
    require_channels(ctx, x)
    p, fix = ctx.proto.channel_scale_param, "give one for each image and pixel"
    factors = require_shape(factors, replaced(x.shape, 1, 1), "the factors", fix)
    fixed_x, fixed_factors = ops.stop_gradient(x), ops.stop_gradient(factors)
    surrogate = x * fixed_factors if p.do_backward_feature else x
    if p.do_backward_scale:
        surrogate = surrogate + fixed_x * factors
    return valued_as(x * factors if p.do_forward else x, surrogate)


@layer("LabelSpecificAdd", bottoms=2, tops=(1, 2), constants=[1])
def label_specific_add(ctx: LayerContext, x: Tensor, truth: Tensor) -> list[Tensor]:
    """Adds `bias` to the true class's score in training, unless that would make it negative."""
    p, rows = ctx.proto.label_specific_add_param, as_rows(x)
    bias = full(p.bias, (), FLOAT32)
    if ctx.training:
        if p.HasField("bias_base"):
            growth = ops.pow(1 + p.bias_gamma * (passes_so_far(ctx) + p.iteration), p.bias_power)
            bias = ops.minimum(ops.maximum(p.bias_base + growth - 1, p.bias_min), p.bias_max)
        chosen = read_labels(rows, truth, 1, None).chosen
        rows = ops.where(chosen & (rows > -bias), rows + bias, rows)
    return [rows.reshape(x.shape), bias.reshape((1,))][: ctx.top_count]
