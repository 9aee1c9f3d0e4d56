"""Conditions that a shape rule cannot state: on values, and on the sizes of a composition."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec

from dragonlite.errors import BadIndexError, Origin, blaming
from dragonlite.graph.elementwise import Elementwise, Identity
from dragonlite.graph.memory import Array
from dragonlite.graph.op import INT64, Gradients
from dragonlite.graph.requirements import collect_requirements
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.sizes import Dim, Sizes
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import equal, where

_P = ParamSpec("_P")

NO_FAULT = float("-inf")


@dataclass(frozen=True)
class CheckedIndices(Elementwise):
    """Passes indices on. Whatever runs the graph also computes `fault`, and raises `error`."""

    #: Good indices are below this, or are `ignored`.
    count: Dim
    ignored: int | None = None
    #: The words of the error: what an index is called, what it counts, and the remedy.
    noun: str = "index"
    counted: str = "entries"
    fix: str = "number the indices from 0"

    def reference(self, indices: Array) -> Array:
        return indices

    def grad(self, dy: Tensor, y: Tensor, indices: Tensor) -> Gradients:
        return [None]

    def whole_numbers(self, indices: Tensor) -> Tensor:
        """`indices`, checked, as int64. Caffe keeps them in floats."""
        return self(indices if indices.dtype.kind == "f" else indices.astype(INT64)).astype(INT64)

    def fault(self, indices: Tensor) -> Tensor:
        """The largest bad index, or NO_FAULT. NaN counts as infinity."""
        good = (indices > -1) & (indices < self.count)
        if self.ignored is not None:
            good = good | equal(indices, self.ignored)
        value = indices.astype("float32")
        return where(good, NO_FAULT, where(value > NO_FAULT, value, float("inf"))).max()

    def error(self, index: float, sizes: Sizes, origin: Origin | None) -> BadIndexError:
        count = sizes(self.count)
        article = "an" if self.noun[0] in "aeiou" else "a"
        found = (
            f"{article} {self.noun} is not a finite number"
            if index == float("inf")
            else f"{self.noun} {index:.8g} is out of range"
        )
        return BadIndexError(
            f"{found}: there are {count} {self.counted}, numbered 0 to {count - 1}",
            origin=origin,
            fix=self.fix,
        )


def with_requirements(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Lets `function` call `require_equal` and its kin. Its result carries what must wait."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        with blaming(current_origin()), collect_requirements() as postponed:
            y = function(*args, **kwargs)
        if postponed:
            y = Identity()(y)
            y.requirements = tuple(postponed)
        return y

    return call
