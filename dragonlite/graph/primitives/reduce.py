"""Reductions. The primitives keep the reduced axes, with size 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dragonlite.core.dtypes import BOOL, DType, is_float
from dragonlite.core.memory import Array
from dragonlite.graph.op import Gradients, Op, Spec
from dragonlite.graph.primitives.elementwise import Compare

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class Reduce(Op):
    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        return Spec(tuple(1 if axis in self.axes else d for axis, d in enumerate(x.shape)), x.dtype)

    def neutral(self, dtype: DType) -> float:
        """The result for no elements."""
        raise NotImplementedError


class Sum(Reduce):
    def neutral(self, dtype: DType) -> float:
        return 0

    def reference(self, x: Array) -> Array:
        exact = np.float64 if is_float(x.dtype) else x.dtype
        return np.sum(x, self.axes, exact, keepdims=True).astype(x.dtype)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy.broadcast_to(x.shape)]


class Max(Reduce):
    def neutral(self, dtype: DType) -> float:
        if dtype == BOOL:
            return False
        return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.max(x, self.axes, keepdims=True, initial=self.neutral(x.dtype)))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        winners = Compare("equal")(x, y).astype(x.dtype)  # ties share the gradient
        return [winners * (dy / winners.sum(self.axes, keepdims=True))]
