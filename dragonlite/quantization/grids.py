"""Chooses the 256 levels of an activation, from the values that it takes on sample inputs."""

from __future__ import annotations

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.core.quantization import LAST_LEVEL, Grid

_BINS = 2048
# The shares of the whole range that are tried. A few outliers are not worth coarser steps.
_SHARES = np.geomspace(1, 1 / 64, 64)
# A range narrower than this would have a scale whose reciprocal overflows.
_NARROWEST = 1e-30


class Distribution:
    """A histogram of an activation's values.

    Give every sample to `extend`, which finds the range, and then every sample again to `count`.
    """

    def __init__(self) -> None:
        self._low = self._high = 0.0
        self._counts = np.zeros(_BINS)

    def extend(self, values: Array) -> None:
        self._low = min(self._low, float(values.min(initial=0)))
        self._high = max(self._high, float(values.max(initial=0)))

    def count(self, values: Array) -> None:
        if self._high - self._low > _NARROWEST:
            # Every grid has 0, so it is left out.
            self._counts += np.histogram(values[values != 0], _BINS, (self._low, self._high))[0]

    def grid(self) -> Grid:
        """The grid with the least squared error, from rounding and saturation together."""
        span = self._high - self._low
        if span <= _NARROWEST:
            return Grid(1.0, 0)
        centres = self._low + (np.arange(_BINS) + 0.5) * (span / _BINS)

        def error(grid: Grid) -> float:
            inside = centres.clip(-grid.zero * grid.scale, (LAST_LEVEL - grid.zero) * grid.scale)
            return float(self._counts @ ((centres - inside) ** 2 + grid.scale**2 / 12))

        reach = max(self._high, -self._low)
        return min((self._within(share * reach) for share in _SHARES), key=error)

    def _within(self, limit: float) -> Grid:
        low, high = max(self._low, -limit), min(self._high, limit)
        scale = (high - low) / LAST_LEVEL
        return Grid(float(np.float32(scale)), round(-low / scale))
