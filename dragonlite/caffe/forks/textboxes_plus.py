"""TextBoxes++ (MhLiao/TextBoxes_plusplus), which finds text at any angle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import HostFunction, LayerOp
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import halves
from dragonlite.caffe.forks.ssd.output import as_top, detections_of
from dragonlite.caffe.forks.ssd.priors import box_sizes, interleaved, priors
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, product
from dragonlite.errors import warn
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor


@layer("PriorBox", bottoms=2, tops=1, constants=[0, 1])
def prior_box(ctx: LayerContext, features: Tensor, image: Tensor) -> Tensor:
    p, sizes = ctx.proto.prior_box_param, box_sizes(ctx, cut=True)
    heights = [p.offset, 1] if p.denser_prior_boxes else [p.offset]
    return interleaved([priors(ctx, features, image, sizes, (p.offset, y)) for y in heights])


def _outlines(moves: Array, boxes: Array, variances: Array) -> Array:
    """From eight moves, a quadrilateral's corners. From five, two corners and a height."""
    low, high = halves(boxes)
    steps = variances[:, :2] * (high - low)
    if moves.shape[1] == 8:
        return np.asarray(boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]] + moves * np.tile(steps, 4))
    height = np.exp(moves[:, 4:] * variances[:, 3:]) * (high - low)[:, 1:]
    return np.hstack([np.tile((low + high) / 2, 2) + moves[:, :4] * np.tile(steps, 2), height])


@layer("DetectionOutput", bottoms=3, tops=1, kind="operator", constants=range(3))
def detection_output(ctx: LayerContext) -> LayerOp:
    """SSD's rows, and then each box's outline."""
    p, detections = ctx.proto.detection_output_param, replace(detections_of(ctx), gives_priors=True)
    if not (detections.shared_boxes and detections.scaled and detections.coding == "CENTER_SIZE"):
        fix = "set share_location and code_type: CENTER_SIZE, without variance_encoded_in_target"
        raise ctx.error(
            "TextBoxes++ decodes outlines in one way only", "detection_output_param", fix
        )
    if p.save_output_param.output_directory:
        message = f"{ctx.origin('detection_output_param.save_output_param')}: no files are written"
        warn(message, "read the outlines from the top")
    extra = 8 if p.use_polygon else 5

    def shapes(offsets: Shape, scores: Shape, table: Shape) -> list[Sequence[Dim | None]]:
        count, fix = product(table[2:]) // 4, "check use_polygon and denser_prior_boxes"
        message = (
            f"the offsets have shape {{}}, but each image needs {4 + extra} for each of {{}} priors"
        )
        require_equal(product(offsets[1:]), count * (4 + extra), message, offsets, count, fix=fix)
        return [(1, 1, None, 7 + extra)]

    def run(offsets: Array, scores: Array, table: Array) -> list[Array]:
        moves = offsets.reshape(len(offsets), -1, 4 + extra)
        rows = detections(moves[..., :4].reshape(len(moves), -1), scores, table)
        images, chosen = rows[:, 0].astype(int), rows[:, 7].astype(int)
        outlines = _outlines(moves[images, chosen, 4:], *table[0, :2].reshape(2, -1, 4)[:, chosen])
        return [as_top(np.hstack([rows[:, :7], outlines]), len(offsets))]

    return HostFunction(run, shapes)
