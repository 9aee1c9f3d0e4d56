"""Joining tensors along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import ANY_KIND
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, replaced
from dragonlite.graph.op import (
    Gradients,
    Op,
    Spec,
)
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.requirements import require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class Concat(Op, saved_as="concat"):
    axis: int
    diagram_role = "join"

    def infer(self, *parts: Tensor) -> Spec:
        dtype = self.require_dtype(ANY_KIND, *parts)
        self.require_axis(self.axis, parts[0])
        message = f"shapes {{}} and {{}} may differ only on axis {self.axis}, which is joined"
        first = parts[0].shape
        shape, fix = replaced(first, self.axis, 0), "join them on the axis where they differ"
        for part in parts[1:]:
            require_equal(part.ndim, len(first), message, first, part.shape, fix=fix)
            others = replaced(part.shape, self.axis, 0)
            shape = require_same_shape(shape, others, message, first, part.shape, fix=fix)
        length = sum(part.shape[self.axis] for part in parts)
        return Spec(replaced(shape, self.axis, length), dtype)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def starts(self, parts: Sequence[Tensor]) -> list[Dim]:
        """The index along `axis` at which each part starts."""
        starts: list[Dim] = [0]
        for part in parts[:-1]:
            starts.append(starts[-1] + part.shape[self.axis])
        return starts

    def grad(self, dy: Tensor, y: Tensor, *parts: Tensor) -> Gradients:
        return [
            narrow(dy, self.axis, start, part.shape[self.axis])
            for start, part in zip(self.starts(parts), parts, strict=True)
        ]
