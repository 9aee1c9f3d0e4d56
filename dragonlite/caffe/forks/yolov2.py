"""caffe-yolov2 (gklz1982/caffe-yolov2), whose labels are rows of (class, x, y, width, height)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.data.datum import image_of, parse_datum
from dragonlite.caffe.data.entries import Stored
from dragonlite.caffe.data.interpolation import resampled
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.samples import Sample, SampleSource
from dragonlite.caffe.data.source import BatchSource, require_settings
from dragonlite.caffe.data.transform import ImageTransform, Window, color_of, crop_of
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import HostFunction, LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import corners, overlaps
from dragonlite.caffe.forks.checks import require_choice, require_positive, require_rows
from dragonlite.caffe.forks.gradients import passes_so_far
from dragonlite.caffe.forks.ssd.evaluation import evaluated, hits
from dragonlite.caffe.forks.yolo.grids import (
    GridDetections,
    anchors_of,
    by_cell,
    predicted_boxes,
    require_grid,
    sigmoid,
    softmax,
)
from dragonlite.caffe.forks.yolo.training import (
    Grid,
    listed_labels,
    listed_truths,
    region_anchors,
    region_diffs,
)
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, product
from dragonlite.errors import FormatError, NetError, ShapeError
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.suppression import best_first, suppress
from dragonlite.proto import Message

# The rows of labels that each image has; those beyond its objects are zeros.
_SLOTS = 30
# For so many images, each box that answers for no object is drawn weakly towards its anchor.
_WARM_UP_IMAGES, _WARM_UP_WEIGHT = 12800, 0.01
_LEAST_EVALUATED_SCORE = 0.005


@layer("RegionLoss", 2, 1, loss=True, constants=[1], first_shapes=listed_labels)
def region_loss(ctx: LayerContext, x: Tensor, labels: Tensor) -> Tensor:
    classes, anchors = ctx.proto.region_loss_param.num_class, region_anchors(ctx)
    grid = Grid(x, anchors, listed_truths(labels, x.shape[0], classes), classes)
    warming = (passes_so_far(ctx) + 1) * x.shape[0] <= _WARM_UP_IMAGES
    centred_anchor = Tensor.of(np.array([0.5, 0.5, 0, 0], np.float32))
    pull = ops.where(warming, grid.offset_errors(centred_anchor, True) * _WARM_UP_WEIGHT, 0)
    diffs = region_diffs(ctx, grid, anchors, lambda: grid.objectness - 1, lambda: 1.0, pull)
    return grid.loss((diffs * diffs).sum(), diffs)


@layer("DetectionOutput", (1, 2), 1, kind="operator", constants=range(2))
def detection_output(ctx: LayerContext) -> LayerOp:
    """YOLOv2's detections. Suppression takes the best box first; the fork goes by cells."""
    block, p = "detection_output_param", ctx.proto.detection_output_param
    require_choice(ctx, block, "coords", 4)
    classes = p.num_classes if p.HasField("num_classes") else 20
    least = p.confidence_threshold if p.HasField("confidence_threshold") else 0.01
    anchors = anchors_of(ctx, block, range(p.num_box))
    return GridDetections((anchors,), classes, True, least, p.nms_threshold, as_in_ssd=False)


def listed_rows(labels: Array) -> Array:
    """Each image's rows of (class, x, y, width, height), as SSD's rows."""
    if labels.size % (5 * max(len(labels), 1)):
        fix = "give each image rows of (class, x, y, width, height)"
        raise ShapeError(f"the labels have shape {labels.shape}", fix=fix)
    table = labels.reshape(len(labels), -1, 5)
    images, slots = np.nonzero(table[..., 3])
    rows, zeros = table[images, slots], np.zeros(len(images))
    return np.column_stack([images, rows[:, 0], zeros, corners(rows[:, 1:]), zeros])


@layer("DetectionEvaluate", 2, 1, kind="operator", constants=range(2), scores_detections=True)
def detection_evaluate(ctx: LayerContext) -> LayerOp:
    p = ctx.proto.detection_evaluate_param
    require_positive(ctx, "detection_evaluate_param", "num_classes", "overlap_threshold")

    def shapes(detections: Shape, labels: Shape) -> list[Sequence[Dim | None]]:
        require_rows(detections, 7, "detections")
        return [(1, 1, None, 5)]

    def run(detections: Array, labels: Array) -> list[Array]:
        rows = detections.reshape(-1, 7)
        rows = np.hstack([rows[:, :3], corners(rows[:, 3:])])[rows[:, 1] != -1]
        return [evaluated(p, range(p.num_classes), rows, listed_rows(labels))]

    return HostFunction(run, shapes)


def grid_evaluation(ctx: LayerContext, as_ssd_rows: Callable[[Array], Array]) -> LayerOp:
    """For each image, its count of each class; then (class, score, hit, miss) for each box kept."""
    p = ctx.proto.eval_detection_param
    anchors = anchors_of(ctx, "eval_detection_param", range(p.num_object))

    def shapes(grid: Shape, *others: Shape) -> list[Sequence[Dim | None]]:
        require_grid(grid, len(anchors), p.num_class)
        return [(grid[0], p.num_class + product(grid[2:]) * len(anchors) * 4)]

    def marked(cells: Array, truths: Array) -> Array:
        boxes = corners(predicted_boxes(cells[None], anchors)).reshape(-1, 4)
        raw = cells.reshape(len(boxes), -1)
        chances, objectness = softmax(raw[:, 5:]), sigmoid(raw[:, 4])
        scores = [objectness, chances.max(1), objectness * chances.max(1)][p.score_type]
        kept = best_first(scores)
        kept = kept[suppress(boxes[kept].T, p.nms)] if p.nms >= 0 else kept
        kept, labels = kept[scores[kept] >= _LEAST_EVALUATED_SCORE], chances.argmax(1)
        classes = truths[:, 1].clip(0, p.num_class).astype(int)
        parts = [np.bincount(classes, minlength=p.num_class)[: p.num_class]]
        for label in np.unique(labels[kept]):
            own, theirs = kept[labels[kept] == label], truths[truths[:, 1] == label, 3:7]
            marks = hits(boxes[own], theirs, p.threshold)
            if len(theirs):  # the fork counts a box far from every object of its class as no miss
                marks[overlaps(boxes[own, None], theirs).max(1) < p.threshold] = 0
            parts.append(np.column_stack([labels[own], scores[own], marks]).ravel())
        return np.concatenate(parts)

    def run(grid: Array, labels: Array, *others: Array) -> list[Array]:
        top = np.zeros((len(grid), p.num_class + grid[0, 0].size * len(anchors) * 4))
        truths = as_ssd_rows(labels)
        for image, cells in enumerate(by_cell(grid, len(anchors))):
            row = marked(cells, truths[truths[:, 0] == image])
            top[image, : len(row)] = row
        return [top]

    return HostFunction(run, shapes)


@layer("EvalDetection", (2, 3), 1, kind="operator", constants=range(3))
def eval_detection(ctx: LayerContext) -> LayerOp:
    return grid_evaluation(ctx, listed_rows)


class _BoxSource(SampleSource):
    """Reads encoded Datums, with (class, difficult, x, y, width, height) in `float_data`."""

    def __init__(self, ctx: LayerContext):
        proto, p = ctx.proto, ctx.proto.data_param
        require_settings(proto, "data_param", "source", "batch_size")
        if proto.transform_param.mirror or any(crop_of(proto.transform_param)):
            fix = "remove them: in training the layer makes crops of its own"
            raise NetError("the fork's boxes follow neither mirror nor crop_size", fix=fix)
        self._transform = ImageTransform(proto.transform_param, ctx.phase)
        self._color = color_of(proto.transform_param)
        self._training, self._copies = ctx.training, len(proto.top) - 1
        super().__init__(proto, Stored(p.source, p.backend, p.shuffle), p.batch_size, p.rand_skip)

    def sample(self, entry: bytes, rng: np.random.Generator, place: Place) -> Sample:
        datum = parse_datum(entry)
        if not datum.encoded or len(datum.float_data) % 6:
            fix = "store an encoded image, and 6 numbers in float_data for each object"
            raise FormatError("it is not an image with boxes", fix=fix)
        image = image_of(datum, self._color)
        rows = np.array(datum.float_data, np.float32).reshape(-1, 6)[:, [0, 2, 3, 4, 5]]
        if self._training:
            image, rows = _random_part(image, rows, rng)
        labels = np.zeros((_SLOTS, 5), np.float32)
        labels[: len(rows)] = rows[:_SLOTS]
        return [self._transform.drawn(image, rng), *[labels.ravel()] * self._copies]


def _random_part(image: Array, rows: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Most of the image, stretched back to its size, with the objects whose centres are in it."""
    sides = np.array(image.shape[:0:-1])
    pixels = np.floor(rows[:, 1:] * np.tile(sides, 2))
    for _ in range(100):  # the fork never gives up
        size = np.maximum((sides * (1 - rng.integers(30) / 100)).astype(int) - 1, 1)
        corner = rng.integers(np.maximum(sides - size, 1))
        moved = (pixels - np.r_[corner, 0, 0]) / np.tile(size, 2)
        if (kept := ((moved[:, :2] >= 0) & (moved[:, :2] < 1)).all(1)).any():
            part = Window(corner[1], corner[0], size[1], size[0], False).of(image)
            return resampled(part, sides[1], sides[0]), np.column_stack([rows[:, 0], moved])[kept]
    return image, rows


def _assumed_tops(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The images are 32 times the grid's `side`."""
    side = 32 * max(proto.data_param.side, default=0)
    return [
        (*images[:2], side, side) if side else images,
        *[(images[0], _SLOTS * 5)] * len(proto.top),
    ]


@layer(
    "BoxData", 0, (1, None), kind="source", source_block="data_param", assumed_shapes=_assumed_tops
)
def box_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _BoxSource(ctx))
