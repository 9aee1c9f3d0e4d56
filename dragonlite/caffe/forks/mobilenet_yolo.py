"""MobileNet-YOLO (eric612/MobileNet-YOLO): YOLOv2 and YOLOv3 on SSD's data layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.catalog.loss import shaped_like
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import centred, corners, joined, overlaps
from dragonlite.caffe.forks.checks import (
    require_choice,
    require_images,
    require_positive,
    require_shape,
)
from dragonlite.caffe.forks.gradients import with_gradient
from dragonlite.caffe.forks.ssd.augmentation import BOX, Augmentation
from dragonlite.caffe.forks.ssd.data import TRAITS, AnnotatedSource, assumed_tops
from dragonlite.caffe.forks.yolo.grids import GridDetections, anchors_of
from dragonlite.caffe.forks.yolo.training import (
    Grid,
    listed_labels,
    listed_truths,
    region_anchors,
    region_diffs,
    shape_overlaps,
)
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.errors import NetError
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, full
from dragonlite.proto import Message

# The rows of labels that each image has; those beyond its objects are zeros.
_SLOTS = 300
# The images keep one size for so many batches.
_BATCHES_A_SIZE = 10


@layer("RegionLoss", 2, 1, loss=True, constants=[1], first_shapes=listed_labels)
def region_loss(ctx: LayerContext, x: Tensor, labels: Tensor) -> Tensor:
    p, anchors = ctx.proto.region_loss_param, region_anchors(ctx)
    grid = Grid(x, anchors, listed_truths(labels, x.shape[0], p.num_class), p.num_class)

    def object_errors() -> Tensor:
        overlap = overlaps(corners(grid.boxes), corners(grid.wanted))[..., None]
        return grid.objectness - (overlap if p.rescore else 1)

    diffs = region_diffs(
        ctx, grid, anchors, object_errors, lambda: 1.0 if p.rescore else _for_small(grid)
    )
    return grid.loss((diffs * diffs).sum() / x.shape[0], diffs)


def _for_small(grid: Grid) -> Tensor:
    """A weight from 1 to 2, which favours small objects."""
    return 2 - grid.wanted[..., 2:3] * grid.wanted[..., 3:]


@layer("Yolov3", 2, 1, loss=True, constants=[1], first_shapes=listed_labels)
def yolov3(ctx: LayerContext, x: Tensor, labels: Tensor) -> Tensor:
    block, p = "yolov3_param", ctx.proto.yolov3_param
    require_positive(ctx, block, "anchors_scale", "num_class")
    if p.use_focal_loss or p.iou_loss != p.MSE:
        field = "use_focal_loss" if p.use_focal_loss else "iou_loss"
        raise ctx.error(
            f"MobileNet-YOLO's {field} is not supported", f"{block}.{field}", "remove it"
        )
    mask = list(p.mask)[: p.num]
    anchors = anchors_of(ctx, block, mask, p.anchors_scale)
    grid = Grid(x, anchors, listed_truths(labels, x.shape[0], p.num_class), p.num_class)
    every = Tensor.of(
        np.array(anchors_of(ctx, block, range(len(p.biases) // 2), p.anchors_scale), np.float32)
    )
    fits = shape_overlaps(grid.truths.boxes[:, :, None, 2:], every / grid.sides)
    own = Tensor.of(np.array(mask))
    best = ops.equal(ops.argmax(fits, 2, keepdims=True), own)
    grid.assign(best | (take_unchecked(fits, own, 2) > p.iou_thresh))

    chance, chances = grid.objectness, ops.sigmoid(grid.raw[..., 5:])
    found = (chance - 1) * (p.object_scale if p.use_logic_gradient else 1)
    objects = ops.where(grid.assigned, found, ops.where(grid.ignored(p.thresh), 0, chance))
    boxes = grid.offset_errors(grid.wanted_offsets, False) * _for_small(grid) * p.coord_scale
    smoothed = (
        grid.all_classes().astype(FLOAT32) * (1 - p.label_smooth_eps) + p.label_smooth_eps / 2
    )
    boxes, classes = (
        ops.where(grid.assigned, y, 0) for y in (boxes, (chances - smoothed) * p.class_scale)
    )
    diffs = joined([boxes, objects, classes])
    value = (diffs * diffs).sum() / x.shape[0]
    if p.use_logic_gradient:
        squashed, channel = ops.sigmoid(grid.raw), arange(5 + p.num_class)
        diffs = ops.where((channel < 2) | (channel > 3), diffs * squashed * (1 - squashed), diffs)
    return grid.loss(value, diffs)


@layer("YoloDetectionOutput", (1, 2), 1, kind="operator", constants=range(2), detects=True)
def yolo_detection_output(ctx: LayerContext) -> LayerOp:
    block, p = "yolo_detection_output_param", ctx.proto.yolo_detection_output_param
    require_choice(ctx, block, "coords", 4)
    anchors = (anchors_of(ctx, block, range(p.num_box)),) * len(ctx.proto.bottom)
    return GridDetections(anchors, p.num_classes, True, p.confidence_threshold, p.nms_threshold)


@layer("Yolov3DetectionOutput", (1, None), 1, kind="operator", constants=range(8), detects=True)
def yolov3_detection_output(ctx: LayerContext) -> LayerOp:
    block, p = "yolov3_detection_output_param", ctx.proto.yolov3_detection_output_param
    require_positive(ctx, block, "anchors_scale", "mask_group_num")
    require_choice(ctx, block, "gaussian_box", False)
    each, grids = len(p.mask) // p.mask_group_num, len(ctx.proto.bottom)
    if len(p.anchors_scale) < grids or len(p.mask) < (grids - 1) * each + p.num_box:
        fix = "give each bottom an anchors_scale, and num_box entries of mask"
        raise ctx.error(f"it lacks the anchors for {grids} grids", block, fix)
    anchors = tuple(
        anchors_of(ctx, block, p.mask[n * each :][: p.num_box], p.anchors_scale[n])
        for n in range(grids)
    )
    return GridDetections(anchors, p.num_classes, False, p.confidence_threshold, p.nms_threshold)


@layer("YoloSeg", (2, 3), 1, loss=True, constants=[1, 2])
def yolo_seg(ctx: LayerContext, x: Tensor, truth: Tensor, areas: Tensor | None = None) -> Tensor:
    """The loss of masks. Given their areas, a rare class's pixels weigh up to twice as much."""
    require_images(ctx, x)
    targets = shaped_like(x, truth)
    diffs = (ops.sigmoid(x) - targets) * ctx.proto.yolo_seg_param.object_scale
    if areas is not None:
        covered = require_shape(
            areas, x.shape[:2], "the areas", "give one for each image and class"
        ).sum(0)
        odds = covered / (full(x.size // x.shape[1], (), FLOAT32) - covered)
        diffs = ops.where(targets > 0.5, diffs * along(2 - odds, 1, 4), diffs)
    return with_gradient((diffs * diffs).sum() / x.shape[0], x, diffs / x.shape[0])


@layer("SegmentationEvaluate", bottoms=2, tops=1, constants=[0, 1])
def segmentation_evaluate(ctx: LayerContext, x: Tensor, truth: Tensor) -> Tensor:
    """Each class's intersection over union. As in the fork, only the first image counts."""
    require_images(ctx, x, truth)
    threshold = ctx.proto.segmentation_evaluate_param.threshold
    found = ops.resize_bilinear(x[:1], truth.shape[2:]) > threshold
    wanted = (
        require_shape(truth[:1], found.shape, "the masks", "give one for each class") > threshold
    )
    shared: Tensor = (found & wanted).astype(FLOAT32).sum((2, 3))
    union = (found | wanted).astype(FLOAT32).sum((2, 3))
    return (shared / ops.maximum(union, 1)).reshape((1, 1, 1, x.shape[1]))


class _Jitter(Augmentation):
    """MobileNet-YOLO's augmentation, which draws a new image size every few batches.

    Without a `batch_sampler`, its crops keep most of the image.
    """

    def __init__(self, proto: Message, phase: int):
        super().__init__(proto, phase, "more_resize_param")
        self._jitter = proto.annotated_data_param.yolo_data_jitter
        self._sizes = [
            *[self.settings.resize_param] * self.settings.HasField("resize_param"),
            *self.settings.more_resize_param,
        ]
        if not 0 <= self._jitter < 1 or any(not 0 < x.prob < math.inf for x in self._sizes):
            raise NetError(
                "yolo_data_jitter or a prob is out of range", fix="keep both from 0 to 1"
            )

    def resizing(self, place: Place) -> Message | None:
        if not self._sizes:
            return None
        chances = np.array([x.prob for x in self._sizes])
        rng = place._replace(batch=place.batch // (_BATCHES_A_SIZE * place.stride)).draws()
        return self._sizes[rng.choice(len(chances), p=chances / chances.sum())]

    def crops(
        self,
        size: tuple[int, ...],
        boxes: Array,
        rng: np.random.Generator,
        resizing: Message | None,
    ) -> Array:
        if self.samplers:
            return super().crops(size, boxes, rng, resizing)
        sides = rng.uniform(1 - self._jitter * rng.choice([0, 0.5, 1], p=[0.2, 0.2, 0.6]), 1, 2)
        if resizing is not None and resizing.resize_mode == resizing.FIT_LARGE_SIZE_AND_PAD:
            sides[1] = sides[0]
        first = rng.random(2) * (1 - sides)
        return np.array([[*first, *(first + sides)]], np.float32)


class _YoloSource(AnnotatedSource):
    def __init__(self, ctx: LayerContext):
        self._settings = ctx.proto.annotated_data_param
        super().__init__(ctx, _Jitter(ctx.proto, ctx.phase))

    def labels(self, objects: Sequence[Array]) -> Array:
        if self._settings.yolo_data_type != 1:
            return super().labels(objects)
        table = np.zeros((len(objects), 1, _SLOTS, 5), np.float32)
        for rows, own in zip(table[:, 0], objects, strict=True):
            kept = own[(own[:, 6] == 0) | self._settings.train_diffcult][:_SLOTS]
            rows[: len(kept)] = np.column_stack([kept[:, 0] - 1, centred(kept[BOX])])
        return table


def _assumed_tops(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    listed = proto.annotated_data_param.yolo_data_type == 1
    return [images, (images[0], 1, _SLOTS, 5)] if listed else assumed_tops(proto, images)


_TRAITS: dict[str, Any] = TRAITS | {"assumed_shapes": _assumed_tops}


@layer("AnnotatedData", 0, (1, 3), **_TRAITS)
def annotated_data(ctx: LayerContext) -> BatchSource:
    if ctx.top_count > 2:
        fix = "remove that top, or feed the masks from a layer of their own"
        raise ctx.error("MobileNet-YOLO's third top, of masks, is not supported", "top", fix)
    return read_ahead(ctx, _YoloSource(ctx))
