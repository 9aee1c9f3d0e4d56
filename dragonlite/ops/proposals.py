"""From a region proposal network's scores and offsets to Faster R-CNN's proposals.

It runs on the host, since the number of boxes depends on the values. It ranks first, and decodes
only the boxes that can still be in the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import constant_shape, symbol
from dragonlite.errors import ArgumentError, ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.host import HostOp
from dragonlite.graph.op import Gradients, Spec, as_dims
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.suppression import best_first, moved, suppress

#: The width and height of an anchor, in pixels.
Anchors = tuple[tuple[float, float], ...]


def anchor_sizes(
    base: int, ratios: Sequence[float], scales: Sequence[float], halves_up: bool = False
) -> Anchors:
    """The anchors' sizes: a square of side `base` at each aspect ratio, rounded, at each scale.

    Faster R-CNN rounds a half to the even number, and its ports to C++ round it up.
    """
    if not (
        len(ratios) and len(scales) and all(0 < x < math.inf for x in (base, *ratios, *scales))
    ):
        raise ArgumentError(
            f"anchors of size {base} cannot have ratios {list(ratios)} and scales {list(scales)}",
            fix="give at least one of each, all positive",
        )

    def whole(value: float) -> int:
        return math.floor(value + 0.5) if halves_up else round(value)

    widths = [whole(base / math.sqrt(ratio)) for ratio in ratios]
    return tuple(
        (width * scale, whole(width * ratio) * scale)
        for (width, ratio), scale in itertools.product(zip(widths, ratios, strict=True), scales)
    )


@dataclass(frozen=True)
class AnchorGrid:
    """The anchors of one feature map: centred on squares of side `base`, `stride` pixels apart."""

    stride: int
    base: int
    sizes: Anchors


@dataclass(frozen=True)
class Proposals:
    """A region proposal network's last step. A count of None is no limit."""

    grids: tuple[AnchorGrid, ...]
    before: int | None = 6000
    after: int | None = 300
    max_overlap: float = 0.7
    min_size: float = 16
    #: Dragon ranks small boxes last among the candidates, where Faster R-CNN replaces them.
    keeps_small: bool = False

    def check(
        self,
        scores: Sequence[int],
        offsets: Sequence[int],
        images: Sequence[int],
        maps: Sequence[Sequence[int]],
    ) -> int:
        """Raise unless arrays of these shapes fit together. Returns the anchors of one image."""
        if any(len(shape) != 4 for shape in maps):
            message = f"the feature maps have shapes {[tuple(shape) for shape in maps]}"
            raise ShapeError(message, fix="give each as (batch, channels, height, width)")
        count = sum(len(g.sizes) * m[2] * m[3] for g, m in zip(self.grids, maps, strict=True))
        fits = (
            len(scores) > 1
            and math.prod(scores[1:]) in (count, 2 * count)
            and (*offsets[:1], math.prod(offsets[1:])) == (scores[0], 4 * count)
        )
        if not fits:
            raise ShapeError(
                f"scores of shape {tuple(scores)} and offsets of shape {tuple(offsets)} do not "
                f"fit {count} anchors, {len(self.grids[0].sizes)} for each cell",
                fix="give each anchor 1 or 2 scores and 4 offsets, or change the ratios and scales",
            )
        if math.prod(images) < 3 * scores[0] or math.prod(images) % max(scores[0], 1):
            message = f"the image information has shape {tuple(images)}, for {scores[0]} images"
            raise ShapeError(message, fix="give a row of (height, width, scale) for each image")
        return count

    def __call__(
        self, scores: Array, offsets: Array, images: Array, maps: Sequence[Sequence[int]]
    ) -> Array:
        """Rows of (image, left, top, right, bottom, score), by image and score.

        `maps` has the shape of each grid's feature map. `images` has rows of (height, width,
        scale). Where an anchor has two scores, those of the background come first.
        """
        count = self.check(scores.shape, offsets.shape, images.shape, maps)
        found = [np.empty((0, 6), np.float32)]
        with np.errstate(all="ignore"):
            anchors = self._anchors(maps)
            for image in range(len(scores)):
                if len(self.grids) == 1:  # by anchor and then coordinate, as a convolution gives
                    moves = offsets[image].reshape(len(self.grids[0].sizes), 4, -1).swapaxes(0, 1)
                else:
                    moves = offsets[image]
                chances = scores[image].ravel()[-count:].astype(np.float32, copy=False)
                facts = images.reshape(len(scores), -1)[image]
                rows = self._in_image(anchors, chances, moves.reshape(4, count), facts)
                found.append(np.insert(rows, 0, image, axis=1))
        return np.concatenate(found)

    def _anchors(self, maps: Sequence[Sequence[int]]) -> Array:
        """Rows of x, y, width and height, by grid, anchor, row and column."""
        parts = []
        for grid, (*_, height, width) in zip(self.grids, maps, strict=True):
            part = np.empty((4, len(grid.sizes), height, width), np.float32)
            part[0] = np.arange(width) * grid.stride + grid.base / 2
            part[1] = np.arange(height)[:, None] * grid.stride + grid.base / 2
            part[2:] = np.transpose(grid.sizes)[..., None, None]
            parts.append(part.reshape(4, -1))
        return np.concatenate(parts, 1)

    def _in_image(self, anchors: Array, scores: Array, moves: Array, facts: Array) -> Array:
        height, width, scale = facts[:3]
        last = np.array([width, height] * 2, np.float32)[:, None] - 1
        guess = self.before if self.keeps_small or not self.before else 2 * self.before
        for count in (guess, None):
            places = best_first(scores, count)
            chosen = anchors.take(places, 1)
            boxes = moved(chosen[:2], chosen[2:], moves.take(places, 1))
            boxes = np.maximum(np.minimum(boxes, last), 0)
            large = (boxes[2:] - boxes[:2] + 1 >= self.min_size * scale).all(0)
            if self.keeps_small or len(places) == len(scores) or large.sum() >= (self.before or 0):
                break
        chances = scores[places] * large
        order = best_first(chances) if self.keeps_small else np.flatnonzero(large)[: self.before]
        kept = order[suppress(boxes.take(order, 1), self.max_overlap, self.after, margin=1)]
        return np.column_stack([boxes[:, kept].T, chances[kept]]).astype(np.float32, copy=False)


def by_level(
    regions: Array, levels: range, canonical_level: int, canonical_size: float
) -> list[Array]:
    """Rows of (image, left, top, right, bottom) shared among the levels of a feature pyramid.

    A region goes up a level when its side doubles. An empty level gets one tiny region.
    """
    side = np.sqrt((regions[:, 3:5] - regions[:, 1:3] + 1).prod(1).clip(1))
    assigned = np.floor(canonical_level + np.log2(side / canonical_size)).clip(
        levels[0], levels[-1]
    )
    shares = [regions[assigned == level] for level in levels]
    return [share if len(share) else np.array([[0, 0, 0, 1, 1]], np.float32) for share in shares]


@dataclass(frozen=True)
class Propose(HostOp, saved_as="propose"):
    """`Proposals` as an operator. It takes any feature maps, scores, offsets and image sizes."""

    proposals: Proposals

    def infer(self, *inputs: Tensor) -> Spec:
        if not self.proposals.grids or len(inputs) < 3:
            raise self.invalid("its anchors or inputs are missing")
        return Spec((symbol("proposals", self.proposals.after or 300), 5), FLOAT32)

    def reference(self, *inputs: Array) -> Array:
        maps = [x.shape for x in inputs[: len(self.proposals.grids)]]
        scores, offsets, images = inputs[-3:]
        return self.proposals(scores, offsets, images, maps)[:, :5].copy()

    def grad(self, dy: Tensor, y: Tensor, *inputs: Tensor) -> Gradients:
        return [None] * len(inputs)


def pyramid_grids(
    strides: Sequence[int], ratios: Sequence[float], scales: Sequence[float]
) -> tuple[AnchorGrid, ...]:
    """Dragon's anchors. One stride has all the scales; of several, each has its own."""
    if not strides or len(strides) not in (1, len(scales)):
        raise ArgumentError(
            f"there are {len(strides)} strides and {len(scales)} scales",
            fix="give one stride, or one scale for each stride",
        )
    shares = [[scale] for scale in scales] if len(strides) > 1 else [scales]
    return tuple(
        AnchorGrid(stride, stride, anchor_sizes(stride, ratios, own, halves_up=True))
        for stride, own in zip(strides, shares, strict=True)
    )


@graph_function
def proposal(
    scores: Tensor,
    offsets: Tensor,
    im_info: Tensor,
    strides: int | Sequence[int] = 16,
    ratios: Sequence[float] = (0.5, 1, 2),
    scales: Sequence[float] = (8, 16, 32),
    pre_nms_top_n: int = 6000,
    post_nms_top_n: int = 300,
    nms_thresh: float = 0.7,
    min_size: float = 16,
    features: Sequence[Tensor] = (),
) -> Tensor:
    """The best regions of a region proposal network, as rows of (image, x1, y1, x2, y2).

    With A anchors for each cell, `scores` is (N, A or 2A, H, W) and `offsets` (N, 4A, H, W).
    `im_info` has a row of (height, width, scale) for each image. With several `strides`, `features`
    has each one's map, `scores` is (N, anchors) and `offsets` (N, 4, anchors). A count of 0 is no
    limit, and regions smaller than `min_size` rank last.
    """
    grids = pyramid_grids(constant_shape(as_dims(strides, "strides")), ratios, scales)
    if len(features) != len(grids) and (features or len(grids) > 1):
        message = f"there are {len(grids)} strides and {len(features)} feature maps"
        raise ArgumentError(message, fix="give `features` one map for each stride")
    if min(pre_nms_top_n, post_nms_top_n) < 0:
        raise ArgumentError("a count of regions is negative", fix="use 0 for no limit")
    counts = pre_nms_top_n or None, post_nms_top_n or None
    proposals = Proposals(grids, *counts, nms_thresh, min_size, keeps_small=True)
    return Propose(proposals)(*features, scores, offsets, im_info)
