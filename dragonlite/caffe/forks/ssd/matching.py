"""Which object each of SSD's priors is to predict, and which priors are its hard examples."""

from __future__ import annotations

import math
from typing import NamedTuple

from dragonlite import ops
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.sizes import Dim
from dragonlite.graph.primitives.gather import Gather, ScatterAdd
from dragonlite.graph.primitives.matching import GreedyPicks
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange
from dragonlite.ops.ranking import best_indices
from dragonlite.proto import Message

# A smaller overlap counts as none.
_LEAST_OVERLAP = 1e-6


class Objects(NamedTuple):
    """The rows of a batch's labels. Each belongs to a group: an image, or one class of an image."""

    groups: Tensor
    boxes: Tensor
    #: False for a row that is only a placeholder, or is left out as difficult.
    counted: Tensor


class Matches(NamedTuple):
    """The object that each prior is matched with. Both fields have the shape (groups, priors)."""

    #: The row of its object, or -1.
    rows: Tensor
    #: Its largest overlap with any object of the group.
    overlaps: Tensor


def match(objects: Objects, table: Tensor, count: Dim, threshold: float) -> Matches:
    """Match priors with objects, as SSD does.

    Each object takes its best free prior. Every other prior goes to the object that it overlaps
    most, if by at least `threshold`. `table` has the overlap of each object with each prior, and
    there are `count` groups.
    """
    total, priors = table.shape
    table = ops.where(objects.counted[:, None] & (table > _LEAST_OVERLAP), table, 0)
    # The other objects can take no more priors than they number.
    candidates = best_indices(table, total)
    picks = GreedyPicks(count)(Gather(1)(table, candidates), candidates, objects.groups)
    numbers = ops.where(picks >= 0, arange(total).astype(FLOAT32) + 1, 0)
    places = objects.groups * priors + ops.maximum(picks, 0)
    picked_rows = ScatterAdd(0, count * priors)(numbers, places).reshape((count, priors)) - 1

    own = ops.equal(along(arange(count), 0, 3), along(objects.groups, 1, 3))
    best = ops.where(own, table[None], 0).max(1)
    ties = own & ops.equal(table[None], best[:, None])
    first = -ops.where(ties, -along(arange(total).astype(FLOAT32), 1, 3), -math.inf).max(1)
    nearest = ops.where((best >= threshold) & (best > 0), first, -1)
    return Matches(ops.where(picked_rows >= 0, picked_rows, nearest).astype(INT64), best)


def unsuppressed(losses: Tensor, boxes: Tensor, settings: Message) -> Tensor:
    """`losses` of shape (images, priors), with -inf for each box that overlaps a harder one."""
    limited = settings.HasField("top_k") and settings.top_k >= 0
    order = best_indices(losses, max(settings.top_k, 1) if limited else None)
    ranked = Gather(1)(boxes.broadcast_to((*losses.shape, 4)), order[..., None])
    kept = Survivors(settings.nms_threshold, order.shape[1])(ranked, Gather(1)(losses, order))
    alive = ScatterAdd(1, losses.shape[1])(kept.astype(FLOAT32), order) > 0
    return ops.where(alive, losses, -math.inf)
