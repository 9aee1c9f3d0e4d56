"""Reductions. The primitives keep the reduced axes, with size 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from dragonlite.core.dtypes import ANY_KIND, BOOL, NUMBERS, DType, Kind, is_float
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim
from dragonlite.graph.op import Gradients, Op, Spec
from dragonlite.graph.primitives.elementwise import Compare, Where

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the elements along `axes`, which are sorted and distinct."""

    axes: tuple[int, ...]
    #: The kinds of dtype that it takes.
    kinds: ClassVar[tuple[Kind, ...]] = ANY_KIND

    def infer(self, x: Tensor) -> Spec:
        if not self.axes or list(self.axes) != sorted(set(self.axes)):
            raise self.invalid(f"its axes are {self.axes}")
        for axis in self.axes:
            self.require_axis(axis, x)
        shape = tuple(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape))
        return Spec(shape, self.require_dtype(self.kinds, x))

    def flops(self, y: Tensor) -> Dim:
        return y.inputs[0].size

    def neutral(self, dtype: DType) -> float:
        """The identity element, which is the result of reducing no elements."""
        raise NotImplementedError


class Sum(Reduce, saved_as="sum"):
    kinds = NUMBERS

    def neutral(self, dtype: DType) -> float:
        return 0

    def reference(self, x: Array) -> Array:
        exact = np.float64 if is_float(x.dtype) else x.dtype
        return np.sum(x, self.axes, exact, keepdims=True).astype(x.dtype)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy.broadcast_to(x.shape)]


class Max(Reduce, saved_as="max"):
    def neutral(self, dtype: DType) -> float:
        if dtype == BOOL:
            return False
        return -np.inf if is_float(dtype) else int(np.iinfo(dtype).min)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.max(x, self.axes, keepdims=True, initial=self.neutral(x.dtype)))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        winners = Compare("equal")(x, y).astype(x.dtype)  # ties share the gradient
        return [winners * (dy / winners.sum(self.axes, keepdims=True))]


class Prod(Reduce, saved_as="prod"):
    kinds = NUMBERS

    def neutral(self, dtype: DType) -> float:
        return 1

    def reference(self, x: Array) -> Array:
        return np.asarray(np.prod(x, self.axes, x.dtype, keepdims=True))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        """Each element's gradient is the product of the others. No zero is divided out."""
        zero = Compare("equal")(x, 0)
        safe, others = Where()(zero, 1, x), zero.sum(self.axes, keepdims=True) - zero
        return [Where()(others > 0, 0, dy * self(safe) / safe)]


@dataclass(frozen=True)
class RunningSum(Op, saved_as="running_sum"):
    """The sum of each element and those before it along `axis`; with `reverse`, those after it."""

    axis: int
    reverse: bool = False

    def infer(self, x: Tensor) -> Spec:
        self.require_axis(self.axis, x)
        return Spec(x.shape, self.require_dtype(NUMBERS, x))

    def flops(self, y: Tensor) -> Dim:
        return y.size

    def reference(self, x: Array) -> Array:
        turned = (self.axis,) * self.reverse
        sums = np.cumsum(
            np.flip(x, turned), self.axis, np.float64 if is_float(x.dtype) else x.dtype
        )
        return np.flip(sums, turned).astype(x.dtype)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [RunningSum(self.axis, not self.reverse)(dy)]
