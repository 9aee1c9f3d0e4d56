"""Cascade R-CNN's loss and accuracy for one grid of anchors."""

from __future__ import annotations

import math

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import (
    constant_like,
    corners,
    encoded,
    halves,
    joined,
    overlaps,
    smooth_l1,
)
from dragonlite.caffe.forks.cascade.coding import AnchorGroup, bounds, edges, standardisation
from dragonlite.caffe.forks.cascade.targets import mean_or_minus_one
from dragonlite.caffe.forks.checks import given, require_choice, require_positive
from dragonlite.caffe.forks.gradients import valued_as
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import replaced
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import arange
from dragonlite.ops.random import uniform
from dragonlite.ops.ranking import among_best


class _Grid:
    """The scores, boxes and labels of a grid of anchors, as (images, anchors * pixels, ...)."""

    def __init__(
        self, ctx: LayerContext, block: str, scores: Tensor, offsets: Tensor, truth: Tensor
    ):
        p = getattr(ctx.proto, block)
        require_positive(ctx, block, "cls_num", "field_whr", "field_xyr")
        self.group = group = AnchorGroup.of(ctx, p, block)
        group.require_fit(scores.shape, p.cls_num, "scores")
        for x, channels, name in ((offsets, 4, "offsets"), (truth, 6, "labels")):
            wanted = replaced(scores.shape, 1, channels)
            require_same_shape(
                x.shape, wanted, f"the {name} have shape {{}}, not {{}}", x.shape, wanted
            )
        self.scores, table = group.by_image(scores), group.by_image(truth)
        self.boxes, labels = table[..., 1:5], table[..., 0]
        self.is_object = labels > 0
        self.is_background = ops.equal(labels, 0) & (table[..., 5] < p.bg_threshold)
        labels = ops.minimum(labels, 1) if p.objectness else labels
        check = CheckedIndices(
            p.cls_num, None, "label", "classes", "raise cls_num, or set objectness"
        )
        self.labels = check.whole_numbers(ops.maximum(labels, 0))


def _sampled(ctx: LayerContext, grid: _Grid, hardness: Tensor) -> Tensor:
    """A mask of the anchors that count in the loss: objects, and a quota of background."""
    p = ctx.proto.detection_group_loss_param
    luck, objects, most = uniform(ctx.random_stream(), hardness.shape), grid.is_object, None
    if p.batch_size > 0:
        share, most = int(p.batch_size / (1 + p.bg_multiple) + 0.5), p.batch_size
        objects = among_best(ops.where(objects, luck, -math.inf), max(share, 1))
    found = objects.astype(FLOAT32).sum(1, keepdims=True)
    quota = most - found if most else ops.maximum(found * p.bg_multiple, p.min_num_neg)
    if p.neg_mining_type != "random":
        hard_quota = quota if p.neg_mining_type == "bootstrap" else ops.floor(quota / 2 + 0.5)
        luck = ops.where(
            among_best(ops.where(grid.is_background, hardness, -math.inf), hard_quota, most),
            2,
            luck,
        )
    return objects | among_best(ops.where(grid.is_background, luck, -math.inf), quota, most)


@layer("DetectionGroupLoss", bottoms=3, tops=1, loss=True, constants=[2])
def detection_group_loss(
    ctx: LayerContext, scores: Tensor, offsets: Tensor, truth: Tensor
) -> Tensor:
    """The whole loss, and its part for the boxes, which as in the fork has no gradient."""
    block = "detection_group_loss_param"
    p = ctx.proto.detection_group_loss_param
    table = standardisation(ctx)
    require_choice(ctx, block, "neg_mining_type", "random", "bootstrap", "mixture")
    require_choice(ctx, block, "neg_ranking_type", "conf_loss", "conf_prob")  # which rank alike
    require_choice(ctx, block, "bbox_loss_type", "Smooth_L1", "Euclidean_L2")
    grid = _Grid(ctx, block, scores, offsets, truth)
    losses = -ops.where(
        ops.equal(grid.labels[..., None], arange(p.cls_num)), ops.log_softmax(grid.scores, 2), 0
    ).sum(2)
    kept = _sampled(ctx, grid, ops.stop_gradient(losses))
    objects = kept & grid.is_object
    if p.pos_neg_weighted:
        share = 1 / (1 + p.bg_multiple)
        class_loss = _mean(losses, objects) * share + _mean(losses, kept & ~objects) * (1 - share)
    else:
        class_loss = _mean(losses, kept)

    centre, size = halves(grid.boxes)
    targets = encoded(
        grid.group.boxes(offsets), corners(joined([centre, ops.maximum(size, 2)])), "CENTER_SIZE"
    )
    moves = grid.group.by_image(offsets)
    if len(given(ctx, block, "field_xyr", "field_whr")) == 2:
        mean = np.repeat(table[0].reshape(2, 2).mean(1), 2)
        deviation = np.repeat(table[1].reshape(2, 2).prod(1) ** 0.5, 2)
        low, high = (
            constant_like((side * bounds(p) - mean) / deviation, moves) for side in (-1, 1)
        )
        moves = valued_as(ops.clip(moves, low, high), moves)
    errors = moves - (targets - constant_like(table[0], moves)) / constant_like(table[1], moves)
    each = smooth_l1(errors) if p.bbox_loss_type == "Smooth_L1" else errors * errors / 2
    box_loss = _mean(each.mean(2), objects) * getattr(p, "lambda")
    return ops.stack([class_loss + box_loss, ops.stop_gradient(box_loss)]).reshape((1, 1, 1, 2))


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    return ops.where(counted, values, 0).sum() / ops.maximum(counted.astype(FLOAT32).sum(), 1)


@layer("DetectionGroupAccuracy", bottoms=3, tops=(1, 2), constants=range(3))
def detection_group_accuracy(
    ctx: LayerContext, scores: Tensor, offsets: Tensor, truth: Tensor
) -> list[Tensor]:
    """The accuracy of all anchors and of the objects' own; then the mean overlap of their boxes."""
    block = "detection_group_accuracy_param"
    grid = _Grid(ctx, block, scores, offsets, truth)
    right = ops.equal(ops.argmax(grid.scores, 2), grid.labels).astype(FLOAT32)
    shares = [
        mean_or_minus_one(right, x) for x in (grid.is_object | grid.is_background, grid.is_object)
    ]
    boxes = edges(grid.group.predicted(offsets, standardisation(ctx), getattr(ctx.proto, block)))
    overlap = mean_or_minus_one(overlaps(boxes, corners(grid.boxes)), grid.is_object)
    return [ops.stack(shares).reshape((1, 1, 1, 2)), overlap.reshape((1, 1, 1, 1))][: ctx.top_count]
