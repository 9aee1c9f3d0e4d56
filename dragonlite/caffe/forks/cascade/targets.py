"""Cascade R-CNN's targets for sampled regions, and how well their offsets are predicted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import HostFunction, LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import encoded, overlaps
from dragonlite.caffe.forks.cascade.coding import (
    as_rows,
    as_top,
    edges,
    moved,
    require_same_rows,
    require_width,
    standardisation,
    unstandardised,
)
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, product
from dragonlite.errors import BadIndexError
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.seeds import drawing_from, new_generator
from dragonlite.graph.tensor import Tensor
from dragonlite.proto import Message

# A region that overlaps its object more than this is the object's own box.
_OWN_BOX = 0.975
# The background region of a batch that has no other.
_SPARE_REGION = (0, 0, 0, 31, 31)


def _sampled(
    p: Message, best: Array, ignored: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The numbers of the regions that are objects, and of those that are background."""
    objects = np.flatnonzero((best >= p.fg_thr) & ~ignored)
    suits = (best >= p.bg_thr_lw) & (best < p.bg_thr_hg)
    background, others = (np.flatnonzero((best < p.fg_thr) & x) for x in (suits, ~suits))
    if p.batch_size < 0:
        return objects, background

    def at_most(numbers: Array, count: int) -> Array:
        return rng.permutation(numbers)[:count] if len(numbers) > count else numbers

    objects = at_most(objects, int(p.fg_fraction * p.batch_size + 0.5))
    room = p.batch_size - len(objects)
    spare = others if p.pickup_discard else others[:0]
    return objects, np.r_[at_most(background, room), spare][:room]


@layer("ProposalTarget", 2, (6, 7), kind="operator", constants=range(2))
def proposal_target(ctx: LayerContext) -> LayerOp:
    """Regions, labels, offsets, two weights for the offsets, objects, and regions' weights."""
    p, table = ctx.proto.proposal_target_param, standardisation(ctx)
    require_positive(ctx, "proposal_target_param", "cls_num", "fg_thr")
    sets = p.cls_num if ctx.proto.bbox_reg_param.cls_aware else 2
    stream = ctx.random_stream().storage

    def shapes(regions: Shape, truths: Shape) -> list[Sequence[Dim | None]]:
        require_width(regions, 5, "regions")
        require_width(truths, 8, "labels")
        return [(None, width, 1, 1) for width in (5, 1, 4 * sets, 4 * sets, 4 * sets, 6, 1)]

    def run(regions: Array, truths: Array) -> list[Array]:
        regions, truths = as_rows(regions), as_rows(truths)
        truths = truths[truths[:, 0] != -1]
        if len(bad := truths[(truths[:, 5] < 0) | (truths[:, 5] >= p.cls_num), 5]):
            raise BadIndexError(
                f"an object has class {bad[0]:g}, of {p.cls_num}", fix="raise cls_num"
            )
        regions = np.vstack([regions, truths[:, :5]]) if p.append_gtbox else regions
        truths = np.vstack([truths, np.full((1, 8), -1)])  # so that every region has a nearest
        overlap = overlaps(regions[:, None, 1:], truths[:, 1:5], 1) * (
            regions[:, :1] == truths[:, 0]
        )
        nearest, best = truths[overlap.argmax(1)], overlap.max(1)
        assert stream is not None
        with drawing_from(stream):
            objects, background = _sampled(p, best, nearest[:, 6] != 0, new_generator())
        kept = (
            np.vstack([regions[objects], regions[background]])
            if len(objects) + len(background)
            else np.array([_SPARE_REGION])
        )
        matches, own = np.zeros((len(kept), 6)), np.arange(len(objects))
        matches[own] = np.column_stack([nearest[objects][:, [5, 1, 2, 3, 4]], best[objects]])
        targets, weights = np.zeros((2, len(kept), sets, 4))
        column = matches[own, 0].astype(int).clip(0, sets - 1)
        moves = encoded(edges(kept[own, 1:]), edges(matches[own, 1:5]), "CENTER_SIZE")
        targets[own, column] = (moves - table[0]) / table[1]
        weights[own, column] = (
            (p.bbox_thr_lw <= best[objects]) & (best[objects] <= p.bbox_thr_hg)
        )[:, None]
        tops = kept, matches[:, :1], targets, weights, weights, matches, _balancing(p, matches)
        return [as_top(as_rows(top)) for top in tops]

    return HostFunction(run, shapes)


def _balancing(p: Message, matches: Array) -> Array:
    """A weight for each region, such that the objects have `fg_fraction` of the total."""
    is_object = matches[:, 0] > 0
    weights = np.where(is_object & p.iou_weighted, matches[:, 5], 1)
    if is_object.any():
        for part, share in (is_object, p.fg_fraction), (~is_object, 1 - p.fg_fraction):
            weights[part] *= share * len(weights) / weights[part].sum()
    return weights


def mean_or_minus_one(values: Tensor, counted: Tensor) -> Tensor:
    """The mean of the `counted` values, or -1 if there are none."""
    count = counted.astype(FLOAT32).sum()
    return ops.where(count > 0, ops.where(counted, values, 0).sum() / ops.maximum(count, 1), -1)


@layer("BboxAccuracy", bottoms=3, tops=(1, 2), constants=range(3))
def bbox_accuracy(
    ctx: LayerContext, offsets: Tensor, regions: Tensor, matches: Tensor
) -> list[Tensor]:
    """The mean overlap of regions with their objects: after their offsets, and before."""
    require_same_rows(offsets.shape, regions.shape, matches.shape)
    require_width(regions.shape, 5, "regions")
    require_width(matches.shape, 6, "objects")
    boxes, matches = as_rows(regions)[:, 1:], as_rows(matches)
    moves = offsets.reshape((offsets.shape[0], product(offsets.shape[1:]) // 4, 4))
    labels = matches[:, :1, None].astype(INT64)  # Gather clamps them, if the classes share offsets
    after = moved(boxes, unstandardised(Gather(1)(moves, labels)[:, 0], standardisation(ctx)))
    counted = (matches[:, 0] > 0) & (matches[:, 5] <= _OWN_BOX)
    means = (mean_or_minus_one(overlaps(x, matches[:, 1:5], 1), counted) for x in (after, boxes))
    return [mean.reshape((1, 1, 1, 1)) for mean in means][: ctx.top_count]
