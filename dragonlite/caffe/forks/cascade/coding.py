"""Cascade R-CNN's boxes, whose corners name their first and last pixels, and their offsets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.forks.boxes import Values, constant_like, decoded, joined, library, reshaped
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, product
from dragonlite.graph.requirements import require_equal
from dragonlite.proto import Message


def standardisation(ctx: LayerContext) -> Array:
    """The means, and then the deviations, of the four offsets."""
    p = ctx.proto.bbox_reg_param
    if not (p.bbox_mean and p.bbox_std):
        return np.array([[0] * 4, [1] * 4], np.float32)
    if len(p.bbox_mean) != 4 or len(p.bbox_std) != 4:
        raise ctx.error("it lacks some bbox_mean or bbox_std", "bbox_reg_param", "give 4 of each")
    require_positive(ctx, "bbox_reg_param", "bbox_std")
    return np.array([p.bbox_mean, p.bbox_std], np.float32)


def unstandardised(offsets: Values, table: Array) -> Values:
    moves: Values = offsets * constant_like(table[1], offsets) + constant_like(table[0], offsets)
    return moves


def edges(boxes: Values) -> Values:
    """Boxes with the far edges of their last pixels, so that a side is a plain difference."""
    return boxes + constant_like([0, 0, 1, 1], boxes)


def _last_pixels(boxes: Values) -> Values:
    """The inverse of `edges`."""
    return boxes - constant_like([0, 0, 1, 1], boxes)


def moved(boxes: Values, moves: Values) -> Values:
    return _last_pixels(decoded(edges(boxes), moves, "CENTER_SIZE"))


def clipped(boxes: Values, width: Any, height: Any) -> Values:
    xp = library(boxes)
    low: Values = xp.maximum(boxes[..., :2], 0)
    right: Values = xp.minimum(boxes[..., 2:3], width)
    bottom: Values = xp.minimum(boxes[..., 3:], height)
    return joined([low, right, bottom])


def as_rows(x: Values) -> Values:
    return reshaped(x, x.shape[0], product(x.shape[1:]))


def as_top(rows: Values) -> Values:
    return rows.reshape((*rows.shape, 1, 1))


def require_width(shape: Sequence[Dim], width: int, what: str) -> None:
    message, fix = f"the {what} have shape {{}}", f"give rows of {width} numbers"
    require_equal(product(shape[1:]), width, message, tuple(shape), fix=fix)


def require_same_rows(*shapes: Sequence[Dim]) -> None:
    for shape in shapes:
        message = "two of its bottoms have shapes {} and {}"
        fix = "give each of them a row for each region"
        require_equal(
            (*shape, 0)[0], (*shapes[0], 0)[0], message, (*shapes[0],), (*shape,), fix=fix
        )


@dataclass(frozen=True)
class AnchorGroup:
    """The anchors of one grid. Its blobs have a batch of images times anchors."""

    #: Each anchor's width and height.
    sizes: tuple[tuple[int, int], ...]
    stride: int

    @classmethod
    def of(cls, ctx: LayerContext, p: Message, block: str) -> AnchorGroup:
        if not (
            p.field_w and len(p.field_w) == len(p.field_h) and min(*p.field_w, *p.field_h, p.stride)
        ):
            fix = "give a stride, and a field_w and a field_h for each anchor"
            raise ctx.error("its anchors are incomplete", block, fix)
        return cls(tuple(zip(p.field_w, p.field_h, strict=True)), p.stride)

    def require_fit(self, shape: Sequence[Dim], channels: int | None, what: str) -> None:
        count, fix = len(self.sizes), "give (images * anchors, channels, height, width)"
        message = f"the {what} have shape {{}}, for {count} anchors"
        require_equal(len(shape), 4, message, tuple(shape), fix=fix)
        require_equal(shape[0] // count * count, shape[0], message, tuple(shape), fix=fix)
        if channels:
            require_equal(
                shape[1], channels, f"{message} of {channels} channels", tuple(shape), fix=fix
            )

    def by_image(self, x: Values) -> Values:
        """A blob as (images, anchors * pixels, channels)."""
        count, channels, height, width = x.shape
        shape = count // len(self.sizes), len(self.sizes) * height * width, channels
        return x.transpose((0, 2, 3, 1)).reshape(shape)

    def boxes(self, like: Values) -> Values:
        """The anchors of a blob's grid, as (anchors * pixels, 4), from edge to edge."""
        xp, (height, width) = library(like), like.shape[2:]
        x, y = ((xp.arange(side).astype(FLOAT32) + 0.5) * self.stride for side in (width, height))
        across, down = constant_like([1, 0, 1, 0], like), constant_like([0, 1, 0, 1], like)
        reach = constant_like(np.tile(self.sizes, 2) * [-0.5, -0.5, 0.5, 0.5], like)
        boxes = (
            x.reshape((-1, 1)) * across
            + y.reshape((-1, 1, 1)) * down
            + reach.reshape((-1, 1, 1, 4))
        )
        result: Values = boxes.reshape((len(self.sizes) * height * width, 4))
        return result

    def predicted(self, offsets: Values, table: Array, p: Message) -> Values:
        """The boxes that a blob of offsets gives, within the bounds of the block `p`."""
        xp, limit = library(offsets), constant_like(bounds(p), offsets)
        moves = xp.minimum(xp.maximum(unstandardised(self.by_image(offsets), table), -limit), limit)
        return _last_pixels(decoded(self.boxes(offsets), moves, "CENTER_SIZE"))


def bounds(p: Message) -> Array:
    """The largest magnitude that each of the four offsets may have."""
    return np.array([1 / p.field_xyr] * 2 + [math.log(p.field_whr)] * 2, np.float32)
