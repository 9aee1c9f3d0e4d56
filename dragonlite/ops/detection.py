"""From SSD's scores and offsets to its detections.

It runs on the host, since the number of boxes depends on the values. It ranks first, and decodes
only the boxes that can still be in the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.errors import ShapeError
from dragonlite.ops.suppression import best_first, moved, suppress, suppress_adaptively

# Candidates decoded at first, for each box that is wanted. If too few survive, all are.
_CANDIDATES_PER_BOX = 4
# With more boxes wanted than this, comparing across classes costs more than stopping early saves.
_MOST_FOR_ONE_PASS = 512


@dataclass(frozen=True)
class Detections:
    """SSD's last step: decoding boxes and suppressing overlaps, class by class.

    A count of None is no limit.
    """

    classes: int
    background: int = 0
    #: Whether a prior has one box for all classes.
    shared_boxes: bool = True
    coding: Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"] = "CORNER"
    #: Whether the offsets are still to be multiplied by the priors' variances.
    scaled: bool = True
    clip: bool = False
    min_score: float = -math.inf
    max_overlap: float = 0.3
    eta: float = 1.0
    per_class: int | None = None
    per_image: int | None = None
    #: 1 where coordinates name a box's first and last pixels, and are not shares of the image.
    margin: float = 0
    #: The largest x and y that `clip` leaves.
    corner: tuple[float, float] = (1, 1)
    #: Whether each row ends with the number of its prior.
    gives_priors: bool = False

    @property
    def _object_classes(self) -> int:
        return self.classes - (0 <= self.background < self.classes)

    def check(self, offsets: Sequence[int], scores: Sequence[int], priors: Sequence[int]) -> None:
        """Raise unless arrays of these shapes fit together."""
        has_rows = len(priors) >= 3 and priors[0] > 0 and priors[1] >= 1 + self.scaled
        if not has_rows or math.prod(priors[2:]) % 4:
            message = f"the priors have shape {tuple(priors)}, not (1, 2, 4 * boxes)"
            raise ShapeError(message, fix="give the offsets, the scores, then PriorBox's top")
        count = math.prod(priors[2:]) // 4
        width = 4 if self.shared_boxes else 4 * self.classes
        for name, shape, each in (("offsets", offsets, width), ("scores", scores, self.classes)):
            if not shape or shape[0] != offsets[0] or math.prod(shape[1:]) != count * each:
                raise ShapeError(
                    f"the {name} have shape {tuple(shape)}, but each image needs {each} for "
                    f"each of {count} priors",
                    fix="check num_classes, and that each PriorBox makes as many boxes for a cell "
                    "as its convolutions predict (TextBoxes' PriorBox makes twice SSD's)",
                )

    def __call__(self, offsets: Array, scores: Array, priors: Array) -> Array:
        """The detections as rows of (image, class, score, left, top, right, bottom).

        They are sorted by image, class and score.
        """
        self.check(offsets.shape, scores.shape, priors.shape)
        priors = priors[0].reshape(priors.shape[1], -1, 4)
        with np.errstate(all="ignore"):
            found = [
                self._in_image(image, offsets[image].reshape(-1, 4), scores[image].ravel(), priors)
                for image in range(len(scores))
            ]
        return found[0] if len(found) == 1 else np.concatenate([self._no_rows, *found])

    @property
    def _no_rows(self) -> Array:
        return np.empty((0, 7 + self.gives_priors), np.float32)

    def _in_image(self, image: int, offsets: Array, scores: Array, priors: Array) -> Array:
        passing, classes = scores > self.min_score, self.classes
        if self._object_classes < classes:
            passing[self.background :: classes] = False
        (candidates,), wanted = passing.nonzero(), self.per_image
        most = len(candidates)
        if self.per_class is not None:
            most = min(most, self.per_class * self._object_classes)
        if not most:
            return self._no_rows
        # A box's fate depends only on better boxes, so the best few give a start of the result.
        for count in (None,) if wanted is None else (_CANDIDATES_PER_BOX * wanted, None):
            indices = self._within_quota(candidates[best_first(scores[candidates], count)])
            boxes, labels = self._decoded(indices, offsets, priors), indices % classes
            kept = self._survivors(boxes, labels)
            if len(kept) == wanted or len(indices) == most or (count or 0) >= len(candidates):
                break
        kept = kept[labels[kept].argsort(kind="stable")]
        rows = np.empty((len(kept), 7 + self.gives_priors), np.float32)
        rows[:, 0], rows[:, 1] = image, labels[kept]
        rows[:, 2], rows[:, 3:7] = scores[indices[kept]], boxes.take(kept, 1).T
        if self.gives_priors:
            rows[:, 7] = indices[kept] // classes
        return rows

    def _within_quota(self, indices: Array) -> Array:
        """Of these indices into the scores, the first `per_class` of each class."""
        if self.per_class is None or len(indices) <= self.per_class:
            return indices
        labels, allowed = indices % self.classes, np.ones(len(indices), bool)
        for label in np.flatnonzero(np.bincount(labels) > self.per_class):
            allowed[np.flatnonzero(labels == label)[self.per_class :]] = False
        return indices[allowed]

    def _decoded(self, indices: Array, offsets: Array, priors: Array) -> Array:
        cells = indices // self.classes
        moves = offsets.take(cells if self.shared_boxes else indices, 0)
        if self.scaled:
            moves *= priors[1].take(cells, 0)
        moves, prior = moves.T.copy(), priors[0].take(cells, 0).T.copy()
        prior[2:] += self.margin * (self.coding == "CENTER_SIZE")
        size = prior[2:] - prior[:2]
        if self.coding == "CENTER_SIZE":
            boxes = moved((prior[:2] + prior[2:]) / 2, size, moves)
        else:
            boxes = prior + (moves if self.coding == "CORNER" else moves * np.tile(size, (2, 1)))
        return boxes.clip(0, np.array([self.corner * 2], np.float32).T) if self.clip else boxes

    def _survivors(self, boxes: Array, labels: Array) -> Array:
        """The indices of the boxes that non-maximum suppression keeps, best first."""
        wanted = self.per_image
        if self.eta == 1 and wanted is not None and wanted <= _MOST_FOR_ONE_PASS:
            rivals = labels if self._object_classes > 1 else None
            return suppress(boxes, self.max_overlap, wanted, rivals, self.margin)
        alive = np.zeros(len(labels), bool)
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            if self.eta == 1:
                kept = suppress(boxes[:, members], self.max_overlap, wanted, None, self.margin)
            else:
                kept = suppress_adaptively(
                    boxes[:, members], self.max_overlap, self.eta, self.margin
                )
            alive[members[kept]] = True
        return np.flatnonzero(alive)[:wanted]
