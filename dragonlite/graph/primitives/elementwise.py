"""The elementwise primitives behind `Tensor`'s arithmetic, and the rules for their operands."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import numpy as np

from dragonlite.core.dtypes import (
    ANY_KIND,
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    NUMBERS,
    DType,
    is_float,
    kind_of,
)
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, Size
from dragonlite.errors import DTypeError, warn
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.op import Gradients, Op, PassThrough, Spec, is_tensor
from dragonlite.graph.primitives.views import Full, ViewOp, at_most_one
from dragonlite.graph.requirements import require_same_shape

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor

TensorLike: TypeAlias = "Tensor | float | Size | Array"

_MISMATCH = "shapes {} and {} cannot be combined element by element"


class Elementwise(Op):
    """An operator that works element by element, on inputs of one shape.

    Calling it broadcasts and promotes the operands as NumPy does.
    """

    #: How many leading operands are conditions, which take no part in promotion.
    conditions: ClassVar[int] = 0
    #: Whether integer operands become float32.
    floating: ClassVar[bool] = False
    #: Whether boolean operands become int64.
    counting: ClassVar[bool] = False

    def __call__(self, *operands: TensorLike) -> Tensor:
        return _apply(self, operands)

    def infer(self, *inputs: Tensor) -> Spec:
        shape = inputs[0].shape
        for x in inputs[1:]:
            if x.shape is not shape:
                shape = require_same_shape(shape, x.shape, _MISMATCH, shape, x.shape)
        if self.conditions:
            self.require_exact_dtype(BOOL, *inputs[: self.conditions])
        kinds = FLOATS if self.floating else NUMBERS if self.counting else ANY_KIND
        return Spec(shape, self.result_dtype(self.require_dtype(kinds, *inputs[self.conditions :])))

    def flops(self, y: Tensor) -> Dim:
        return y.size

    def result_dtype(self, dtype: DType) -> DType:
        """The result's dtype for operands of `dtype`. It raises if there is none."""
        return dtype


@deferrable
def _apply(op: Elementwise, operands: Sequence[TensorLike]) -> Tensor:
    like = next((x for x in operands if is_tensor(x)), None)
    if like is None:
        raise DTypeError(
            f"{type(op).__name__} needs a tensor", fix="wrap the value in dragonlite.constant()"
        )
    values = [_operand(x, like) for x in operands]
    shape = common_shape([x.shape for x in values if is_tensor(x)])
    common = common_dtype(values[op.conditions :], op.floating)
    common = INT64 if op.counting and common == BOOL else common
    inputs = []
    for index, x in enumerate(values):
        dtype = BOOL if index < op.conditions else common
        if is_tensor(x):
            inputs.append(x.astype(dtype).broadcast_to(shape))
        else:
            assert isinstance(x, int | float | Size)
            inputs.append(like.apply(Full(x, shape, dtype)))
    return like.apply(op, *inputs)


def _operand(value: object, like: Tensor) -> Tensor | float | Size:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        value = float(value)
    if is_tensor(value) or isinstance(value, int | float | Size):
        return value
    return like.of(value)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape that `shapes` broadcast to."""
    result: Shape = shapes[0] if shapes else ()
    for shape in shapes:
        if shape == result:
            continue
        dims: list[Dim] = []
        for a, b in itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1):
            if isinstance(a, int) and isinstance(b, int) and 1 not in (a, b):
                require_same_shape((a,), (b,), _MISMATCH, result, shape)
            if at_most_one(a) or at_most_one(b):
                dims.append(a if b == 1 or not at_most_one(a) else b)
            else:
                dims.append(b if isinstance(b, int) else a)
        result = tuple(reversed(dims))
    return result


def common_dtype(values: Sequence[Tensor | float | Size], floating: bool) -> DType:
    """The dtype that `values` are promoted to. With `floating`, it is a float.

    The rules are NumPy's, but an integer never widens a float, and a plain number widens an integer
    dtype only if it does not fit.
    """
    dtypes = [x.dtype for x in values if is_tensor(x)]
    if floats := [dtype for dtype in dtypes if is_float(dtype)]:
        dtype = np.result_type(*floats)
        if dtype != FLOAT32 and FLOAT32 in floats:
            _warn_of_widening(values)
        return dtype
    if floating or any(isinstance(x, float) for x in values):
        return FLOAT32
    dtype = np.result_type(BOOL, *dtypes)
    counts = [x for x in values if not is_tensor(x) and not isinstance(x, bool)]
    if dtype == BOOL:
        return INT64 if counts else dtype
    limits = np.iinfo(dtype)
    fit = all(limits.min <= x <= limits.max for x in counts if isinstance(x, int))
    return dtype if fit else INT64


def _warn_of_widening(values: Sequence[Tensor | float | Size]) -> None:
    """NumPy makes float64 by default, so a float64 array in a float32 graph is seldom meant."""
    wide = [x for x in values if is_tensor(x) and x.dtype == FLOAT64]
    for x in wide:
        while isinstance(x.op, ViewOp):
            x = x.inputs[0]
        if x.op or not x.storage:
            return
    warn(
        "a float64 array makes this float32 graph float64 from here on, which is much slower",
        "convert it with astype('float32'); to widen on purpose, use astype('float64')",
    )


class Identity(Elementwise, PassThrough, saved_as="identity"):
    """A node of its own for the same value, to carry a name or a requirement."""

    def flops(self, y: Tensor) -> Dim:
        return 0

    def reference(self, x: Array) -> Array:
        return x

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy]


class StopGradient(Identity, saved_as="stop_gradient"):
    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [None]


class StraightThrough(Elementwise, PassThrough, saved_as="straight_through"):
    """The value of the first input, whose gradient goes to the second input."""

    def reference(self, value: Array, surrogate: Array) -> Array:
        return value

    def grad(self, dy: Tensor, y: Tensor, value: Tensor, surrogate: Tensor) -> Gradients:
        return None, dy


@dataclass(frozen=True)
class Cast(Elementwise, saved_as="cast"):
    """A conversion to `dtype`. Floats saturate when they become integers, and NaN becomes 0."""

    dtype: DType

    def result_dtype(self, dtype: DType) -> DType:
        return self.dtype

    def reference(self, x: Array) -> Array:
        if is_float(x.dtype) and kind_of(self.dtype) in INTEGERS:
            # NumPy leaves these to the processor. Saturating keeps a wild label out of range.
            limits = np.iinfo(self.dtype)
            inside = np.where((x >= limits.min) & (x < limits.max + 1.0), x, 0).astype(self.dtype)
            return np.where(
                x >= limits.max + 1.0, limits.max, np.where(x < limits.min, limits.min, inside)
            )
        return x.astype(self.dtype)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy.astype(x.dtype)]


class Add(Elementwise, saved_as="add"):
    def reference(self, a: Array, b: Array) -> Array:
        return np.add(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return dy, dy


class _Signed(Elementwise):
    def result_dtype(self, dtype: DType) -> DType:
        if dtype == BOOL:
            raise DTypeError(
                "booleans cannot be subtracted or negated", fix="convert them with astype first"
            )
        return dtype


class Subtract(_Signed, saved_as="subtract"):
    def reference(self, a: Array, b: Array) -> Array:
        return np.subtract(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return dy, -dy


class Multiply(Elementwise, saved_as="multiply"):
    def reference(self, a: Array, b: Array) -> Array:
        return np.multiply(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return dy * b, dy * a


class Divide(Elementwise, saved_as="divide"):
    floating = True

    def reference(self, a: Array, b: Array) -> Array:
        return np.divide(a, b)

    def grad(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return dy / b, -dy * y / b


class Negate(_Signed, saved_as="negate"):
    def reference(self, x: Array) -> Array:
        return np.negative(x)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [-dy]


@dataclass(frozen=True)
class Compare(Elementwise, saved_as="compare"):
    """A comparison of two operands. `relation` is NumPy's name for it."""

    relation: str

    def result_dtype(self, dtype: DType) -> DType:
        if self.relation not in ("less", "less_equal", "equal", "not_equal"):
            raise self.invalid(f"{self.relation!r} is not a relation")
        return BOOL

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(getattr(np, self.relation)(a, b))


@dataclass(frozen=True)
class Bitwise(Elementwise, saved_as="bitwise"):
    """A logical operation on each bit of two integers or booleans."""

    operation: str

    def result_dtype(self, dtype: DType) -> DType:
        if self.operation not in ("and", "or", "xor"):
            raise self.invalid(f"{self.operation!r} is not an operation")
        if is_float(dtype):
            raise DTypeError(f"bitwise {self.operation} needs integers or booleans, not {dtype}")
        return dtype

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(getattr(np, f"bitwise_{self.operation}")(a, b))


class Where(Elementwise, saved_as="where"):
    conditions = 1

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def grad(self, dy: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return None, self(condition, dy, 0), self(condition, 0, dy)
