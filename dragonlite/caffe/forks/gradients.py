"""Helpers for layers whose backward pass, in their fork, is not the forward pass's gradient."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.graph.primitives.elementwise import StraightThrough
from dragonlite.graph.tensor import Tensor


def valued_as(value: Tensor, surrogate: Tensor) -> Tensor:
    """`value`, with the gradient of `surrogate`."""
    return StraightThrough()(ops.stop_gradient(value), surrogate)


def with_gradient(loss: Tensor, x: Tensor, gradient: Tensor) -> Tensor:
    """The scalar `loss`, whose gradient with respect to `x` is to be `gradient`."""
    return valued_as(loss, (ops.stop_gradient(gradient) * x).sum())


def passes_so_far(ctx: LayerContext) -> Tensor:
    """How many forward passes the layer has made before this one, as a scalar."""
    count = ctx.carried((1,))
    ctx.update(count, count + 1)
    return count.reshape(())
