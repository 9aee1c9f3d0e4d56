"""Applies the loss scale around each product that has a gradient as a factor.

Small gradients would be 0 in float16. So each is multiplied by the scale before it is rounded, and
the product is divided by it again. The scale is a power of two, so that changes no digit, and all
that is in float32 holds true gradients: clipping, diffs and the user's own arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dragonlite.backends.cuda.buffers import LOSS_SCALE
from dragonlite.compiler.lowered import Rescale
from dragonlite.core.dtypes import FLOAT32
from dragonlite.graph.op import Op, Spec
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.language import Address, Kernel
from dragonlite.kernels.sources.registry import source
from dragonlite.kernels.values import Value


@dataclass(frozen=True)
class CurrentLossScale(Op):
    """The loss scale of the step that runs the program, or 1 outside a step."""

    def infer(self) -> Spec:
        return Spec((), FLOAT32)


@source(CurrentLossScale)
def _load(k: Kernel, op: CurrentLossScale, index: Sequence[Value]) -> Value:
    return k.pointer(Address(LOSS_SCALE, 0, FLOAT32.itemsize, FLOAT32))[0]


def _times(x: Tensor, factor: Tensor) -> Tensor:
    return Rescale()(x, factor.reshape((1,) * x.ndim).broadcast_to(x.shape))


def scale_up(gradient: Tensor) -> Tensor:
    return _times(gradient, Tensor.apply(CurrentLossScale()))


def scale_down(product: Tensor) -> Tensor:
    return _times(product, 1 / Tensor.apply(CurrentLossScale()))
