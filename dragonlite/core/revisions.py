"""The one counter for the settings that graphs are built from. Values have `Memory.version`."""

from __future__ import annotations

import itertools


class Revisions:
    """Tells whatever holds compiled plans to look at their settings again, by one comparison."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.latest = 0

    def advance(self) -> None:
        self.latest = next(self._numbers)


#: Advanced by a change to any hook, BatchNorm mode, `lr_mult`, alias, grid, parameter's storage or
#: updater's list of weights.
revisions = Revisions()
