"""Suppression, and pooling of regions, to ONNX and from it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, FLOAT32, INT32, INT64
from dragonlite.core.sizes import larger, smaller
from dragonlite.errors import ExportError
from dragonlite.graph.op import Op
from dragonlite.graph.primitives.bins import BinMaxIndex, BinSum
from dragonlite.graph.primitives.gather import Gather, take_unchecked
from dragonlite.graph.primitives.nonzero import TruePlaces
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue, StepResults
from dragonlite.onnx.reader import Node, reads, unsupported
from dragonlite.onnx.writer import Writer, rule


@rule(Survivors)
def _survivors(w: Writer, op: Survivors, y: Tensor, boxes: Tensor, scores: Tensor) -> OnnxValue:
    if op.eta < 1 and op.max_overlap > 0.5:
        message = "ONNX has no suppression whose threshold adapts"
        raise ExportError(message, fix="remove eta from nms_param")
    chosen = w.add(
        "NonMaxSuppression",
        *(w[boxes], w.add("Unsqueeze", w[scores], [1]), w.sizes.size(op.limit)),
        w.constant([min(op.max_overlap, 1)], FLOAT32),
        w.constant([np.finfo(np.float32).min], FLOAT32),
        dtype=INT64,
    )
    indices = w.add("Gather", chosen, [0, 2], axis=1)  # of (group, class, box)
    ones = w.add("Expand", w.constant(1), w.add("Shape", chosen, start=0, end=1))
    zeros = w.add("Expand", w.constant(0), w.sizes.vector(y.shape))
    return w.cast(w.add("ScatterND", zeros, indices, ones), BOOL)


@rule(BinSum)
def _bin_sum(w: Writer, op: Op, y: Tensor, x: Tensor, images: Tensor, *bins: Tensor) -> OnnxValue:
    planes, numbers, down, across = (w[t] for t in (x, images, *bins[2:]))
    across = w.add("Transpose", across, perm=(0, 2, 1))

    def step(region: OnnxValue) -> StepResults:
        image = w.add("Gather", planes, w.add("Gather", numbers, region))
        rows = w.add("MatMul", w.add("Gather", down, region), image)
        return [], [w.add("MatMul", rows, w.add("Gather", across, region))]

    return w.reshape(w.loop(w.sizes.size(y.shape[0]), [], step)[0], y.shape)


def _covered(w: Writer, extents: OnnxValue, size: OnnxValue) -> tuple[OnnxValue, OnnxValue]:
    """The pixels that any of these bins covers, at least one; and a mask of each bin's own."""
    starts, stops = (w.add("Gather", extents, [side], axis=1) for side in (0, 1))
    first = w.add("Min", w.add("ReduceMin", starts, keepdims=0), w.add("Sub", size, 1))
    stop = w.add("Max", w.add("ReduceMax", stops, keepdims=0), w.add("Add", first, 1))
    pixels = w.add("Range", first, stop, 1)
    inside = w.test("LessOrEqual", starts, pixels), w.test("Less", pixels, stops)
    return pixels, w.add("And", *inside, dtype=BOOL)


@rule(BinMaxIndex)
def _bin_max_index(w: Writer, op: Op, y: Tensor, x: Tensor, *regions: Tensor) -> OnnxValue:
    planes, whole = w[x], [w[t] for t in regions]
    height, width = map(w.sizes.scalar, x.shape[2:])

    def step(region: OnnxValue) -> StepResults:
        image, rows, columns = (w.add("Gather", t, region) for t in whole)
        (ys, in_row), (xs, in_column) = _covered(w, rows, height), _covered(w, columns, width)
        box = w.add(
            "Gather", w.add("Gather", w.add("Gather", planes, image), ys, axis=1), xs, axis=2
        )
        # The best of each row within each column of bins, and then the best of those rows.
        lines = w.where(in_column, w.add("Unsqueeze", box, [2]), -math.inf)
        across = w.add("ArgMax", lines, dtype=INT64, axis=3, keepdims=0)
        best = w.add("Unsqueeze", w.add("ReduceMax", lines, [3], keepdims=0), [1])
        cells = w.where(w.add("Unsqueeze", in_row, [2]), best, -math.inf)
        down = w.add("ArgMax", cells, dtype=INT64, axis=2, keepdims=0)
        column = w.add("Gather", xs, w.add("GatherElements", across, down, axis=1))
        row = w.add("Add", w.add("Mul", image, height), w.add("Gather", ys, down))
        found = w.test("Less", -math.inf, w.add("ReduceMax", cells, [2], keepdims=0))
        return [], [w.where(found, w.add("Add", w.add("Mul", row, width), column), -1)]

    return w.cast(w.reshape(w.loop(w.sizes.size(y.shape[0]), [], step)[0], y.shape), INT32)


@reads("NonMaxSuppression")
def _read_suppression(
    n: Node,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    max_overlap: Tensor | None = None,
    min_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    first, last = boxes[..., :2], boxes[..., 2:]
    first, last = (first - last / 2, first + last / 2) if center_point_box else (first, last)
    corners = ops.concat([ops.minimum(first, last), ops.maximum(first, last)], 2)
    images, classes, count = scores.shape
    scores = (
        scores
        if min_score is None
        else ops.where(scores > min_score.reshape(()), scores, -math.inf)
    )
    order = ops.argsort(scores, descending=True)
    ranked = Gather(1)(corners, order.reshape((images, classes * count, 1)))
    most = smaller(count, 0 if limit is None else larger(n.dims(limit)[0], 0))
    kept = Survivors(0 if max_overlap is None else n.number(max_overlap), most)(
        ranked.reshape((images * classes, count, 4)),
        Gather(2)(scores, order).reshape((images * classes, count)),
    )
    places = TruePlaces()(kept)
    return ops.stack(
        [
            places // (classes * count),
            places // count % classes,
            take_unchecked(order.ravel(), places, 0),
        ],
        1,
    )


@reads("MaxRoiPool")
def _read_roi_pool(
    n: Node, x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1
) -> Tensor:
    return ops.roi_pool(x, rois, pooled_shape, spatial_scale)


@reads("RoiAlign")
def _read_roi_align(
    n: Node,
    x: Tensor,
    corners: Tensor,
    images: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    if mode != "avg":
        raise unsupported(f"the mode {mode!r}")
    rois = ops.concat([images[:, None].astype(corners.dtype), corners], 1)
    aligned = n.version >= 16 and coordinate_transformation_mode == "half_pixel"
    return ops.roi_align(
        x, rois, (output_height, output_width), spatial_scale, sampling_ratio, aligned
    )
