"""Where temporaries lie in an arena, for any sizes."""

from __future__ import annotations

from typing import NamedTuple

from dragonlite.core.memory import aligned
from dragonlite.core.sizes import Dim, Sizes


class Packing(NamedTuple):
    """The order in which tensors are stacked in an arena. At no size do live ones overlap."""

    #: The bytes of each tensor.
    needs: list[Dim]
    #: For each tensor, the numbers of earlier ones that it must lie above.
    supports: list[list[int]]

    def offsets(self, sizes: Sizes) -> list[int]:
        """Where each tensor starts, and last, where the arena ends."""
        starts: list[int] = []
        ends: list[int] = []
        for need, supports in zip(self.needs, self.supports, strict=True):
            starts.append(max([ends[number] for number in supports], default=0))
            ends.append(starts[-1] + aligned(sizes(need)))
        return [*starts, max(ends, default=0)]
