"""The losses of SphereFace (wy1iu/sphereface) and of center loss (ydwen/caffe-face)."""

from __future__ import annotations

import math

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_positive, require_shape
from dragonlite.caffe.forks.gradients import passes_so_far, valued_as
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import product
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.gather import ScatterAdd, take_unchecked
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full
from dragonlite.ops.loss import picked, read_labels

# Keeps a vector of zeros from giving NaN.
_TINY = 1e-30


def rows_and_table(ctx: LayerContext, x: Tensor, block: str, filler: str) -> tuple[Tensor, Tensor]:
    """`x` flattened from the block's axis, and a parameter with a row for each output."""
    p = getattr(ctx.proto, block)
    require_positive(ctx, block, "num_output")
    axis = normalize_axis(p.axis, x.ndim)
    table = ctx.add_blob((p.num_output, product(x.shape[axis:])), getattr(p, filler))
    return x.reshape((product(x.shape[:axis]), table.shape[1])), table


def unit_rows(ctx: LayerContext, weight: Tensor, eps: float, axis: int = 1) -> Tensor:
    """The weights scaled to length 1, which they also become in training.

    As in the forks, the gradient is that of the scaled weights.
    """
    unit = valued_as(weight / ops.sqrt((weight * weight).sum(axis, keepdims=True) + eps), weight)
    if ctx.training:
        ctx.update(weight, ops.stop_gradient(unit))
    return unit


def _multiplied_angle(cosine: Tensor, factor: int) -> Tensor:
    """cos(factor * angle), turned over and lowered piece by piece so that it always falls."""
    before, chebyshev = full(1, cosine.shape, cosine.dtype), cosine
    for _ in range(factor - 1):
        before, chebyshev = chebyshev, 2 * cosine * chebyshev - before
    for piece in range(1, factor):
        chebyshev = ops.where(
            cosine < math.cos(piece * math.pi / factor), -chebyshev - 2, chebyshev
        )
    return chebyshev


@layer("MarginInnerProduct", bottoms=2, tops=(1, 2), constants=[1])
def margin_inner_product(ctx: LayerContext, x: Tensor, truth: Tensor) -> list[Tensor]:
    """SphereFace's inner product, with an angular margin for the true class.

    The second top is lambda, the weight of the plain product beside the one with the margin.
    """
    p = ctx.proto.margin_inner_product_param
    rows, weight = rows_and_table(ctx, x, "margin_inner_product_param", "weight_filler")
    unit = unit_rows(ctx, weight, _TINY)
    passes = passes_so_far(ctx) + (p.iteration + 1)
    mix = ops.maximum(p.base * ops.pow(1 + p.gamma * passes, -p.power), p.lambda_min)
    products = rows @ unit.T
    labels = read_labels(products, truth, 1, None)
    length = ops.sqrt((rows * rows).sum(1, keepdims=True) + _TINY)
    plain = picked(products, labels, 1)
    with_margin = length * _multiplied_angle(plain / length, p.type + 1)
    y = ops.where(labels.chosen, (with_margin + mix * plain) / (1 + mix), products)
    top = y.reshape((*x.shape[: normalize_axis(p.axis, x.ndim)], p.num_output))
    return [top, mix.reshape((1,))][: ctx.top_count]


@layer("CenterLoss", bottoms=2, tops=1, loss=True, constants=[1])
def center_loss(ctx: LayerContext, x: Tensor, truth: Tensor) -> Tensor:
    """Half the mean squared distance of each feature from its class's centre.

    As in the fork, a centre's diff is the mean of its distances, whatever the loss weight is.
    """
    rows, centres = rows_and_table(ctx, x, "center_loss_param", "center_filler")
    labels = require_shape(truth, rows.shape[:1], "the labels", "give one for each feature")
    labels = CheckedIndices(
        centres.shape[0], None, "label", "centres", "raise num_output"
    ).whole_numbers(labels)
    own = take_unchecked(centres, labels, 0)
    distances = rows - ops.stop_gradient(own)
    loss = (distances * distances).sum() / (2 * rows.shape[0])
    counts = ScatterAdd(0, centres.shape[0])(full(1, labels.shape, FLOAT32), labels)
    weight = [*ctx.proto.loss_weight, 1][0] or 1
    pulls = -distances / ((take_unchecked(counts, labels, 0) + 1) * weight)[:, None]
    return valued_as(loss, loss + (ops.stop_gradient(pulls) * own).sum())
