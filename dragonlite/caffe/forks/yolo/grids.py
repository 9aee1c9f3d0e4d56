"""YOLO's predictions: each cell of a grid has a box, an objectness and classes for each anchor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.forks.boxes import Values, constant_like, corners, joined, library, reshaped
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.caffe.forks.ssd.output import as_top
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, product, symbol
from dragonlite.graph.op import Spec
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.suppression import best_first, suppress

#: The width and the height of each anchor, in cells.
Anchors = tuple[tuple[float, float], ...]


def anchors_of(ctx: LayerContext, block: str, numbers: Iterable[int], cell: float = 1) -> Anchors:
    """The anchors with these `numbers` among the `biases`, which have `cell` units to a cell."""
    require_positive(ctx, block, "biases")
    biases, wanted = getattr(ctx.proto, block).biases, list(numbers)
    if not wanted or 2 * max(wanted) + 2 > len(biases):
        message = f"it has {len(biases)} biases for the anchors {wanted}"
        raise ctx.error(message, f"{block}.biases", "give a width and a height for each anchor")
    return tuple((biases[2 * n] / cell, biases[2 * n + 1] / cell) for n in wanted)


def require_grid(shape: Sequence[Dim], anchors: int, classes: int) -> None:
    message = (
        f"a bottom of shape {{}} does not have {anchors} anchors with 5 + {classes} channels each"
    )
    fix = "make the last convolution's num_output agree with the anchors and the classes"
    require_equal(len(shape), 4, message, tuple(shape), fix=fix)
    require_equal(shape[1], anchors * (5 + classes), message, tuple(shape), fix=fix)


def by_cell(x: Values, anchors: int) -> Values:
    """An NCHW grid as (images, rows, columns, anchors, 5 + classes)."""
    images, channels, height, width = x.shape
    return x.reshape((images, anchors, channels // anchors, height, width)).transpose(
        (0, 3, 4, 1, 2)
    )


def sigmoid(x: Values) -> Values:
    return ops.sigmoid(x) if isinstance(x, Tensor) else np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Values) -> Values:
    if isinstance(x, Tensor):
        return ops.softmax(x, -1)
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def predicted_boxes(cells: Values, anchors: Anchors) -> Values:
    """The boxes of `by_cell`'s predictions, as (x, y, width, height) in shares of the image."""
    _, height, width, _, _ = cells.shape
    xp, sizes = library(cells), constant_like(anchors, cells)
    columns, rows = (xp.arange(side).astype(FLOAT32) for side in (width, height))
    x = (sigmoid(cells[..., 0:1]) + columns.reshape((-1, 1, 1))) / width
    y = (sigmoid(cells[..., 1:2]) + rows.reshape((-1, 1, 1, 1))) / height
    extent = xp.exp(cells[..., 2:4]) * sizes
    boxes: Values = joined([x, y, extent[..., :1] / width, extent[..., 1:] / height])
    return boxes


@dataclass(frozen=True)
class GridDetections(LayerOp):
    """SSD's rows for the boxes of some grids, best first. A box removes others of any class.

    The forks mix up the images of a batch; here each has its own rows.
    """

    #: The anchors of each bottom's grid.
    anchors: tuple[Anchors, ...]
    classes: int
    #: YOLOv2 gives a box its likeliest class by a softmax. YOLOv3 scores each class by itself.
    exclusive: bool
    min_score: float
    max_overlap: float
    #: Whether the rows number the classes from 1 and have corners, or from 0 and have centres.
    as_in_ssd: bool = True

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        for shape, anchors in zip(shapes, self.anchors, strict=False):
            require_grid(shape, len(anchors), self.classes)
            require_equal(
                shape[0],
                shapes[0][0],
                "two of its bottoms have shapes {} and {}",
                shapes[0],
                shape,
                fix="give grids of one batch",
            )
        return [(1, 1, 1, 7)]

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        return [Spec((1, 1, symbol("the count of detections", 1), 7), FLOAT32)]

    def candidates(self, *inputs: Values) -> tuple[Values, Values]:
        """The boxes about their centres, as (images, count, 4), and the score of each class."""
        boxes, scores = [], []
        for x, anchors in zip(inputs, self.anchors, strict=False):
            cells = by_cell(x, len(anchors))
            chances = (softmax if self.exclusive else sigmoid)(cells[..., 5:])
            if self.exclusive:
                chances = library(x).where(chances >= chances.max(-1, keepdims=True), chances, 0)
            count = product(cells.shape[1:4])
            boxes.append(reshaped(predicted_boxes(cells, anchors), x.shape[0], count, 4))
            scores.append(
                reshaped(chances * sigmoid(cells[..., 4:5]), x.shape[0], count, self.classes)
            )
        return joined(boxes, 1), joined(scores, 1)

    def reference(self, *inputs: Array) -> Any:
        self.initial_shapes(*(x.shape for x in inputs))
        found = [np.empty((0, 7), np.float32)]
        with np.errstate(all="ignore"):
            for image, (boxes, scores) in enumerate(zip(*self.candidates(*inputs), strict=True)):
                places, labels = np.nonzero(scores > self.min_score)
                order = best_first(scores[places, labels])
                order = order[suppress(corners(boxes[places[order]]).T, self.max_overlap)]
                places, labels = places[order], labels[order]
                shown = corners(boxes[places]) if self.as_in_ssd else boxes[places]
                columns = [
                    np.full(len(order), image),
                    labels + self.as_in_ssd,
                    scores[places, labels],
                    shown,
                ]
                found.append(np.column_stack(columns).astype(np.float32))
        return [as_top(np.concatenate(found), len(inputs[0]))]
