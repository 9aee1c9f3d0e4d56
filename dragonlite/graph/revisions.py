"""Tells whatever holds compiled plans that they may be out of date, at the cost of one compare."""

from __future__ import annotations

import itertools


class Revisions:
    """`latest` changes whenever a hook, a BatchNorm mode or an `lr_mult` does, anywhere."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.latest = 0

    def advance(self) -> int:
        self.latest = number = next(self._numbers)
        return number


revisions = Revisions()
