"""Arithmetic on blobs, element by element."""

from __future__ import annotations

import functools
import math
import operator

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.core.sizes import Shape
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full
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
        message = "its bottoms have different shapes, {} and {}"
        fix = "use an input size that every branch divides evenly, or crop the larger bottom"
        require_same_shape(xs[0].shape, x.shape, message, xs[0].shape, x.shape, fix=fix)
    if p.operation == p.PROD:
        return functools.reduce(operator.mul, xs)
    if p.operation == p.SUM:
        return functools.reduce(operator.add, map(operator.mul, xs, p.coeff) if p.coeff else xs)
    if len(xs) == 1:  # FlowNet allows it
        return xs[0]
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
    """`vector`, reshaped to broadcast against `x` from `axis` on."""
    return vector.reshape(vector.shape + (1,) * (x.ndim - axis - vector.ndim))


@layer("Scale", bottoms=(1, 2), tops=1, gains_only=True)
def scale(ctx: LayerContext, x: Tensor, factor: Tensor | None = None) -> Tensor:
    p = ctx.proto.scale_param
    axis, sizes = _covered(ctx, p, "scale_param", x, factor)
    if factor is None:
        factor = ctx.add_blob(sizes, p.filler if p.HasField("filler") else None, value=1)
    y = x * _laid_along(factor, axis, x)
    return y + _laid_along(ctx.add_blob(sizes, p.bias_filler), axis, x) if p.bias_term else y


@layer("Bias", bottoms=(1, 2), tops=1, gains_only=True)
def bias(ctx: LayerContext, x: Tensor, offset: Tensor | None = None) -> Tensor:
    p = ctx.proto.bias_param
    axis, sizes = _covered(ctx, p, "bias_param", x, offset)
    return x + _laid_along(ctx.add_blob(sizes, p.filler) if offset is None else offset, axis, x)


@layer("AbsVal", bottoms=1, tops=1)
def abs_val(ctx: LayerContext, x: Tensor) -> Tensor:
    return ops.abs(x)


def _affine(x: Tensor, scale: float, shift: float) -> Tensor:
    # With no scale the gradient is 0, even where that of the function outside is infinite.
    x = x * scale if scale else full(0, x.shape, x.dtype)
    return x + shift if shift else x


def _log_of_base(ctx: LayerContext, block: str) -> float:
    base = getattr(ctx.proto, block).base
    if base != -1 and not 0 < base < math.inf:
        raise ctx.error(f"base is {base:g}", f"{block}.base", "make it positive, or -1 for e")
    return 1.0 if base == -1 else math.log(base)


@layer("Power", bottoms=1, tops=1)
def power(ctx: LayerContext, x: Tensor) -> Tensor:
    p = ctx.proto.power_param
    x = _affine(x, p.scale, p.shift)
    return x if p.power == 1 else ops.pow(x, p.power)


@layer("Exp", bottoms=1, tops=1)
def exp(ctx: LayerContext, x: Tensor) -> Tensor:
    p, factor = ctx.proto.exp_param, _log_of_base(ctx, "exp_param")
    return ops.exp(_affine(x, p.scale * factor, p.shift * factor))


@layer("Log", bottoms=1, tops=1)
def log(ctx: LayerContext, x: Tensor) -> Tensor:
    p, divisor = ctx.proto.log_param, _log_of_base(ctx, "log_param")
    if not divisor:
        raise ctx.error("no logarithm has base 1", "log_param.base", "use another, or -1 for e")
    return ops.log(_affine(x, p.scale, p.shift)) * (1 / divisor)
