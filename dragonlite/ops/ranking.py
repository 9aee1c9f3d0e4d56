"""The largest elements and their indices. NaN ranks above every number, as in NumPy."""

from __future__ import annotations

import math
from typing import Any

from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import Dim, smaller
from dragonlite.errors import ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import as_dims, normalize_axis
from dragonlite.graph.primitives.arithmetic import mirrored
from dragonlite.graph.primitives.gather import Gather, ScatterAdd, take_unchecked
from dragonlite.graph.primitives.ranking import TopIndices
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import equal, not_equal, where
from dragonlite.ops.array import along, arange, flip, full
from dragonlite.ops.settings import number, whole_number


@graph_function
def _top_indices(x: Tensor, k: int, axis: int, last_wins: bool) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    as_dims([k], "k")  # refuses a float
    if k < 1:
        raise ShapeError(f"cannot take the top {k} elements", fix="ask for 1 or more")
    message = f"cannot take the top {k} of {{}} elements"
    require_at_least(size, k, message, size, fix="ask for fewer, or use another axis")
    if k > 1:
        return TopIndices(axis, k, last_wins)(x)
    # Two reductions run in vectors, and share a long row out among the threads.
    winners = equal(x, x.max(axis, keepdims=True)) | not_equal(x, x)
    places = along(arange(size), axis, x.ndim)
    if last_wins:
        return where(winners, places, 0).max(axis, keepdims=True)
    return -where(winners, -places, -size).max(axis, keepdims=True)


def best_indices(rows: Tensor, count: Dim | None = None) -> Tensor:
    """The indices of each row's highest elements, best first: all, or at most `count`."""
    size = rows.shape[-1]
    most: Any = size if count is None else smaller(size, count)
    return TopIndices(rows.ndim - 1, most, False)(rows)


def among_best(rows: Tensor, count: Tensor | Dim, most: Dim | None = None) -> Tensor:
    """A mask of each row's `count` highest elements, of which none is -inf.

    A tensor has a count for each row, with a last axis of 1; none is above `most`.
    """
    axis, order = rows.ndim - 1, best_indices(rows, most if isinstance(count, Tensor) else count)
    chosen = Gather(axis)(rows, order) > -math.inf
    if isinstance(count, Tensor):
        chosen = chosen & (arange(order.shape[axis]) + 1 <= count)
    return ScatterAdd(axis, rows.shape[axis])(chosen.astype(FLOAT32), order) > 0


@graph_function
def _values_at(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return Gather(normalize_axis(axis, x.ndim))(x, indices)


def top_k(x: Tensor, k: int, axis: int = -1, last_wins: bool = False) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis`, best first, and their int64 indices.

    Of equal elements the first ranks highest, unless `last_wins`. A row costs at most its
    length times log `k`.
    """
    indices = _top_indices(x, k, axis, last_wins)
    return _values_at(x, indices, axis), indices


@graph_function
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 index of the first maximum along `axis`, or in the flattened tensor."""
    if axis is None:
        return argmax(x.reshape((x.size,)), 0).reshape((1,) * x.ndim if keepdims else ())
    axis = normalize_axis(axis, x.ndim)
    index = _top_indices(x, 1, axis, last_wins=False)
    return index if keepdims else index.reshape(x.shape[:axis] + x.shape[axis + 1 :])


@graph_function
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return argmax(mirrored(x), axis, keepdims)


@graph_function
def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The int64 indices that sort `x` along `axis`. Equal elements keep their order."""
    axis = normalize_axis(axis, x.ndim)
    size: Any = x.shape[axis]
    if size == 0:
        return full(0, x.shape, INT64)
    falling = TopIndices(axis, size, not descending)(x)
    return falling if descending else flip(falling, axis)


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    return _values_at(x, argsort(x, axis, descending), axis)


@graph_function
def nms(boxes: Tensor, scores: Tensor, max_overlap: float, limit: int | None = None) -> Tensor:
    """The indices of the boxes that no better survivor overlaps by more, best first.

    `boxes` are rows of (left, top, right, bottom). An overlap is intersection over union.
    """
    message, fix = "the boxes have shape {}, and the scores {}", "give (count, 4) and (count,)"
    require_same_shape(
        boxes.shape, (*scores.shape[:1], 4), message, boxes.shape, scores.shape, fix=fix
    )
    require_equal(scores.ndim, 1, message, boxes.shape, scores.shape, fix=fix)
    order, count = argsort(scores, descending=True), scores.shape[0]
    most = count if limit is None else smaller(count, whole_number(limit, "limit", 0))
    ranked = (take_unchecked(x, order, 0)[None].astype(FLOAT32) for x in (boxes, scores))
    return order[Survivors(number(max_overlap, "max_overlap", 0), most)(*ranked)[0]]
