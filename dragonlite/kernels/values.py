"""The numbers of the kernel language. Arithmetic on them records instructions.

A value is a scalar or has one number for each lane; scalars spread to vectors as needed. Integer
`//` and `%` are for indices: both operands must be non-negative. Plain ints and `Size`s mix with
values, and stay plain among themselves.
"""

from __future__ import annotations

from typing import Any, NoReturn, TypeAlias, overload

import numpy as np

from dragonlite.core.dtypes import BOOL, INT64, TRAITS, DType, is_float
from dragonlite.core.sizes import Dim, Size, larger, smaller
from dragonlite.kernels.ir import Block, Instruction

Index: TypeAlias = "Value | int | Size"
Number: TypeAlias = "Value | float | Size"

_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


class Tracer:
    """Records instructions. A pure one is recorded once, in the outermost block it can be in."""

    def __init__(self) -> None:
        self.root = self.block = Block(0)
        #: What the kernel is passed, in order: sizes and addresses.
        self.arguments: list[Any] = []
        self.parameters: list[Instruction] = []
        self._known: dict[tuple[Any, ...], Instruction] = {}
        self._passed: dict[Any, Value] = {}

    def pure(
        self,
        op: str,
        args: tuple[Value, ...],
        dtype: DType,
        vector: bool = False,
        pointer: bool = False,
        detail: Any = None,
    ) -> Value:
        """An instruction with no effects. Equal ones are merged, and it is hoisted out of loops."""
        operands = tuple([arg.instruction for arg in args])
        key = op, operands, dtype, repr(detail)  # repr tells 0.0 from -0.0
        instruction = self._known.get(key)
        if instruction is None:
            block = self.root
            for operand in operands:
                if operand.block.depth > block.depth:
                    block = operand.block
            instruction = Instruction(op, operands, dtype, block, vector, pointer, detail)
            block.instructions.append(instruction)
            self._known[key] = instruction
        return Value(self, instruction)

    def here(
        self,
        op: str,
        args: tuple[Value, ...],
        dtype: DType,
        vector: bool = False,
        detail: Any = None,
    ) -> Value:
        """An instruction that touches memory or control, and so stays where it is written."""
        operands = tuple([arg.instruction for arg in args])
        instruction = Instruction(op, operands, dtype, self.block, vector, False, detail)
        self.block.instructions.append(instruction)
        return Value(self, instruction)

    def parameter(self, argument: Any, dtype: DType, pointer: bool) -> Value:
        """The value of a kernel argument, which is added to the arguments if it is new."""
        if argument not in self._passed:
            value = self.pure("parameter", (), dtype, False, pointer, len(self.arguments))
            self._passed[argument] = value
            self.arguments.append(argument)
            self.parameters.append(value.instruction)
        return self._passed[argument]

    def value(self, number: Number, dtype: DType = INT64) -> Value:
        """`number` as a value; `dtype` applies if it is not one yet."""
        if isinstance(number, Value):
            return number
        if isinstance(number, Size):
            return self.parameter(number, INT64, pointer=False).astype(dtype)
        if type(number) is int and dtype is INT64 and abs(number) < 2**63:  # most numbers are
            return self.pure("constant", (), dtype, detail=number)
        with np.errstate(over="ignore"):
            constant = np.asarray(number).astype(dtype).item()
        return self.pure("constant", (), dtype, detail=constant)

    def aligned(self, *numbers: Number) -> list[Value]:
        """`numbers` as values of one dtype, which are all vectors if any of them is."""
        dtype, vector = None, False
        for number in numbers:
            if isinstance(number, Value):
                assert dtype is None or dtype == number.instruction.dtype
                dtype, vector = number.instruction.dtype, vector or number.instruction.vector
        values = [self.value(number, INT64 if dtype is None else dtype) for number in numbers]
        return [value.spread() for value in values] if vector else values


class Value:
    """A scalar or a vector in a kernel: the result of one instruction."""

    __slots__ = ("instruction", "tracer")

    def __init__(self, tracer: Tracer, instruction: Instruction):
        self.tracer = tracer
        self.instruction = instruction

    @property
    def dtype(self) -> DType:
        return self.instruction.dtype

    @property
    def vector(self) -> bool:
        return self.instruction.vector

    def spread(self) -> Value:
        """This value as a vector. A scalar is repeated in every lane."""
        return self if self.vector else self.tracer.pure("splat", (self,), self.dtype, True)

    def astype(self, dtype: DType) -> Value:
        """This value converted. Floats saturate when they become integers, and NaN becomes 0."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.not_equal(0)
        if self.instruction.op == "cast" and TRAITS[dtype].compute == self.dtype:
            (narrow,) = self.instruction.args
            if narrow.dtype == dtype:  # it was only widened
                return Value(self.tracer, narrow)
        return self.tracer.pure("cast", (self,), dtype, self.vector)

    def rounded_to(self, dtype: DType) -> Value:
        """This value as an element of a tensor of `dtype`, in the type that computes with those."""
        return self.astype(dtype).astype(TRAITS[dtype].compute)

    def view(self, dtype: DType) -> Value:
        """The same bits as another dtype."""
        return self.tracer.pure("bitcast", (self,), dtype, self.vector)

    def call(self, function: str) -> Value:
        return self.tracer.pure("call", (self,), self.dtype, self.vector, detail=function)

    def as_ramp(self) -> tuple[Value, Index] | None:
        """(first, step) if the lanes are evenly spaced. A step of 1 makes a load contiguous."""
        if self.instruction.op != "ramp":
            return None
        first, step = (Value(self.tracer, arg) for arg in self.instruction.args)
        return first, step.instruction.detail if step.instruction.op == "constant" else step

    def _binary(self, op: str, a: Number, b: Number) -> Value:
        left, right = self.tracer.aligned(a, b)
        dtype = BOOL if op in _COMPARISONS else left.dtype
        return self.tracer.pure(op, (left, right), dtype, left.vector)

    def _is(self, other: Number, number: int) -> bool:
        return not is_float(self.dtype) and isinstance(other, int) and other == number

    def __add__(self, other: Number) -> Value:
        if self._is(other, 0):
            return self
        if self.instruction.op == "constant" and self._is(self.instruction.detail, 0):
            return self.tracer.value(other, self.dtype)
        if (
            (mine := _affine(self))
            and (theirs := _affine(other))
            and (mine[1], theirs[1]) != (0, 0)
        ):
            return ramp(self.tracer, mine[0] + theirs[0], mine[1] + theirs[1])
        return self._binary("add", self, other)

    def __mul__(self, other: Number) -> Value:
        if self._is(other, 1):
            return self
        if self._is(other, 0):
            return self.tracer.value(0, self.dtype)
        if (mine := self.as_ramp()) and (theirs := _affine(other)) and theirs[1] == 0:
            return ramp(self.tracer, mine[0] * theirs[0], mine[1] * theirs[0])
        return self._binary("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Number) -> Value:
        if self.as_ramp() or self._is(other, 0):
            return self + other * -1
        return self._binary("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return self._binary("sub", other, self)

    def __neg__(self) -> Value:
        if not is_float(self.dtype):
            return 0 - self
        return self.tracer.pure("neg", (self,), self.dtype, self.vector)

    def __truediv__(self, other: Number) -> Value:
        return self._binary("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return self._binary("div", other, self)

    def __floordiv__(self, other: Index) -> Value:
        return self if self._is(other, 1) else self._binary("div", self, _nonzero(other))

    def __mod__(self, other: Index) -> Value:
        return self * 0 if self._is(other, 1) else self._binary("rem", self, _nonzero(other))

    def truncating_divide(self, divisor: Value) -> Value:
        """The quotient of integers of either sign, rounded towards 0.

        The caller rules out a divisor of 0, and overflow.
        """
        return self._binary("quot", self, divisor)

    def fmod(self, divisor: Value) -> Value:
        return self._binary("rem", self, divisor)

    def __and__(self, other: Number) -> Value:
        return self if other is True else self._binary("and", self, other)

    __rand__ = __and__

    def __or__(self, other: Number) -> Value:
        return self._binary("or", self, other)

    def __xor__(self, other: Number) -> Value:
        return self._binary("xor", self, other)

    def __lshift__(self, bits: int) -> Value:
        return self._binary("shl", self, bits) if bits else self

    def __rshift__(self, bits: int) -> Value:
        return self._binary("shr", self, bits)

    def __lt__(self, other: Number) -> Value:
        return self._binary("lt", self, other)

    def __le__(self, other: Number) -> Value:
        return self._binary("le", self, other)

    def __gt__(self, other: Number) -> Value:
        return self._binary("lt", other, self)

    def __ge__(self, other: Number) -> Value:
        return self._binary("le", other, self)

    def equal(self, other: Number) -> Value:
        return self._binary("eq", self, other)

    def not_equal(self, other: Number) -> Value:
        return self._binary("ne", self, other)

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is not known while tracing; use when() or select()")


def _nonzero(divisor: Index) -> Index:
    """`divisor`, made at least 1: a hoisted division runs even if its loop is empty."""
    return divisor if isinstance(divisor, Value) else larger(divisor, 1)


def _affine(number: Number) -> tuple[Index, Index] | None:
    """(first, step) for a scalar, whose step is 0, or for evenly spaced lanes; else None."""
    if isinstance(number, Value):
        return number.as_ramp() if number.vector else (number, 0)
    return (number, 0) if isinstance(number, int | Size) else None


def ramp(tracer: Tracer, first: Index, step: Index) -> Value:
    """The vector first, first + step, first + 2 * step, and so on."""
    return tracer.pure("ramp", (tracer.value(first), tracer.value(step)), INT64, True)


def select(condition: Value, a: Number, b: Number) -> Value:
    tracer = condition.tracer
    a, b = tracer.aligned(a, b)
    if condition.vector:
        a, b = a.spread(), b.spread()
    return tracer.pure("select", (condition, a, b), a.dtype, a.vector)


def fma(a: Value, b: Number, c: Number) -> Value:
    """a * b + c."""
    if not is_float(a.dtype):
        return a * b + c
    args = tuple(a.tracer.aligned(a, b, c))
    return a.tracer.pure("fma", args, a.dtype, args[0].vector)


@overload
def least(a: Value, b: Index) -> Value: ...
@overload
def least(a: Index, b: Index) -> Index: ...


def least(a: Index, b: Index) -> Index:
    if isinstance(a, Value) or isinstance(b, Value):
        return select(_less(a, b), a, b)
    return smaller(a, b)


@overload
def most(a: Value, b: Index) -> Value: ...
@overload
def most(a: Index, b: Index) -> Index: ...


def most(a: Index, b: Index) -> Index:
    if isinstance(a, Value) or isinstance(b, Value):
        return select(_less(a, b), b, a)
    return larger(a, b)


def _less(a: Index, b: Index) -> Value:
    if isinstance(a, Value):
        return a < b
    assert isinstance(b, Value)
    return b > a


def unravel(flat: Value, sizes: list[Dim]) -> list[Value]:
    """The row-major index of position `flat` in an array of shape `sizes`."""
    index = []
    for size in reversed(sizes[1:]):
        index.append(flat % size)
        flat = flat // size
    return [flat, *reversed(index)][: len(sizes)]
