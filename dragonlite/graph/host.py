"""The base of operators that run in Python, between the compiled parts of a graph."""

from __future__ import annotations

from typing import Self

from dragonlite.core.sizes import Sizes
from dragonlite.graph.op import Op


class HostOp(Op):
    """An operator whose `reference` is what runs, once in each call, on arrays of its own.

    For a size that depends on values, `infer` gives a new `symbol`, which the result then binds. A
    host operator may be a `MultipleResults` too.
    """

    def with_sizes(self, sizes: Sizes) -> Self:
        return self
