"""What YOLO's losses share. Each sets its bottom's diff, and reports the sum of its squares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.forks.boxes import centred, corners, joined, overlaps
from dragonlite.caffe.forks.checks import require_choice, require_rows, require_shape
from dragonlite.caffe.forks.gradients import with_gradient
from dragonlite.caffe.forks.yolo.grids import (
    Anchors,
    anchors_of,
    by_cell,
    predicted_boxes,
    require_grid,
    softmax,
)
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import Dim, product
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.primitives.gather import Gather, ScatterAdd
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, full


class Truths(NamedTuple):
    """Each image's objects, as (images, slots, ...)."""

    classes: Tensor
    #: (x, y, width, height), in shares of the image.
    boxes: Tensor
    present: Tensor


def _truths(classes: Tensor, boxes: Tensor, present: Tensor, count: int) -> Truths:
    check = CheckedIndices(count, -1, "label", "classes", "raise num_class")
    return Truths(
        ops.maximum(check.whole_numbers(ops.where(present, classes, -1)), 0), boxes, present
    )


def listed_truths(labels: Tensor, images: Dim, classes: int) -> Truths:
    """The objects in labels that have rows of (class, x, y, width, height), then zeros."""
    shape = images, product(labels.shape[1:]) // 5, 5
    fix = "give each image rows of (class, x, y, width, height)"
    rows = require_shape(labels, shape, "the labels", fix)
    return _truths(rows[..., 0], rows[..., 1:], rows[..., 3] > 0, classes)


def ssd_truths(labels: Tensor, images: Dim, classes: int) -> Truths:
    """The objects in SSD's rows of labels, whose classes start at 1."""
    require_rows(labels.shape, 8, "labels")
    rows = labels.reshape((1, product(labels.shape[:-1]), 8)).broadcast_to(
        (images, product(labels.shape[:-1]), 8)
    )
    own = ops.equal(rows[..., 0], along(arange(images), 0, 2)) & (rows[..., 5] > rows[..., 3])
    return _truths(rows[..., 1] - 1, centred(rows[..., 3:7]), own, classes)


def shape_overlaps(sizes: Tensor, others: Tensor) -> Tensor:
    """Intersection over union of boxes with these widths and heights and one centre, broadcast."""
    shared = ops.minimum(sizes[..., 0], others[..., 0]) * ops.minimum(sizes[..., 1], others[..., 1])
    return shared / (sizes[..., 0] * sizes[..., 1] + others[..., 0] * others[..., 1] - shared)


class Grid:
    """One grid's predictions, as (images, predictions, ...), and the objects assigned to them."""

    def __init__(self, x: Tensor, anchors: Anchors, truths: Truths, classes: int):
        require_grid(x.shape, len(anchors), classes)
        self._x, self.truths, self._classes, self._count = x, truths, classes, len(anchors)
        images, _, height, width = x.shape
        cells = by_cell(ops.stop_gradient(x), len(anchors))
        self._shape = images, height * width * len(anchors)
        self.raw = cells.reshape((*self._shape, 5 + classes))
        self.boxes = predicted_boxes(cells, anchors).reshape((*self._shape, 4))
        self.objectness = ops.sigmoid(self.raw[..., 4:5])
        #: The grid's width and height.
        self.sides = ops.stack([full(width, (), FLOAT32), full(height, (), FLOAT32)])
        self._anchors = Tensor.of(np.array([anchors], np.float32))
        place = ops.clip(ops.floor(truths.boxes[..., :2] * self.sides), 0, self.sides - 1)
        self._places, numbers = place, place.astype(INT64)
        #: For each object, the predictions of its cell.
        self.nearby = (numbers[..., 1:] * width + numbers[..., :1]) * len(anchors) + arange(
            len(anchors)
        )

    def ignored(self, threshold: float) -> Tensor:
        """Which predictions overlap an object so well that they are not taught to be background."""
        table = overlaps(corners(self.boxes)[:, :, None], corners(self.truths.boxes)[:, None])
        return ops.where(self.truths.present[:, None], table, 0).max(2, keepdims=True) > threshold

    def assign(self, chosen: Tensor) -> None:
        """Assign objects to predictions, and set `assigned` and the `wanted` values.

        `chosen`, of shape (images, slots, anchors), says which of `nearby` each object is assigned
        to. Of several objects for one prediction, the last counts.
        """
        count = self._shape[1]
        self._targets = ops.where(chosen & self.truths.present[..., None], self.nearby, count)
        slots = along(arange(chosen.shape[1]).astype(FLOAT32) + 1, 1, 3).broadcast_to(chosen.shape)
        last = ScatterAdd(1, count + 1, overwrite=True)(
            ops.flatten(slots), ops.flatten(self._targets)
        )[:, :count]
        self.assigned = (last > 0)[..., None]
        slot = ops.maximum(last.astype(INT64) - 1, 0)[..., None]
        self.wanted = Gather(1)(self.truths.boxes, slot)
        self.wanted_class = ops.equal(
            Gather(1)(self.truths.classes[..., None], slot), arange(self._classes)
        )
        sizes = self._anchors.broadcast_to((count // self._count, self._count, 2)).reshape(
            (count, 2)
        )
        scaled = ops.where(self.assigned, self.wanted * ops.tile(self.sides, 2), 1)
        #: What the four numbers of a box should be: two after their sigmoid, and two before `exp`.
        self.wanted_offsets = joined(
            [scaled[..., :2] - Gather(1)(self._places, slot), ops.log(scaled[..., 2:] / sizes)]
        )

    def all_classes(self) -> Tensor:
        """For each prediction, a mask of the classes of all the objects assigned to it."""
        images, count = self._shape
        places = ops.flatten(self._targets * self._classes + self.truths.classes[..., None])
        marks = ScatterAdd(1, (count + 1) * self._classes)(full(1, places.shape, FLOAT32), places)
        return marks.reshape((images, count + 1, self._classes))[:, :count] > 0

    def offset_errors(self, wanted: Tensor, through_sigmoid: bool) -> Tensor:
        shift = ops.sigmoid(self.raw[..., :2])
        errors = shift - wanted[..., :2]
        return joined(
            [
                errors * shift * (1 - shift) if through_sigmoid else errors,
                self.raw[..., 2:4] - wanted[..., 2:],
            ]
        )

    def loss(self, value: Tensor, diffs: Tensor) -> Tensor:
        """`value`, whose gradient is `diffs` over the batch size."""
        raw = by_cell(self._x, self._count).reshape(diffs.shape)
        return with_gradient(value, raw, diffs / self._shape[0])


def region_diffs(
    ctx: LayerContext,
    grid: Grid,
    anchors: Anchors,
    object_errors: Callable[[], Tensor],
    box_weights: Callable[[], Tensor | float],
    unassigned: Tensor | float = 0.0,
) -> Tensor:
    """The diffs of YOLOv2's RegionLoss. The two functions may read what the grid has assigned."""
    p, sizes = ctx.proto.region_loss_param, Tensor.of(np.array(anchors, np.float32)) / grid.sides
    if not p.bias_match:
        own = Gather(1)(grid.boxes[..., 2:], ops.flatten(grid.nearby)[..., None])
        sizes = own.reshape((*grid.nearby.shape, 2))
    best = ops.argmax(shape_overlaps(grid.truths.boxes[:, :, None, 2:], sizes), 2, keepdims=True)
    grid.assign(ops.equal(best, arange(len(anchors))))
    chance = grid.objectness
    background = ops.where(grid.ignored(p.thresh), 0, chance * p.noobject_scale)
    objects = (
        ops.where(grid.assigned, object_errors() * p.object_scale, background)
        * chance
        * (1 - chance)
    )
    boxes = grid.offset_errors(grid.wanted_offsets, True) * (box_weights() * p.coord_scale)
    classes = (softmax(grid.raw[..., 5:]) - grid.wanted_class.astype(FLOAT32)) * p.class_scale
    return joined(
        [ops.where(grid.assigned, boxes, unassigned), objects, ops.where(grid.assigned, classes, 0)]
    )


def region_anchors(ctx: LayerContext) -> Anchors:
    block, p = "region_loss_param", ctx.proto.region_loss_param
    require_choice(ctx, block, "coords", 4)
    for name in ("softmax_tree", "class_map"):
        if getattr(p, name):
            message = f"YOLO9000's {name}, from the fork 'yolov2', is not supported"
            raise ctx.error(message, f"{block}.{name}", "remove it, to train flat classes")
    return anchors_of(ctx, block, range(p.num))


def listed_labels(shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The bottoms' shapes for the first build, when the labels' may be a placeholder."""
    return [shapes[0], (*shapes[0][:1], 5)]
