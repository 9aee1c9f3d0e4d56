"""Running a net over more samples than one batch holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.core.memory import Array
from dragonlite.errors import ShapeError


def over_batches(
    run: Callable[[dict[str, Array]], list[dict[str, Array]]],
    feeds: Mapping[str, ArrayLike],
    size: int,
) -> list[dict[str, Array]]:
    """Call `run` on `feeds` in batches of `size`, and concatenate its results.

    The last batch is padded with zeros, and the results for that padding are dropped.
    """
    arrays = {name: np.asarray(values) for name, values in feeds.items()}
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) != 1 or not size or not all(counts.values()):
        raise ShapeError(
            f"the numbers of samples are {counts}, for a batch size of {size}",
            fix="give every input by name, each with the same number of samples",
        )
    count = max(counts.values())
    collected: list[list[dict[str, Array]]] = []
    for first in range(0, count, size):
        batch = {name: _padded(array[first : first + size], size) for name, array in arrays.items()}
        collected.append(
            [{k: np.atleast_1d(v).copy() for k, v in part.items()} for part in run(batch)]
        )
    padded = len(collected) * size

    def joined(parts: list[Array]) -> Array:
        whole = np.concatenate(parts)
        return whole[:count] if len(whole) == padded else whole

    return [
        {name: joined([part[name] for part in parts]) for name in parts[0]}
        for parts in zip(*collected, strict=True)
    ]


def _padded(array: Array, size: int) -> Array:
    return np.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))
