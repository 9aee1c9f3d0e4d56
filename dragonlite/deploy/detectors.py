"""The host layers that pick boxes or samples, rebuilt from operators around a compiled suppression.

On the host they rank first and decode few boxes. Here every box is decoded, and masks choose.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.filtering import Filter
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.forks.boxes import corners, decoded, halves
from dragonlite.caffe.forks.dragon.regions import PyramidProposal
from dragonlite.caffe.forks.rcnn.proposal import Proposal
from dragonlite.caffe.forks.ssd.output import DetectionOutput
from dragonlite.caffe.forks.yolo.grids import GridDetections
from dragonlite.core.dtypes import BOOL, FLOAT32
from dragonlite.core.sizes import Dim, product, smaller
from dragonlite.errors import blaming
from dragonlite.graph.multiple import Item
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.gather import Gather, ScatterAdd, take_unchecked
from dragonlite.graph.primitives.nonzero import TruePlaces
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.specialization import StandIn
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, on_inputs
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.detection import Detections
from dragonlite.ops.proposals import AnchorGrid, Proposals, Propose
from dragonlite.ops.ranking import best_indices

_NEVER = -math.inf  # the score of a box that is out


def _join(axis: int, *parts: Tensor) -> Tensor:
    return Concat(axis % parts[0].ndim)(*parts) if len(parts) > 1 else parts[0]


def _moved(centre: Tensor, size: Tensor, moves: Tensor) -> Tensor:
    shift, growth = halves(moves)
    centre, half = shift * size + centre, ops.exp(growth) * size / 2
    return _join(-1, centre - half, centre + half)


def _picked(boxes: Tensor, indices: Tensor) -> Tensor:
    return Gather(1)(boxes, indices.reshape((*indices.shape, 1)))


def _kept(
    boxes: Tensor, scores: Tensor, overlap: float, limit: int | None, margin: int, eta: float = 1
) -> Tensor:
    """A mask of the boxes, sorted by score, that survive non-maximum suppression."""
    # ONNX would turn an inside-out box the right way, where we give it no area.
    first, last = halves(boxes)
    boxes = _join(-1, first, ops.maximum(last + margin if margin else last, first))
    return Survivors(overlap, scores.shape[1] if limit is None else limit, eta)(boxes, scores)


def _rows(mask: Tensor, *columns: Tensor) -> Tensor:
    """A table with a row for each true element of `mask`.

    Each of `columns` has the mask's axes, and then its own width.
    """
    parts = [x.astype(FLOAT32).broadcast_to((*mask.shape, x.shape[-1])) for x in columns]
    table = _join(-1, *parts)
    return take_unchecked(table.reshape((mask.size, table.shape[-1])), TruePlaces()(mask), 0)


def _decoded(d: Detections, offsets: Tensor, priors: Tensor) -> Tensor:
    """The boxes that `offsets` make of the priors, as (images, 1 or classes, priors, 4)."""
    count = product(priors.shape[2:]) // 4
    first = narrow(priors, 0, 0, 1)
    moves = offsets.reshape((offsets.shape[0], count, 1 if d.shared_boxes else d.classes, 4))
    moves = moves.transpose((0, 2, 1, 3))
    if d.scaled:
        moves = moves * narrow(first, 1, 1, 1).reshape((count, 4))
    boxes = decoded(narrow(first, 1, 0, 1).reshape((count, 4)), moves, d.coding)
    return ops.clip(boxes, 0, 1) if d.clip else boxes


def _detections(d: Detections, offsets: Tensor, scores: Tensor, priors: Tensor) -> Tensor:
    """DetectionOutput's top, from operators."""
    boxes = _decoded(d, offsets, priors)
    images, count, classes = boxes.shape[0], boxes.shape[2], d.classes
    scores = scores.reshape((images, count, classes)).transpose((0, 2, 1))
    is_object = ops.not_equal(along(arange(classes), 1, 3), d.background)
    scores = ops.where((scores > d.min_score) & is_object, scores, _NEVER)
    scores = scores.reshape((images * classes, count))

    indices = best_indices(scores, d.per_class)
    each = indices.shape[1]
    scores = Gather(1)(scores, indices)
    if d.shared_boxes:
        boxes = _picked(
            boxes.reshape((images, count, 4)), indices.reshape((images, classes * each))
        )
    else:
        boxes = _picked(boxes.reshape((images * classes, count, 4)), indices)
    kept = _kept(
        boxes.reshape((images * classes, each, 4)), scores, d.max_overlap, d.per_image, 0, d.eta
    )
    if d.per_image is not None:
        alive = ops.where(kept, scores, _NEVER).reshape((images, classes * each))
        best = best_indices(alive, d.per_image)
        ranked = ScatterAdd(1, classes * each)(full(1, best.shape, FLOAT32), best)
        kept = kept & (ranked > 0).reshape(kept.shape)

    grid = images, classes, each
    numbers = along(arange(images), 0, 4), along(arange(classes), 1, 4)
    rows = _rows(
        kept.reshape(grid), *numbers, scores.reshape((*grid, 1)), boxes.reshape((*grid, 4))
    )
    return _as_top(rows, images)


def _as_top(rows: Tensor, images: Dim) -> Tensor:
    """Rows of detections as SSD's top."""
    blank = images - smaller(rows.shape[0], 1) * images  # with no box, a row of -1 for each image
    blanks = _join(1, along(arange(blank), 0, 2).astype(FLOAT32), full(-1, (blank, 6), FLOAT32))
    rows = _join(0, rows, blanks)
    return rows.reshape((1, 1, *rows.shape))


def _grid_detections(op: GridDetections, inputs: Sequence[Tensor]) -> Tensor:
    """The top of YOLO's output layers, from operators."""
    boxes, scores = op.candidates(*inputs)
    images = boxes.shape[0]
    scores = ops.where(scores > op.min_score, scores, _NEVER).reshape(
        (images, product(scores.shape[1:]))
    )
    order = best_indices(scores)
    boxes, scores = _picked(boxes, order // op.classes), Gather(1)(scores, order)
    kept = _kept(corners(boxes), scores, op.max_overlap, None, 0)
    labels = order % op.classes + int(op.as_in_ssd)
    columns = labels[..., None], scores[..., None], corners(boxes) if op.as_in_ssd else boxes
    return _as_top(_rows(kept, along(arange(images), 0, 3), *columns), images)


def _anchors(grid: AnchorGrid, features: Tensor) -> Tensor:
    """A feature map's anchors as rows of (x, y, width, height), by anchor, row and column."""
    cells = len(grid.sizes), *features.shape[2:]
    x, y = (
        along(arange(cells[axis]).astype(FLOAT32) * grid.stride + grid.base / 2, axis, 4)
        for axis in (2, 1)
    )
    sizes = Tensor.of(np.array(grid.sizes, np.float32).reshape(-1, 1, 1, 2))
    parts = [part.broadcast_to((*cells, part.shape[3])) for part in (x, y, sizes)]
    return _join(3, *parts).reshape((product(cells), 4))


def _proposals(p: Proposals, inputs: Sequence[Tensor]) -> Tensor:
    """Region proposals from operators, as rows of (image, left, top, right, bottom, score)."""
    scores, offsets, im_info = inputs[-3:]
    anchors = _join(0, *map(_anchors, p.grids, inputs))
    images, count, total = scores.shape[0], anchors.shape[0], product(scores.shape[1:])
    scores = narrow(scores.reshape((images, total)), 1, total - count, count)
    if len(p.grids) == 1:
        moves = offsets.reshape((images, len(p.grids[0].sizes), 4, product(inputs[0].shape[2:])))
    else:
        moves = offsets.reshape((images, 1, 4, count))
    boxes = _moved(*halves(anchors), moves.transpose((0, 1, 3, 2)).reshape((images, count, 4)))
    im_info = im_info.reshape((images, 1, im_info.size // images))
    height, width, scale = (narrow(im_info, 2, i, 1) for i in range(3))
    boxes = ops.maximum(ops.minimum(boxes, _join(2, width, height, width, height) - 1), 0)
    first, last = halves(boxes)
    large = (last - first + 1 >= p.min_size * scale).astype(FLOAT32).sum(2) > 1

    if p.keeps_small:
        indices = best_indices(scores, p.before)
        boxes, scores = _picked(boxes, indices), Gather(1)(scores * large, indices)
    else:
        scores = ops.where(large, scores, _NEVER)
    indices = best_indices(scores, p.before)
    boxes, scores = _picked(boxes, indices), Gather(1)(scores, indices)
    kept = _kept(boxes, scores, p.max_overlap, p.after, margin=1)
    return _rows(kept, along(arange(images), 0, 3), boxes, scores.reshape((*scores.shape, 1)))


def _at_level(op: PyramidProposal, level: int, regions: Tensor) -> Tensor:
    """The regions that go to this level of a pyramid, or else one tiny region."""
    width, height = (regions[:, 3 + axis] - regions[:, 1 + axis] + 1 for axis in range(2))
    side = ops.sqrt(ops.maximum(width * height, 1))
    exact = op.canonical_level + ops.log(side / op.canonical_size) / math.log(2)
    exact = ops.clip(exact, op.levels[0], op.levels[-1])
    share = _rows((exact >= level) & (exact < level + 1), regions)
    tiny = Tensor.of(np.array([[0, 0, 0, 1, 1]], np.float32))
    return _join(0, share, tiny.broadcast_to((1 - smaller(share.shape[0], 1), 5)))


def _layer_results(op: LayerOp, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    if isinstance(op, DetectionOutput):
        return [_detections(op.detections, *op.prepared(*inputs))]
    if isinstance(op, GridDetections):
        return [_grid_detections(op, inputs)]
    if isinstance(op, Proposal):
        rows = _proposals(op.proposals, inputs)
        if isinstance(op, PyramidProposal):
            return [_at_level(op, level, narrow(rows, 1, 0, 5)) for level in op.levels]
        return [narrow(rows, 1, 0, 5), narrow(rows, 1, 5, 1)]
    if isinstance(op, Filter):
        selected = TruePlaces()(ops.not_equal(inputs[-1], 0))
        return [*(take_unchecked(x, selected, 0) for x in inputs[:-1]), selected]
    return None


def without_host_layers(roots: Sequence[Tensor], leaves: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """`roots` with each host layer that has a compiled form replaced by that form.

    `leaves` maps the old inputs to new ones. Of the built-in detectors' host work, only
    `TruePlaces` is left.
    """
    done, results = dict(leaves), dict[Tensor, list[Tensor]]()
    for node in ancestors(roots, leaves):
        if node in done or (op := node.op) is None:
            continue
        inputs, new = [done.get(x, x) for x in node.inputs], None
        with origin_scope(node.origin), blaming(node.origin):
            if isinstance(op, LayerOp) and (found := _layer_results(op, inputs)):
                results[node] = found
            elif isinstance(op, Item) and node.inputs[0] in results:
                new = results[node.inputs[0]][op.index]
            elif isinstance(op, Propose):
                new = narrow(_proposals(op.proposals, inputs), 1, 0, 5)
            elif isinstance(op, TruePlaces) and (inputs[0].op is None or inputs[0].dtype != BOOL):
                inputs = [ops.not_equal(inputs[0], 0)]
            # Later operators name its sizes by the symbols of the operator's own result.
            done[node] = on_inputs(node, inputs) if new is None else StandIn(node.shape, False)(new)
    return [done.get(root, root) for root in roots]
