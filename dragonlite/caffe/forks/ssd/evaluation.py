"""SSD's DetectionEvaluate, which marks each detection as right or wrong."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import HostFunction, LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import overlaps
from dragonlite.caffe.forks.checks import require_positive, require_rows
from dragonlite.caffe.forks.ssd.tables import in_pixels, read_sizes
from dragonlite.caffe.formats.definition import NetDefinition
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape
from dragonlite.proto import Message

_BLOCK = "detection_evaluate_param"


def hits(
    boxes: Array, truths: Array, threshold: float, margin: float = 0, skipped: Array | None = None
) -> Array:
    """Rows of (true positive, false positive) for the boxes of one image and class, best first.

    A box that finds one of the `skipped` truths is neither.
    """
    marks = np.tile(np.array([0, 1], np.float32), (len(boxes), 1))
    if not len(truths):
        return marks
    table, found = overlaps(boxes[:, None], truths, margin), set()
    for row in np.flatnonzero(table.max(1) >= np.float32(threshold)):
        nearest = table[row].argmax()
        if skipped is not None and skipped[nearest]:
            marks[row] = 0, 0
        elif nearest not in found:
            marks[row] = 1, 0
            found.add(nearest)
    return marks


def evaluated(
    p: Message, classes: Iterable[int], detections: Array, truths: Array, margin: float = 0
) -> Array:
    """DetectionEvaluate's top, from `detections` and `truths` in SSD's rows of 7 and 8 numbers.

    It has a row of (-1, class, count of objects, -1, -1) for each class, and then one of (image,
    class, score, true positive, false positive) for each detection.
    """
    skipped = (truths[:, 7] != 0) & (not p.evaluate_difficult_gt)
    counts = [[-1, c, np.sum((truths[:, 1] == c) & ~skipped), -1, -1] for c in classes]
    rows = detections[np.lexsort((-detections[:, 2], detections[:, 1], detections[:, 0]))]
    starts = np.flatnonzero((rows[1:, :2] != rows[:-1, :2]).any(1)) + 1
    parts = [np.reshape(counts, (-1, 5))]
    for group in np.split(rows, starts) if len(rows) else ():
        own = (truths[:, :2] == group[0, :2]).all(1)
        marks = hits(group[:, 3:7], truths[own, 3:7], p.overlap_threshold, margin, skipped[own])
        parts.append(np.hstack([group[:, :3], marks]))
    return np.concatenate(parts)[None, None]


@layer("DetectionEvaluate", 2, 1, kind="operator", constants=range(2), scores_detections=True)
def detection_evaluate(ctx: LayerContext) -> LayerOp:
    p = ctx.proto.detection_evaluate_param
    require_positive(ctx, _BLOCK, "num_classes", "overlap_threshold")
    classes = [label for label in range(p.num_classes) if label != p.background_label_id]
    # A net that is only built needs no file.
    sizes, advance = functools.cache(lambda: read_sizes(p.name_size_file)), ctx.counter()

    def shapes(detections: Shape, truths: Shape) -> list[Sequence[Dim | None]]:
        require_rows(detections, 7, "detections")
        require_rows(truths, 8, "labels")
        return [(1, 1, None, 5)]

    def run(detections: Array, truths: Array) -> list[Array]:
        detections, truths = detections.reshape(-1, 7), truths.reshape(-1, 8)
        images = p.batch_size or int(max(x[:, 0].max(initial=0) for x in (detections, truths))) + 1
        detections, truths = detections[detections[:, 1] != -1], truths[truths[:, 0] != -1]
        if p.name_size_file:
            first = advance(images, len(sizes()))
            for image, rows in itertools.product(range(images), (detections, truths)):
                own, size = rows[:, 0] == image, sizes()[(first + image) % len(sizes())]
                rows[own, 3:7] = in_pixels(rows[own, 3:7], size, p.resize_param)
        return [evaluated(p, classes, detections, truths, margin=bool(p.name_size_file))]

    return HostFunction(run, shapes)


def amend(definition: NetDefinition, net: Message) -> None:
    """Tell each DetectionEvaluate the batch size: its bottoms have no rows for an empty image."""
    protos = [spec.proto for spec in definition.layers]
    batches = {top: x.data_param.batch_size for x in protos for top in x.top if not x.bottom}
    for proto in protos:
        p = proto.detection_evaluate_param
        if proto.type == "DetectionEvaluate" and p.name_size_file and not p.batch_size:
            p.batch_size = max(batches.get(name, 0) for name in [*proto.bottom, ""])
