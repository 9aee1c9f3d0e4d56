"""The matrix product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dragonlite.graph.memory import Array
from dragonlite.graph.op import Gradients, Op, Spec
from dragonlite.graph.requirements import require_equal

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class MatMul(Op):
    """The product of two matrices of one type."""

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        message = "matmul needs shapes (m, k) and (k, n), got {} and {}"
        require_equal(a.ndim, 2, message, a.shape, b.shape)
        require_equal(b.ndim, 2, message, a.shape, b.shape)
        require_equal(a.shape[1], b.shape[0], message, a.shape, b.shape)
        return Spec((a.shape[0], b.shape[1]), a.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return dy @ b.T, a.T @ dy
