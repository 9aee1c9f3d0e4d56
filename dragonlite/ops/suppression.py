"""Moving boxes, ranking them and dropping those that overlap better ones, on the host.

Boxes are arrays of shape (4, count): the rows are left, top, right and bottom.
"""

from __future__ import annotations

import numpy as np

from dragonlite.core.memory import Array

# Boxes compared with each other at once. More would waste work on boxes that an earlier one
# removes, and fewer would spend the time in NumPy's calls.
_BLOCK = 128


def best_first(scores: Array, count: int | None = None) -> Array:
    """The indices of the `count` highest float32 scores, or of all. The earlier wins a tie."""
    # Sorting integers that hold the score above the place is many times faster than a stable
    # argsort. The bits of a float sort as it does, once those of negative ones are flipped.
    bits = (np.float32(0) - scores).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(scores))
    if count is not None and count < len(keys):
        keys = np.partition(keys, count)[:count]
    keys.sort()
    return np.asarray(keys & 0xFFFFFFFF)


def suppress(
    boxes: Array,
    threshold: float,
    limit: int | None = None,
    labels: Array | None = None,
    margin: float = 0,
) -> Array:
    """Non-maximum suppression: the indices of the first `limit` boxes that survive it.

    A box survives if no earlier survivor overlaps it by more than `threshold`. With `labels`, only
    boxes of one label compete. `margin` is 1 where the coordinates name the first and last pixels
    inside a box.
    """
    table, count = _with_areas(boxes, margin), boxes.shape[1]
    limit = count if limit is None else limit

    def clashes(rows: Array, columns: Array) -> Array:
        found = _overlaps(table.take(rows, 1)[..., None], table.take(columns, 1)) > threshold
        return found if labels is None else found & (labels[rows, None] == labels[columns])

    kept = np.empty(0, np.intp)
    for start in range(0, count, _BLOCK):
        if len(kept) >= limit:
            break
        block = np.arange(start, min(start + _BLOCK, count))
        if start:
            block = block[~clashes(kept, block).any(0)]
        if len(block) > 1:
            block = block[_greedy(clashes(block, block))]
        kept = np.concatenate([kept, block]) if start else block
    return kept[:limit]


def suppress_adaptively(boxes: Array, threshold: float, eta: float, margin: float = 0) -> Array:
    """`suppress`, where each survivor multiplies a threshold that is above 0.5 by `eta`."""
    table, bound = _with_areas(boxes, margin), np.float32(threshold)
    worst = np.zeros(boxes.shape[1], np.float32)  # each box's largest overlap with a survivor
    kept = []
    for place in range(len(worst)):
        if worst[place] <= bound:
            kept.append(place)
            worst = np.fmax(worst, _overlaps(table[:, place], table))
            if bound > 0.5:
                bound *= np.float32(eta)
    return np.array(kept, np.intp)


def _with_areas(boxes: Array, margin: float) -> Array:
    table = np.empty((5, boxes.shape[1]), np.float32)
    table[:2], table[2:4] = boxes[:2], boxes[2:] + margin
    table[4] = (table[2] - table[0]) * (table[3] - table[1])
    return table


def _overlaps(a: Array, b: Array) -> Array:
    """Intersection over union, broadcast. Two empty boxes give NaN, which exceeds nothing."""
    shared, height = np.minimum(a[2], b[2]), np.minimum(a[3], b[3])
    shared -= np.maximum(a[0], b[0])
    height -= np.maximum(a[1], b[1])
    np.maximum(shared, 0, out=shared)
    shared *= np.maximum(height, 0, out=height)
    union = np.add(a[4], b[4], out=height)
    union -= shared
    shared /= union
    return np.asarray(shared)


def _greedy(clashes: Array) -> list[int]:
    """The indices of the survivors, given a square table of which box removes which.

    The table's rows become Python integers, as sets of bits.
    """
    rows = np.packbits(clashes, axis=1, bitorder="little")
    width, packed = rows.shape[1], rows.tobytes()
    waiting, kept = (1 << len(rows)) - 1, []
    while waiting:
        first = waiting & -waiting
        place = first.bit_length() - 1
        kept.append(place)
        waiting &= ~(first | int.from_bytes(packed[place * width : (place + 1) * width], "little"))
    return kept


def moved(centre: Array, size: Array, moves: Array) -> Array:
    """Decode box regression offsets: shift each centre by a share of the size, and scale by exp."""
    centre, half = moves[:2] * size + centre, np.exp(moves[2:]) * size / 2
    return np.concatenate([centre - half, centre + half])
