"""Cascade R-CNN's regions: proposing, moving, routing and pooling them, and its detections."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.loss import softmax_losses
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import HostFunction, LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import area, halves, joined
from dragonlite.caffe.forks.cascade.coding import (
    AnchorGroup,
    as_rows,
    as_top,
    clipped,
    moved,
    require_same_rows,
    require_width,
    standardisation,
    unstandardised,
)
from dragonlite.caffe.forks.checks import given, require_choice, require_positive
from dragonlite.caffe.forks.rcnn.regions import any_regions, bins_of, grid_samples
from dragonlite.caffe.forks.ssd.evaluation import evaluated
from dragonlite.caffe.forks.ssd.results import result_files
from dragonlite.caffe.forks.ssd.tables import read_sizes
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, product, replaced
from dragonlite.graph.requirements import require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along
from dragonlite.ops.roi import regions_of
from dragonlite.ops.suppression import best_first, suppress

# What the fork proposes when nothing passes.
_SPARE_REGION = (0, 1, 1, 10, 10, 0)


@layer("BoxGroupOutput", (2, None), (1, 2), kind="operator", constants=range(32))
def box_group_output(ctx: LayerContext) -> LayerOp:
    """Regions from pairs of probabilities and offsets. The second top has their scores too."""
    block = "box_group_output_param"
    p = ctx.proto.box_group_output_param
    table = standardisation(ctx)
    require_choice(ctx, block, "nms_type", "IOU")
    require_positive(ctx, block, "field_whr", "field_xyr")
    groups = [AnchorGroup.of(ctx, each, block) for each in p.box_group_param]
    if 2 * len(groups) != len(ctx.proto.bottom):
        fix = "give the probabilities and the offsets of each"
        raise ctx.error(f"it has {len(groups)} box_group_param", "bottom", fix)

    def shapes(*bottoms: Shape) -> list[Sequence[Dim | None]]:
        for group, scores, offsets in zip(groups, bottoms[::2], bottoms[1::2], strict=True):
            group.require_fit(scores, None, "probabilities")
            require_same_shape(
                offsets,
                replaced(scores, 1, 4),
                "the offsets have shape {}, beside {}",
                offsets,
                scores,
            )
        return [(None, 5, 1, 1), (None, 6, 1, 1)]

    def run(*bottoms: Array) -> list[Array]:
        parts = []
        for group, chances, offsets in zip(groups, bottoms[::2], bottoms[1::2], strict=True):
            boxes = clipped(
                group.predicted(offsets, table, p),
                *(x * group.stride for x in offsets.shape[:1:-1]),
            )
            parts.append(np.concatenate([boxes, 1 - group.by_image(chances[:, :1])], 2))
        found = []
        for image, rows in enumerate(np.concatenate(parts, 1)):
            rows = rows[
                (rows[:, 4] >= p.fg_thr) & (rows[:, 2:4] - rows[:, :2] + 1 >= p.min_size).all(1)
            ]
            rows = rows[best_first(rows[:, 4], p.max_nms_num or None)]
            kept = suppress(rows[:, :4].T, p.iou_thr, p.max_post_nms_num or None, margin=1)
            found.append(np.insert(rows[kept], 0, image, 1))
        rows = np.concatenate(found) if any(map(len, found)) else np.array([_SPARE_REGION])
        return [as_top(rows[:, :5]), as_top(rows)]

    return HostFunction(run, shapes)


@layer("DecodeBBox", (2, 3), 1, kind="operator", constants=range(3))
def decode_bbox(ctx: LayerContext) -> LayerOp:
    """Regions moved by their offsets.

    Training drops each region that turns inside out, or that is an object's own box.
    """
    table = standardisation(ctx)
    training = ctx.training
    most = ctx.proto.decode_bbox_param.gt_iou_thr

    def shapes(offsets: Shape, regions: Shape, *matches: Shape) -> list[Sequence[Dim | None]]:
        require_width(offsets, 8, "offsets")
        require_width(regions, 5, "regions")
        require_same_rows(offsets, regions, *matches)
        return [(None if training else regions[0], 5, 1, 1)]

    def run(offsets: Array, regions: Array, *matches: Array) -> list[Array]:
        rows = as_rows(regions)
        rows = joined(
            [rows[:, :1], moved(rows[:, 1:], unstandardised(as_rows(offsets)[:, 4:], table))]
        )
        if training:
            kept = (rows[:, 1:3] <= rows[:, 3:]).all(1)
            kept &= as_rows(matches[0])[:, -1] < most if matches else True
            rows = rows[kept] if kept.any() else rows[:1]  # the fork aborts
        return [as_top(rows)]

    return HostFunction(run, shapes)


@layer("ScaleRoute", (1, None), (1, None), kind="operator", constants=range(32))
def scale_route(ctx: LayerContext) -> LayerOp:
    """The rows of each bottom whose regions have a scale in range.

    The first bottom has the regions. If none is in range, the nearest is taken.
    """
    p = ctx.proto.scale_route_param
    low, high = p.low_scale, p.high_scale if p.HasField("high_scale") else math.inf
    stated = [
        getattr(p, name) for name in given(ctx, "scale_route_param", "low_scale", "high_scale")
    ]
    middle = math.prod(stated) ** (1 / len(stated)) if stated else 256

    def shapes(*bottoms: Shape) -> list[Sequence[Dim | None]]:
        require_width(bottoms[0], 5, "regions")
        require_same_rows(*bottoms)
        return [(None, *shape[1:], *(1,) * (4 - len(shape))) for shape in bottoms]

    def run(*bottoms: Array) -> list[Array]:
        sides = np.sqrt(area(as_rows(bottoms[0])[:, 1:], 1).clip(0))
        kept = np.flatnonzero((sides >= low) & (sides < high))
        kept = kept if len(kept) else np.abs(np.log2(sides / middle)).argsort(kind="stable")[:1]
        return [x[kept].reshape(len(kept), *x.shape[1:], *(1,) * (4 - x.ndim)) for x in bottoms]

    _require_a_bottom_for_each_top(ctx, 0)
    return HostFunction(run, shapes)


def _require_a_bottom_for_each_top(ctx: LayerContext, others: int) -> None:
    if ctx.top_count > len(ctx.proto.bottom) - others:
        raise ctx.error("it has more tops than bottoms to take them from", "top", "remove one")


@layer("HardMining", (2, None), (1, None), kind="operator", constants=range(32))
def hard_mining(ctx: LayerContext) -> LayerOp:
    """The rows of each image's hardest regions. The first bottom has the regions' losses."""
    p = ctx.proto.hard_mining_param
    _require_a_bottom_for_each_top(ctx, 1)

    def shapes(losses: Shape, *bottoms: Shape) -> list[Sequence[Dim | None]]:
        require_width(losses, 1, "losses")
        require_same_rows(losses, *bottoms)
        return [(None, *shape[1:]) for shape in bottoms]

    def run(losses: Array, *bottoms: Array) -> list[Array]:
        order = best_first(losses.ravel())
        images = as_rows(bottoms[0])[order, 0]
        surplus = np.tril(images[:, None] == images, -1).sum(1) >= p.num_roi_per_image
        # Where an image has too few regions, the hardest of the others' fill the batch.
        kept = np.sort(order[surplus.argsort(kind="stable")][: p.num_roi_per_image * p.num_image])
        return [x[kept] for x in bottoms]

    return HostFunction(run, shapes)


def _padded(ctx: LayerContext, rois: Tensor) -> Tensor:
    require_width(rois.shape, 5, "regions")
    rows = as_rows(rois)
    low, high = halves(rows[:, 1:])
    margin = (high - low + 1) * ctx.proto.roi_pooling_param.pad_ratio
    return joined([rows[:, :1], low - margin, high + margin])


@layer("ROIPooling", bottoms=2, tops=1, constants=[1], first_shapes=any_regions)
def roi_pooling(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    return ops.roi_pool(x, _padded(ctx, rois), *bins_of(ctx, x))


@layer("ROIAlign", bottoms=2, tops=1, constants=[1], first_shapes=any_regions)
def roi_align(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    """ROIAlign with one sample at each corner of each bin, so with one more row and column."""
    bins, scale = bins_of(ctx, x)
    images, boxes = regions_of(x, _padded(ctx, rois), scale)
    samples = grid_samples(x, images, boxes - 0.5, bins, (bins[0] + 1, bins[1] + 1))
    has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    return ops.where(along(has_area, 0, 4), samples, 0)


@layer("FrcnnOutput", 4, 1, kind="operator", constants=range(4))
def frcnn_output(ctx: LayerContext) -> LayerOp:
    """For one image, a row that marks it, and then rows of (image, box, class, score)."""
    block, p, table = "frcnn_output_param", ctx.proto.frcnn_output_param, standardisation(ctx)
    require_choice(ctx, block, "nms_type", "IOU")
    own_boxes, files = ctx.proto.bbox_reg_param.cls_aware, result_files(ctx, block)

    def shapes(
        scores: Shape, offsets: Shape, regions: Shape, sizes: Shape
    ) -> list[Sequence[Dim | None]]:
        require_same_rows(scores, offsets, regions)
        message = "the offsets have shape {}, and the scores {}"
        fix = "check cls_aware in bbox_reg_param"
        wanted = 4 * product(scores[1:]) if own_boxes else 8
        require_equal(product(offsets[1:]), wanted, message, offsets, scores, fix=fix)
        require_equal(
            product(sizes), 2, "the sizes have shape {}", sizes, fix="test one image at a time"
        )
        return [(None, 7, 1, 1)]

    def run(scores: Array, offsets: Array, regions: Array, sizes: Array) -> list[Array]:
        scores, (height, width) = as_rows(scores), sizes.ravel()
        rows, labels = np.nonzero(scores[:, 1:] >= p.conf_thr)
        order = best_first(scores[rows, labels + 1])
        rows, labels = rows[order], labels[order] + 1
        moves = offsets.reshape(len(offsets), -1, 4)[rows, labels if own_boxes else 1]
        boxes = clipped(
            moved(as_rows(regions)[rows, 1:5], unstandardised(moves, table)), width, height
        )
        kept = suppress(boxes.T, p.iou_thr, p.max_det_num or None, labels, margin=1)
        kept = kept[labels[kept].argsort(kind="stable")]
        found = np.column_stack(
            [np.zeros(len(kept)), boxes[kept], labels[kept], scores[rows, labels][kept]]
        )
        if files:
            files.add(found[:, [0, 5, 6, 1, 2, 3, 4]] / [1, 1, 1, width, height, width, height], 1)
        return [as_top(np.vstack([[0, *[-1] * 6], found]))]

    return HostFunction(run, shapes)


@layer("DetectionEvaluate", 3, 1, kind="operator", constants=range(3), scores_detections=True)
def detection_evaluate(ctx: LayerContext) -> LayerOp:
    """SSD's DetectionEvaluate for boxes in pixels, rescaled to any `name_size_file`."""
    p = ctx.proto.detection_evaluate_param
    require_positive(ctx, "detection_evaluate_param", "num_classes", "overlap_threshold")
    listed, advance = functools.cache(lambda: read_sizes(p.name_size_file)), ctx.counter()

    def shapes(detections: Shape, truths: Shape, sizes: Shape) -> list[Sequence[Dim | None]]:
        require_width(detections, 7, "detections")
        require_width(truths, 8, "labels")
        require_width(sizes, 2, "sizes")
        return [(1, 1, None, 5)]

    def run(detections: Array, truths: Array, sizes: Array) -> list[Array]:
        found = as_rows(detections)[:, [0, 5, 6, 1, 2, 3, 4]]
        wanted = as_rows(truths)[:, [0, 5, 6, 1, 2, 3, 4, 7]]
        found, wanted = found[found[:, 1] != -1], wanted[wanted[:, 0] != -1]
        for image, (height, width) in enumerate(as_rows(sizes) if p.name_size_file else ()):
            size = listed()[advance(1, len(listed())) % len(listed())]
            for rows in (found, wanted):
                rows[rows[:, 0] == image, 3:7] *= [size.width / width, size.height / height] * 2
        return [evaluated(p, range(1, p.num_classes), found, wanted, margin=1)]

    return HostFunction(run, shapes)


@layer("SoftmaxWithLoss", bottoms=2, tops=(1, 3), loss=True, constants=[1], softmax=True)
def softmax_with_each_loss(ctx: LayerContext, scores: Tensor, truth: Tensor) -> list[Tensor]:
    """A third top has each prediction's own loss, for mining hard examples."""
    return softmax_losses(ctx, scores, truth)[: ctx.top_count]
