"""Tells whatever holds compiled plans that they may be out of date, at the cost of one compare."""

from __future__ import annotations

import itertools


class Revisions:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.latest = 0

    def advance(self) -> int:
        self.latest = number = next(self._numbers)
        return number


#: Of any hook, BatchNorm mode or `lr_mult`.
revisions = Revisions()
#: Of the shape of any storage, or of which storage a parameter has.
refits = Revisions()
