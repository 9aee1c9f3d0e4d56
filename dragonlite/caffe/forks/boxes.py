"""Arithmetic on boxes, whose last axis has their four numbers. It takes tensors or arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from dragonlite import ops
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full

Values = TypeVar("Values", Tensor, Array)


def library(values: Tensor | Array) -> Any:
    """`ops` or NumPy, which spell `exp`, `log`, `where`, `maximum` and `minimum` alike."""
    return ops if isinstance(values, Tensor) else np


def joined(parts: Sequence[Values], axis: int = -1) -> Values:
    join = ops.concat if isinstance(parts[0], Tensor) else np.concatenate
    result: Values = cast(Any, join)(parts, axis)
    return result


def reshaped(values: Values, *shape: Dim) -> Values:
    result: Values = cast(Any, values).reshape(shape)
    return result


def exp(values: Values) -> Values:
    result: Values = library(values).exp(values)
    return result


def constant_like(values: ArrayLike, like: Values) -> Values:
    array = np.asarray(values, np.float32)
    return Tensor.of(array) if isinstance(like, Tensor) else array


def halves(boxes: Values) -> tuple[Values, Values]:
    return boxes[..., :2], boxes[..., 2:]


def corners(boxes: Values) -> Values:
    """(left, top, right, bottom), from (x, y, width, height) about the centre."""
    centre, size = halves(boxes)
    return joined([centre - size / 2, centre + size / 2])


def centred(boxes: Values) -> Values:
    """(x, y, width, height) about the centre, from (left, top, right, bottom)."""
    low, high = halves(boxes)
    return joined([(low + high) / 2, high - low])


def area(boxes: Values, margin: float = 0) -> Values:
    """The boxes' areas. `margin` is 1 if the corners are the first and last pixels inside."""
    width, height = (boxes[..., k + 2] - boxes[..., k] + margin for k in (0, 1))
    result: Values = width * height
    return result


def shared_area(a: Values, b: Values, margin: float = 0) -> Values:
    xp = library(a)
    across, down = (
        xp.minimum(a[..., k + 2], b[..., k + 2]) - xp.maximum(a[..., k], b[..., k]) for k in (0, 1)
    )
    shared: Values = xp.maximum(across + margin, 0) * xp.maximum(down + margin, 0)
    return shared


def overlaps(a: Values, b: Values, margin: float = 0) -> Values:
    """Intersection over union, broadcast. It is 0 for boxes that share nothing."""
    shared = shared_area(a, b, margin)
    union = library(a).where(shared > 0, area(a, margin) + area(b, margin) - shared, 1)
    result: Values = shared / union
    return result


def decoded(priors: Values, moves: Values, coding: str) -> Values:
    """The boxes that `moves` make of `priors`, by one of SSD's three codings."""
    low, high = halves(priors)
    size = high - low
    if coding != "CENTER_SIZE":
        return priors + (moves if coding == "CORNER" else moves * joined([size, size]))
    shift, growth = halves(moves)
    centre, half = shift * size + (low + high) / 2, exp(growth) * size / 2
    boxes: Values = joined([centre - half, centre + half])
    return boxes


def encoded(priors: Values, boxes: Values, coding: str) -> Values:
    """The moves that `decoded` would turn into `boxes`."""
    (low, high), (first, last) = halves(priors), halves(boxes)
    size = high - low
    if coding != "CENTER_SIZE":
        return boxes - priors if coding == "CORNER" else (boxes - priors) / joined([size, size])
    shift = ((first + last) / 2 - (low + high) / 2) / size
    moves: Values = joined([shift, library(boxes).log((last - first) / size)])
    return moves


def smooth_l1(errors: Tensor, beta: float = 1.0) -> Tensor:
    """The smooth L1 loss of each error, which is quadratic up to `beta` and then linear."""
    return ops.smooth_l1_loss(errors, full(0, errors.shape, errors.dtype), beta, "none")
