"""Non-maximum suppression as a mask, whose shape does not depend on the data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import BOOL, FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, example
from dragonlite.graph.op import Op, Spec
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class Survivors(Op, saved_as="survivors"):
    """Marks the first `limit` boxes in each group that no earlier survivor overlaps too much.

    Its inputs are boxes of shape (groups, count, 4), best first, and their scores. A score of
    -inf puts a box out. Each survivor multiplies a `max_overlap` that is above 0.5 by `eta`.
    """

    max_overlap: float
    limit: Dim
    eta: float = 1.0

    def infer(self, boxes: Tensor, scores: Tensor) -> Spec:
        self.require_exact_dtype(FLOAT32, boxes, scores)
        self.require_rank(2, scores.shape)
        self.require_shape((*scores.shape, 4), boxes.shape)
        return Spec(scores.shape, BOOL)

    def reference(self, boxes: Array, scores: Array) -> Array:
        mask = np.zeros(scores.shape, bool)
        areas = np.prod(boxes[..., 2:] - boxes[..., :2], -1)
        for group, kept in enumerate(mask):
            bound = np.float32(self.max_overlap)
            for place in np.flatnonzero(scores[group] > -np.inf):
                box, rivals = boxes[group, place], boxes[group, kept]
                sides = np.minimum(box[2:], rivals[:, 2:]) - np.maximum(box[:2], rivals[:, :2])
                shared = np.prod(sides.clip(0), -1)
                overlaps = shared / (areas[group, place] + areas[group, kept] - shared)
                if len(rivals) < example(self.limit) and not (overlaps > bound).any():
                    kept[place] = True
                    bound *= np.float32(self.eta if bound > 0.5 else 1)
        return mask
