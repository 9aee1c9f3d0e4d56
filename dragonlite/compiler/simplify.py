"""Rewrites that help on every processor."""

from __future__ import annotations

import itertools

from dragonlite.compiler.channelwise import (
    factor_out_of_sum,
    merge_shifts,
    scale_before_shifting,
    subtract_by_adding,
)
from dragonlite.compiler.empty import skip_empty_operands
from dragonlite.compiler.integers import INTEGER_RULES
from dragonlite.compiler.rewrite import Rule, rule
from dragonlite.core.dtypes import BOOL, is_float, is_signed
from dragonlite.core.sizes import product, replaced
from dragonlite.graph.op import Composite, Op, PassThrough
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import (
    Add,
    Cast,
    Compare,
    Multiply,
    Where,
)
from dragonlite.graph.primitives.matmul import MatMul
from dragonlite.graph.primitives.pooling import MaxPool, MaxPoolGrad, MaxPoolIndex
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.primitives.views import Full, Pad, Reshape, Transpose, ViewOp
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full


@rule(PassThrough)
def skip_pass_through(op: Op, x: Tensor, *others: Tensor) -> Tensor:
    return x


#: After these, only operators that have kernels remain.
EXPANSIONS = (
    Rule(Composite, lambda op, *inputs: op.expand(*inputs)),
    skip_pass_through,
    skip_empty_operands,
)


@rule(ViewOp)
def fold_view_of_full(op: ViewOp, x: Tensor, *others: Tensor) -> Tensor | None:
    return full(x.op.value, op(x).shape, x.dtype) if isinstance(x.op, Full) else None


@rule(Cast)
def fold_cast_of_count(op: Cast, x: Tensor) -> Tensor | None:
    widens = x.dtype == BOOL or (is_signed(x.dtype) and is_float(op.dtype))
    return full(x.op.value, x.shape, op.dtype) if isinstance(x.op, Full) and widens else None


@rule(Sum)
def fold_sum_of_ones(op: Sum, x: Tensor) -> Tensor | None:
    if not isinstance(x.op, Full) or x.op.value != 1:
        return None
    return full(product(x.shape[axis] for axis in op.axes), op(x).shape, x.dtype)


@rule(Multiply)
def drop_factor_of_one(op: Multiply, a: Tensor, b: Tensor) -> Tensor | None:
    for factor, other in ((a, b), (b, a)):
        if isinstance(factor.op, Full) and factor.op.value == 1:
            return other
    return None


@rule(Reshape)
def merge_reshapes(op: Reshape, x: Tensor) -> Tensor | None:
    return x.inputs[0].reshape(op.shape) if isinstance(x.op, Reshape) else None


@rule(Transpose)
def merge_transposes(op: Transpose, x: Tensor) -> Tensor | None:
    if not isinstance(x.op, Transpose):
        return None
    return x.inputs[0].transpose([x.op.axes[axis] for axis in op.axes])


@rule(Transpose)
def transpose_factors(op: Transpose, x: Tensor) -> Tensor | None:
    """(a @ b).T is b.T @ a.T, which needs no copy: a product reads through any strides."""
    if not isinstance(x.op, MatMul):
        return None
    gradient = x.op.gradient_factor
    swapped = x.op.with_gradient_as(None if gradient is None else 1 - gradient)
    return swapped(x.inputs[1].T, x.inputs[0].T)


@rule(Add)
def join_padded_parts(op: Add, a: Tensor, b: Tensor) -> Tensor | None:
    """The gradients of neighbouring slices can be written side by side, with no adding of zeros."""
    for first, second in ((a, b), (b, a)):
        if not (isinstance(first.op, Pad) and isinstance(second.op, Pad)):
            return None
        left, right, starts = first.inputs[0], second.inputs[0], first.op.starts
        for axis in range(first.ndim):
            touches = second.op.starts == replaced(starts, axis, starts[axis] + left.shape[axis])
            if touches and replaced(left.shape, axis, 0) == replaced(right.shape, axis, 0):
                parts = (x.inputs if x.op == Concat(axis) else (x,) for x in (left, right))
                return Pad(starts, first.shape)(Concat(axis)(*itertools.chain(*parts)))
    return None


@rule(Pad)
def drop_empty_pad(op: Pad, x: Tensor) -> Tensor | None:
    return x if op.shape == x.shape and not any(start != 0 for start in op.starts) else None


def _is_zero(x: Tensor) -> bool:
    return isinstance(x.op, Full) and x.op.value == 0


@rule(Where)
def mask_before_unpooling(op: Where, mask: Tensor, dx: Tensor, other: Tensor) -> Tensor | None:
    """A ReLU's gradient under a max pool needs only the maxima, so its result need not be kept."""
    if not (isinstance(dx.op, MaxPoolGrad) and mask.op == Compare("less") and _is_zero(other)):
        return None
    (low, x), (dy, index), geometry = mask.inputs, dx.inputs, (dx.op.window, dx.op.size, dx.op.out)
    if not _is_zero(low) or index.op != MaxPoolIndex(*geometry) or index.inputs[0] is not x:
        return None
    return dx.op(op(MaxPool(*geometry)(x) > 0, dy, 0), index)


SIMPLIFICATIONS = (
    mask_before_unpooling,
    join_padded_parts,
    drop_empty_pad,
    fold_view_of_full,
    fold_cast_of_count,
    fold_sum_of_ones,
    drop_factor_of_one,
    merge_reshapes,
    merge_transposes,
    transpose_factors,
    subtract_by_adding,
    merge_shifts,
    scale_before_shifting,
    factor_out_of_sum,
    *INTEGER_RULES,
)
