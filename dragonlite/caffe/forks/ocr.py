"""caffe_ocr (senlinuc/caffe_ocr): DenseNet's block as one layer, and CTC."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import HostFunction, LayerOp
from dragonlite.caffe.engine.registry import LayerType, layer
from dragonlite.caffe.forks.batch_norm import by_averages, other_axes, scale_and_shift
from dragonlite.caffe.forks.checks import require_images, require_positive, require_shape
from dragonlite.caffe.forks.sequences import (
    as_scores,
    by_steps,
    decoded_top,
    durations,
    mean_loss,
    without_blanks,
)
from dragonlite.caffe.formats.layer_spec import LayerSpec
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, constant_shape
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import arange, full
from dragonlite.ops.ctc import greedy_labels
from dragonlite.ops.norm import standardize
from dragonlite.ops.random import drop, substream

_EPS = 1e-5
# In a block with bottlenecks, each has so many times `growthRate` channels.
_BOTTLENECK = 4


class _Unit(NamedTuple):
    """A normalisation, a ReLU and a convolution."""

    filters: Tensor
    gain: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor


def _declared(
    ctx: LayerContext, filters: Sequence[Shape], channels: Sequence[Dim]
) -> list[list[Tensor]]:
    """The five kinds of blob, in the fork's order: one of each kind for each transition."""
    p, shapes = ctx.proto.denseblock_param, [(1, count, 1, 1) for count in channels]
    return [
        [ctx.add_blob(shape, p.Filter_Filler) for shape in filters],
        [ctx.add_blob(shape, p.BN_Scaler_Filler) for shape in shapes],
        [ctx.add_blob(shape, p.BN_Bias_Filler) for shape in shapes],
        [ctx.add_blob(shape, gradient=False) for shape in shapes],
        [ctx.add_blob(shape, value=1, gradient=False) for shape in shapes],
    ]


@layer("DenseBlock", bottoms=1, tops=1)
def dense_block(ctx: LayerContext, x: Tensor) -> Tensor:
    """A whole block of DenseNet, whose statistics are moving averages as in the fork's GPU code.

    The fork's CPU code keeps sums instead, and their weight in the last blob. Both kinds of file
    load.
    """
    require_images(ctx, x)
    require_positive(ctx, "denseblock_param", "numTransition", "growthRate")
    p = ctx.proto.denseblock_param
    channels = [x.shape[1] + index * p.growthRate for index in range(p.numTransition)]
    middle = [_BOTTLENECK * p.growthRate] * p.numTransition if p.use_BC else channels
    outer = _declared(ctx, [(p.growthRate, count, 3, 3) for count in middle], channels)
    stages = [outer]
    if p.use_BC:
        inner = _declared(
            ctx, [(a, b, 1, 1) for a, b in zip(middle, channels, strict=True)], middle
        )
        stages = [[inner[0], *outer[1:]], [outer[0], *inner[1:]]]
    weight = ctx.add_blob((1,), gradient=False)
    share, stored = 1 / ops.where(ops.equal(weight, 0), 1, weight), ctx.uses_stored_statistics(None)
    if not stored:
        ctx.update(weight, full(1, (1,), FLOAT32))
    stream = ctx.random_stream() if p.use_dropout and ctx.training else None

    def applied(unit: _Unit, y: Tensor) -> Tensor:
        if stored:
            y = by_averages(y, unit.mean * share, unit.variance * share, _EPS)
        else:
            count = full(y.size // y.shape[1], (), FLOAT32)
            y, mean, variance = standardize(y, other_axes(y), _EPS)
            unbiased, rate = variance * count / ops.maximum(count - 1, 1), p.moving_average_fraction
            for blob, value in ((unit.mean, mean), (unit.variance, unbiased)):
                ctx.update(blob, blob * share * (1 - rate) + value.reshape(blob.shape) * rate)
        y = ops.relu(scale_and_shift(y, unit.gain, unit.shift))
        return ops.conv(y, unit.filters, pad=constant_shape(unit.filters.shape[2:])[0] // 2)

    for index in range(p.numTransition):
        y = x
        for blobs in stages:
            y = applied(_Unit(*(kind[index] for kind in blobs)), y)
        if stream is not None:
            y = drop(y, p.dropout_amount, substream(stream, index))
        x = ops.concat([x, y], 1)
    return x


@layer("WarpCTCLoss", bottoms=(2, 4), tops=1, loss=True, constants=[1, 2, 3], recurrent=True)
def warp_ctc_loss(ctx: LayerContext, x: Tensor, *others: Tensor) -> Tensor:
    """The CTC loss, whose labels come in one of three forms.

    After the scores come rows of labels; or indicators and labels; or two lengths and labels.
    """
    scores, blank = as_scores(x), ctx.proto.ctc_loss_param.blank_index
    steps, count, _ = scores.shape
    if len(others) == 1:
        return mean_loss(scores, without_blanks(others[0], count, blank), blank)
    labels = by_steps(others[-1], scores)
    if len(others) == 2:  # these labels do not count a blank of 0
        labels = ops.where(labels >= 0, labels + int(blank == 0), -1)
        return mean_loss(scores, labels, blank, durations(others[0], scores))
    lengths, sizes = (
        require_shape(y, (count,), "the lengths", "give one for each sequence") for y in others[:2]
    )
    return mean_loss(scores, ops.where(arange(steps) < sizes[:, None], labels, -1), blank, lengths)


def edit_distance(a: Sequence[float], b: Sequence[float]) -> int:
    costs = list(range(len(b) + 1))
    for row, left in enumerate(a, 1):
        above, costs = costs, [row]
        for column, right in enumerate(b):
            costs.append(min(above[column] + (left != right), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1]


def _accuracies(ctx: LayerContext) -> LayerOp:
    """One less the mean share of wrong characters, and the share of lines with none."""
    p = ctx.proto.ctc_decoder_param

    def shapes(scores: Shape, labels: Shape) -> list[Sequence[Dim | None]]:
        message, fix = "its bottoms have shapes {} and {}", "give a row of labels for each sequence"
        require_at_least(min(len(scores) - 2, len(labels)), 1, message, scores, labels, fix=fix)
        require_equal(scores[1], labels[0], message, scores, labels, fix=fix)
        return [(1, 2, 1, 1)]

    def run(scores: Array, labels: Array) -> list[Array]:
        blank, errors = p.blank_index % scores.shape[2], []
        for best, row in zip(scores.reshape(scores.shape[:3]).argmax(2).T, labels, strict=True):
            repeated = np.r_[False, best[1:] == best[:-1]] & p.ctc_merge_repeated
            found, wanted = best[(best != blank) & ~repeated], row[(row != blank) & (row >= 0)]
            errors.append(
                edit_distance(found.tolist(), wanted.tolist()) / max(len(found), len(wanted), 1)
            )
        return [np.reshape([1 - np.mean(errors), np.mean(np.equal(errors, 0))], (1, 2, 1, 1))]

    return HostFunction(run, shapes)


def _given_labels(spec: LayerSpec) -> LayerType | None:
    scores = len(spec.proto.bottom) == 2
    return LayerType("operator", _accuracies, 2, 1, constants=[0, 1]) if scores else None


@layer("CTCGreedyDecoder", (1, 2), 1, constants=[0], discontinuous=True, stand_in=_given_labels)
def ctc_greedy_decoder(ctx: LayerContext, x: Tensor) -> Tensor:
    p, scores = ctx.proto.ctc_decoder_param, as_scores(x)
    blank = p.blank_index if p.blank_index >= 0 else scores.shape[2] - 1
    return decoded_top(greedy_labels(scores, blank, p.ctc_merge_repeated))
