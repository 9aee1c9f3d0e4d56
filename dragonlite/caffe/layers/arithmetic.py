"""Layers that combine blobs element by element."""

from __future__ import annotations

import functools
import operator

from dragonlite import ops
from dragonlite.caffe.layers.context import LayerContext
from dragonlite.caffe.layers.registry import layer
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.sizes import Shape
from dragonlite.graph.tensor import Tensor
from dragonlite.proto import Message


@layer("Eltwise", bottoms=(2, None), tops=1)
def eltwise(ctx: LayerContext, *xs: Tensor) -> Tensor:
    p = ctx.proto.eltwise_param
    if p.coeff and (len(p.coeff) != len(xs) or p.operation == p.PROD):
        fix = "give one coeff for each bottom, and only for SUM"
        raise ctx.error(
            f"it has {len(p.coeff)} coeff for {len(xs)} bottoms", "eltwise_param.coeff", fix
        )
    for x in xs[1:]:
        require_same_shape(
            *(
                xs[0].shape,
                x.shape,
                "its bottoms have different shapes, {} and {}",
                xs[0].shape,
                x.shape,
            ),
            fix="use an input size that every branch divides evenly, or crop the larger bottom",
        )
    if p.operation == p.PROD:
        return functools.reduce(operator.mul, xs)
    if p.operation == p.SUM:
        return functools.reduce(operator.add, map(operator.mul, xs, p.coeff) if p.coeff else xs)
    # In Caffe the second bottom wins a tie with the first, and later ones lose their ties.
    return functools.reduce(lambda best, x: ops.maximum(x, best), xs[2:], ops.maximum(*xs[:2]))


def _covered(
    ctx: LayerContext, p: Message, block: str, x: Tensor, other: Tensor | None
) -> tuple[int, Shape]:
    """The first axis and the sizes of the part of `x` that a factor or an offset lies along."""
    count = p.num_axes if other is None else other.ndim
    axis = normalize_axis(p.axis, x.ndim) if count else 0
    if count < -1 or axis + count > x.ndim:
        message = f"{count} axes from axis {axis} do not fit in a bottom with {x.ndim}"
        raise ctx.error(message, f"{block}.axis", "lower axis or num_axes")
    sizes = x.shape[axis:] if count == -1 else x.shape[axis : axis + count]
    if other is not None:
        message = f"the second bottom has shape {{}}, but the first has {{}} from axis {axis}"
        fix = "set axis to where the second bottom's axes begin in the first"
        sizes = require_same_shape(other.shape, sizes, message, other.shape, sizes, fix=fix)
    return axis, sizes


def _laid_along(vector: Tensor, axis: int, x: Tensor) -> Tensor:
    return vector.reshape(vector.shape + (1,) * (x.ndim - axis - vector.ndim))


@layer("Scale", bottoms=(1, 2), tops=1)
def scale(ctx: LayerContext, x: Tensor, factor: Tensor | None = None) -> Tensor:
    p = ctx.proto.scale_param
    axis, sizes = _covered(ctx, p, "scale_param", x, factor)
    if factor is None:
        factor = ctx.add_blob(sizes, p.filler if p.HasField("filler") else None, value=1)
    y = x * _laid_along(factor, axis, x)
    return y + _laid_along(ctx.add_blob(sizes, p.bias_filler), axis, x) if p.bias_term else y
