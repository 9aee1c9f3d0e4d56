"""The indices of the largest elements. NaN ranks above every number, as in NumPy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, constant_shape, replaced
from dragonlite.graph.op import Op, Spec
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class TopIndices(Op, saved_as="top_indices"):
    """The indices of the `count` largest elements along `axis`, best first."""

    axis: int
    count: Dim
    last_wins: bool

    def infer(self, x: Tensor) -> Spec:
        self.require_axis(self.axis, x)
        if isinstance(self.count, int) and self.count < 1:
            raise self.invalid("it takes no element")
        size = x.shape[self.axis]
        message = "cannot take the top {} of {} elements"
        require_at_least(size, self.count, message, self.count, size)
        return Spec(replaced(x.shape, self.axis, self.count), INT64)

    def reference(self, x: Array) -> Array:
        # A stable, rising sort that is read backwards puts the last of equals first.
        rows = x if self.last_wins else np.flip(x, self.axis)
        order = np.flip(np.argsort(rows, self.axis, kind="stable"), self.axis)
        best = order.take(range(*constant_shape((self.count,))), self.axis)
        return np.asarray(best if self.last_wins else x.shape[self.axis] - 1 - best)
