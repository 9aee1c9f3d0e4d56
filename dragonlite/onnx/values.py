"""What is known of an imported graph's values before it runs: shapes, axes and other settings."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dragonlite.core.dtypes import BOOL, DType
from dragonlite.core.memory import Array
from dragonlite.core.sizes import (
    Dim,
    Size,
    Sizes,
    UnboundSymbol,
    constant_shape,
    example,
    larger,
    smaller,
)
from dragonlite.errors import GraphError
from dragonlite.graph.host import HostOp
from dragonlite.graph.multiple import MultipleResults
from dragonlite.graph.op import Op
from dragonlite.graph.primitives import arithmetic
from dragonlite.graph.primitives import elementwise as basic
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.reduce import Prod, Sum
from dragonlite.graph.primitives.views import Full, ViewOp
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, leaves
from dragonlite.onnx.sizes import is_fixed, never_negative
from dragonlite.ops.array import concat, full

# Larger results are left to the compiler, which computes constant ones once.
_LARGEST_FOLDED = 1024
_PIN_FIX = "declare the model's inputs with no shape, and each such size is compiled by itself"
_ON_SIZES: dict[type[Op], Callable[..., Any]] = {
    basic.Add: operator.add,
    basic.Subtract: operator.sub,
    basic.Multiply: operator.mul,
    basic.Negate: operator.neg,
    arithmetic.FloorDivide: operator.floordiv,
    arithmetic.Remainder: operator.mod,
    arithmetic.Maximum: larger,
    arithmetic.Minimum: smaller,
    arithmetic.Floor: lambda dim: dim,
    arithmetic.Abs: lambda dim: dim if never_negative(dim) else larger(dim, -dim),
}
_RELATIONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


class _Undecided(Exception):
    """The result depends on sizes in a way that has no formula."""


class _Pinned(Sizes):
    """Evaluates a symbolic size as its example value, and requires it to keep that value."""

    def __call__(self, dim: Dim) -> int:
        message = f"the model was read for a size of {example(dim)}, which is now {{}}"
        require_equal(dim, example(dim), message, dim, fix=_PIN_FIX)
        return example(dim)


def _whole(value: Any) -> Dim:
    if isinstance(value, Size):
        return value
    if not float(value).is_integer():
        raise _Undecided
    return int(value)


def _sign(difference: Dim, insist: bool) -> int:
    """A number with the sign of `difference`.

    If the formula does not decide it, this raises `_Undecided`; or with `insist`, it gives the
    example's sign and requires that of every call.
    """
    if not isinstance(difference, Size):
        return difference
    if never_negative(difference - 1) or never_negative(-difference - 1):
        return 1 if never_negative(difference - 1) else -1
    if not insist:
        raise _Undecided
    if sign := int(np.sign(example(difference))):
        require_at_least(
            difference * sign, 1, "the model takes another path for these sizes", fix=_PIN_FIX
        )
    return sign or _Pinned({})(difference)


def _each(function: Callable[..., Any], arrays: Sequence[Array]) -> Array:
    found = [function(*map(_whole, items)) for items in zip(*(x.flat for x in arrays), strict=True)]
    return np.array(found, object).reshape(arrays[0].shape)


def _on_sizes(op: Op, y: Tensor, arrays: Sequence[Array], insist: bool) -> Array:
    """The operator's result for arrays of objects, of which some are symbolic sizes."""
    if isinstance(op, Full):
        return np.full(constant_shape(y.shape), op.value, object)
    if type(op) in _ON_SIZES:
        return _each(_ON_SIZES[type(op)], arrays)
    if isinstance(op, basic.Compare):
        return _each(lambda a, b: _RELATIONS[op.relation](_sign(a - b, insist), 0), arrays)
    if isinstance(op, basic.Cast) and y.dtype != BOOL:
        return _each(lambda dim: dim, arrays)
    if isinstance(op, Sum | Prod):
        return np.asarray(
            (np.sum if isinstance(op, Sum) else np.prod)(arrays[0], op.axes, keepdims=True), object
        )
    picks = isinstance(op, ViewOp | Concat | basic.Identity)
    if picks or (
        isinstance(op, Gather | basic.Where) and arrays[isinstance(op, Gather)].dtype != object
    ):
        return np.asarray(op.reference(*arrays), object)
    raise _Undecided


def _result(y: Tensor, arrays: Sequence[Array], insist: bool) -> Array:
    """The value of `y`, given its inputs' values. With `insist`, it may pin symbolic sizes."""
    op = y.op
    assert op is not None
    try:
        if not all(is_fixed(x.shape) for x in (y, *y.inputs)):
            raise _Undecided
        if isinstance(getattr(op, "value", None), Size) or any(x.dtype == object for x in arrays):
            found = _on_sizes(op, y, arrays, insist)
            return found if any(isinstance(x, Size) for x in found.flat) else found.astype(y.dtype)
        op = op.with_sizes(Sizes({}))
    except (_Undecided, UnboundSymbol):
        if not insist:
            raise _Undecided from None
        op = op.with_sizes(_Pinned({}))
        arrays = [pinned(array).astype(x.dtype) for array, x in zip(arrays, y.inputs, strict=True)]
    with np.errstate(all="ignore"):
        result = op.reference(*arrays)
    return result if isinstance(op, MultipleResults) else np.asarray(result, y.dtype)


def pinned(values: Array) -> Array:
    """`values` with each symbolic size replaced by its example, which it must then keep."""
    if values.dtype != object:
        return values
    plain = [_Pinned({})(x) if isinstance(x, Size) else x for x in values.flat]
    return np.array(plain).reshape(values.shape)


def as_literal(values: Array, dtype: DType) -> Tensor:
    """A constant tensor of `values`. One repeated number becomes a fill, which can be fused."""
    if values.dtype == object:
        parts = [full(x, (1,), dtype) for x in values.flat]
        return (concat(parts) if parts[1:] else parts[0]).reshape(values.shape)
    values = np.asarray(values, dtype)
    if (
        0 < values.size <= _LARGEST_FOLDED
        and values.tobytes() == values.flat[0].tobytes() * values.size
    ):
        return full(values.flat[0].item(), values.shape, dtype)
    return Tensor.of(values)


class KnownValues:
    """The values that follow from the file's constants and from shapes, as arrays.

    An array of objects holds symbolic sizes.
    """

    def __init__(self) -> None:
        self._arrays: dict[Tensor, Array | None] = {}
        #: The variables, and the inputs with values, that were read as settings.
        self.consulted: set[Tensor] = set()
        #: The sizes that a Shape node has read from a tensor, which therefore cannot be negative.
        self.axis_lengths: set[Dim] = set()

    def declare(self, x: Tensor) -> Tensor:
        """Record that `x` is a constant, whose stored value will never change."""
        if x.storage is not None:
            self._arrays[x] = x.storage.read()
        return x

    def literal(self, x: Tensor) -> Array | None:
        """The value of `x`, or None unless it follows from constants and shapes.

        A computed value is also None if it is too large to fold.
        """
        for node in ancestors([x], self._arrays):
            if node not in self._arrays:
                self._arrays[node] = self._folded(node)
        return self._arrays[x]

    def _folded(self, y: Tensor) -> Array | None:
        arrays = [array for x in y.inputs if (array := self._arrays[x]) is not None]
        if (
            y.op is None
            or isinstance(y.op, HostOp | MultipleResults)
            or len(arrays) < len(y.inputs)
        ):
            return None
        if isinstance(y.op, basic.Identity):
            return arrays[0]
        if not isinstance(y.size, int) or y.size > _LARGEST_FOLDED:
            return None
        try:
            return _result(y, arrays, insist=False)
        except _Undecided:
            return None

    def folded(self, x: Tensor) -> Tensor:
        """`x` as a constant if its value is known and small, or else `x` itself."""
        values = self.literal(x) if x.inputs else None
        if values is None or values.size > _LARGEST_FOLDED:
            return x
        y = as_literal(values, x.dtype)
        self._arrays[y] = values
        return y

    def never_negative(self, x: Tensor) -> bool:
        """Whether every element of `x` is known to be 0 or more."""
        values = self.literal(x)
        return values is not None and all(
            dim in self.axis_lengths or never_negative(dim) for dim in values.flat
        )

    def follows_from_shapes(self, x: Tensor) -> bool:
        return all(self.literal(leaf) is not None for leaf in leaves([x]))

    def setting(self, x: Tensor) -> Array:
        """The value of `x`, for an operator that needs it as a shape or an axis.

        Finding it may pin symbolic sizes, or read variables, which are then added to `consulted`.
        """
        if (values := self.literal(x)) is not None:
            return values
        found: dict[Tensor, Any] = {
            y: array for y, array in self._arrays.items() if array is not None
        }
        for node in ancestors([x], found):
            if node in found:
                continue
            if node.op is not None:
                found[node] = _result(node, [found[y] for y in node.inputs], insist=True)
            elif node.storage is not None:
                found[node] = node.storage.read().copy()
                self.consulted.add(node)
            else:
                raise GraphError(
                    f"a shape or an axis depends on the value of {node.label}",
                    fix="give the model that input as an array, or use dragonlite.onnx.backend",
                )
        return np.asarray(found[x])
