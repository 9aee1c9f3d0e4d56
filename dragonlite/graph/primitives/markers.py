"""Identities that steer gradients and checks, for control flow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dragonlite.core.memory import Array
from dragonlite.graph.op import Gradients, PassThrough, Spec
from dragonlite.graph.primitives.elementwise import Where

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


class _Marker(PassThrough):
    def infer(self, x: Tensor, *others: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, x: Array, *others: Array) -> Array:
        return x


class After(_Marker, saved_as="after"):
    """The first input. Whatever computes it also makes the others' checks and updates."""

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, *others: Tensor) -> Gradients:
        return dy, *[None] * len(others)


class Gate(_Marker):
    """The first input, whose gradient is 0 unless the second holds, even in place of a NaN."""

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, condition: Tensor) -> Gradients:
        return Where()(condition, dy, 0), None


@dataclass(frozen=True, eq=False)
class WithGradient(_Marker):
    """The first input, whose gradient goes by `backward(dy, *the others)` to the others."""

    backward: Callable[..., Gradients]

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, *others: Tensor) -> Gradients:
        return None, *self.backward(dy, *others)
