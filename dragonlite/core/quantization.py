"""The numbers of int8: grids of 256 levels for activations, and the levels of weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dragonlite.core.dtypes import FLOAT32, UINT8
from dragonlite.core.memory import Array

LAST_LEVEL = 255
#: The level of a weight of 0. Weights have 127 levels on either side of it.
WEIGHT_ZERO = 128
#: By default, a layer stays in float if it alone changes a net's results by a larger share.
TOLERANCE = 0.03


class Grid(NamedTuple):
    """Level q stands for (q - zero) * scale. So 0, which padding is made of, is exact."""

    scale: float
    zero: int


def weight_levels(weights: Array, axis: int) -> tuple[Array, Array]:
    """The weights' levels, and the scale for each index on `axis`, shaped to broadcast."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    largest = np.abs(weights).max(others, keepdims=True, initial=0)
    scales = np.asarray(largest / (LAST_LEVEL - WEIGHT_ZERO), FLOAT32)
    steps = np.rint(weights / np.where(scales > 0, scales, np.float32(1)))
    return np.fmin(np.fmax(steps + WEIGHT_ZERO, 0), LAST_LEVEL).astype(UINT8), scales
