"""`Tensor`: declaring one, its value, and its operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dragonlite.errors import DTypeError, GraphError, ShapeError, blaming
from dragonlite.graph import elementwise, fillers, reduce, views
from dragonlite.graph.deferred import Reference, deferrable
from dragonlite.graph.elementwise import Bitwise, Compare, Operand
from dragonlite.graph.matmul import MatMul
from dragonlite.graph.memory import Array
from dragonlite.graph.node import Node
from dragonlite.graph.op import (
    FLOAT32,
    INT64,
    DType,
    Spec,
    as_dims,
    as_dtype,
    normalize_axes,
    normalize_axis,
)
from dragonlite.graph.scopes import current_origin, current_prefix
from dragonlite.graph.sizes import Dim, Size, constant_shape, product, symbol
from dragonlite.graph.storage import Storage
from dragonlite.graph.workspace import get_default_workspace

Axes = int | Sequence[int] | None


def as_array(value: object, dtype: DType | None, what: str) -> Array:
    """`value` as an array. Without `dtype`, arrays keep theirs and Python floats are float32."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{what} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"{what} must be an array of numbers, not {type(value).__name__}")
    if dtype is None:
        plain_floats = array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic)
        dtype = FLOAT32 if plain_floats else as_dtype(array.dtype)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype, copy=False)
    if dtype.kind != "f" and converted is not array and not np.array_equal(converted, array):
        raise DTypeError(
            f"{what} holds values that {dtype} cannot", fix="round them, or declare another dtype"
        )
    return converted


class Tensor(Node):
    """A symbolic array. One that is declared, not computed, can also hold a value.

    The name gets the scope's prefix and is made unique; without one the tensor is anonymous.
    None in `shape` is a size that varies. With no shape, the first call or value supplies it.
    """

    __array_ufunc__ = None  # so that `array * tensor` comes to us

    declared_dtype: DType = FLOAT32

    def __init__(
        self,
        name: str | None = None,
        shape: Sequence[Dim | None] | None = None,
        dtype: DTypeLike | None = None,
    ):
        self.declared_dtype = as_dtype(dtype or FLOAT32)
        spec = None
        if shape is not None:
            sizes = [
                symbol(f"{name or 'tensor'}.shape[{axis}]") if dim is None else dim
                for axis, dim in enumerate(shape if np.iterable(shape) else [shape])
            ]
            dims = as_dims(sizes, "a shape")
            if any(isinstance(dim, int) and dim < 0 for dim in dims):
                raise ShapeError(f"shape {dims} has a negative size", fix="use None if it varies")
            spec = Spec(dims, self.declared_dtype)
        self._link(None, (), spec)
        self.workspace = get_default_workspace()
        if name:
            self.name = self.workspace.add(self, current_prefix() + name)

    @classmethod
    def Ref(cls, name: str | None = None) -> Tensor:
        """The tensor with exactly this name, which need not have been declared yet."""
        workspace = get_default_workspace()
        if not name:
            return cls()
        if name in workspace:
            return workspace[name]
        reference = cls.node(Reference(name), (), None)
        reference.name, reference.workspace = name, workspace
        return reference

    @classmethod
    def of(cls, value: object) -> Tensor:
        """An anonymous tensor that holds a copy of `value`."""
        array = as_array(value, None, "an operand")
        return cls.leaf(array.shape, array.dtype, Storage.of(array))

    def resolved(self) -> Tensor:
        """The tensor that a `Ref` stands for; any other tensor stands for itself."""
        if not isinstance(self.op, Reference):
            return self
        assert self.workspace is not None
        with blaming(self.origin):
            return self.workspace[self.name]

    def get_value(self) -> Array:
        """A copy of the value."""
        storage = self.resolved().storage
        if storage is None:
            raise GraphError(
                f"{self.label} has no value",
                fix="give it a filler or a value, or compute it with dragonlite.function",
            )
        return storage.read().copy()

    def set_value(self, value: ArrayLike) -> Self:
        tensor = self.resolved()
        if tensor.op is not None:
            raise GraphError(f"{self.label} is computed, so it cannot be given a value")
        dtype = tensor.spec.dtype if tensor.spec else tensor.declared_dtype
        array = as_array(value, dtype, f"the value of {self.label}")
        if tensor.spec and not _fits(tensor.shape, array.shape):
            raise ShapeError(f"{self.label} has shape {tensor.shape}, not {array.shape}")
        tensor.storage = tensor.storage or Storage(array.shape, dtype)
        tensor.storage.write(array)
        return self

    def Variable(self) -> Self:
        """Declare that a function's argument, or `set_value`, supplies the value."""
        return self

    def Fill(self, type: str, **options: Any) -> Self:
        spec = self.resolved().spec
        if spec is None or any(isinstance(dim, Size) for dim in spec.shape):
            raise ShapeError(
                f"{self.label} cannot be filled before its shape is known",
                origin=current_origin(),
                fix="declare it with shape=(...), giving every size",
            )
        with blaming(current_origin()):
            values = fillers.fill(type, constant_shape(spec.shape), **options)
        return self.set_value(values.astype(spec.dtype))

    def Constant(self, value: float = 0) -> Self:
        return self.Fill("constant", value=value)

    def Uniform(self, low: float = 0, high: float = 1) -> Self:
        return self.Fill("uniform", low=low, high=high)

    def Normal(self, mu: float = 0, sigma: float = 1) -> Self:
        return self.Fill("normal", mean=mu, std=sigma)

    def Gaussian(self, mean: float = 0, std: float = 1) -> Self:
        return self.Normal(mean, std)

    def TruncatedNormal(self, mu: float = 0, sigma: float = 1) -> Self:
        """Normal, with values beyond two sigma drawn again."""
        return self.Fill("truncated_normal", mean=mu, std=sigma)

    def GlorotUniform(self, scale: float = 3) -> Self:
        return self.Fill("glorot_uniform", scale=scale)

    def GlorotNormal(self, scale: float = 2) -> Self:
        return self.Fill("glorot_normal", scale=scale)

    @deferrable
    def astype(self, dtype: DTypeLike) -> Tensor:
        wanted = as_dtype(dtype)
        return self if wanted == self.dtype else self.apply(elementwise.Cast(wanted), self)

    @deferrable
    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """One size may be -1, for whatever remains."""
        dims = list(as_dims(shape, "a shape"))
        negative = [dim for dim in dims if isinstance(dim, int) and dim < 0]
        if negative not in ([], [-1]):
            raise ShapeError(f"cannot reshape to {tuple(dims)}: only one size may be -1")
        if negative:
            given, remaining = [dim for dim in dims if dim != -1], list(self.shape)
            for dim in list(given):
                if dim in remaining:  # cancelling first keeps symbolic sizes simple
                    given.remove(dim)
                    remaining.remove(dim)
            dims[dims.index(-1)] = product(remaining) // (product(given) or 1)
        return self if tuple(dims) == self.shape else views.Reshape(tuple(dims))(self)

    @deferrable
    def transpose(self, axes: Sequence[int] | None = None) -> Tensor:
        listed = reversed(range(self.ndim)) if axes is None else axes
        order = tuple(normalize_axis(axis, self.ndim) for axis in listed)
        return self if order == tuple(range(self.ndim)) else views.Transpose(order)(self)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @deferrable
    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        dims = as_dims(shape, "a shape")
        x = self.reshape((1,) * (len(dims) - self.ndim) + self.shape)
        return x if x.shape == dims else views.Broadcast(dims)(x)

    @deferrable
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        x = self if self.dtype.kind == "f" else self.astype(INT64)
        return x._reduced(reduce.Sum, axis, keepdims)

    @deferrable
    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduced(reduce.Max, axis, keepdims)

    @deferrable
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        count = product(self.shape[index] for index in normalize_axes(axis, self.ndim))
        return self.sum(axis, keepdims) / count

    def _reduced(self, kind: type[reduce.Reduce], axis: Axes, keepdims: bool) -> Tensor:
        axes = normalize_axes(axis, self.ndim)
        long_axes = tuple(index for index in axes if self.shape[index] != 1)
        y = kind(long_axes)(self) if long_axes else self
        return y if keepdims else y.reshape([d for i, d in enumerate(y.shape) if i not in axes])

    def __matmul__(self, other: Tensor | Array) -> Tensor:
        return _matmul(self, other if isinstance(other, Tensor) else self.of(other))

    def __rmatmul__(self, other: Array) -> Tensor:
        return _matmul(self.of(other), self)

    def __add__(self, other: Operand) -> Tensor:
        return elementwise.Add()(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise.Add()(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise.Subtract()(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise.Subtract()(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise.Multiply()(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise.Multiply()(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise.Divide()(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise.Divide()(other, self)

    def __neg__(self) -> Tensor:
        return elementwise.Negate()(self)

    def __lt__(self, other: Operand) -> Tensor:
        return Compare("less")(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return Compare("less_equal")(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return Compare("less")(other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return Compare("less_equal")(other, self)

    def __and__(self, other: Operand) -> Tensor:
        return Bitwise("and")(self, other)

    def __or__(self, other: Operand) -> Tensor:
        return Bitwise("or")(self, other)

    def __bool__(self) -> NoReturn:
        raise DTypeError(
            f"{self.label} is symbolic, so it is neither true nor false",
            fix="choose between tensors with ops.where",
        )

    def __repr__(self) -> str:
        known = f", shape={self.spec.shape}, dtype={self.spec.dtype}" if self.spec else ""
        return f"Tensor({self.name!r}{known})"


def _fits(declared: Sequence[Dim], shape: tuple[int, ...]) -> bool:
    return len(declared) == len(shape) and all(
        isinstance(dim, Size) or dim == size for dim, size in zip(declared, shape, strict=True)
    )


@deferrable
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    dtype = elementwise.common_dtype([a, b], floating=False)
    if dtype.kind == "b":
        return _matmul(a.astype(INT64), b) > 0
    a, b = a.astype(dtype), b.astype(dtype)
    if a.ndim > 2 and b.ndim == 2:
        rows = a.shape[:-1]
        return MatMul()(a.reshape((product(rows), a.shape[-1])), b).reshape((*rows, b.shape[1]))
    return MatMul()(a, b)


def constant(
    value: ArrayLike,
    dtype: DTypeLike | None = None,
    shape: Sequence[int | None] | None = None,
    name: str | None = None,
    verify_shape: bool = False,
) -> Tensor:
    """A tensor that holds `value`, named `<name>:0`.

    With `shape`, one element is repeated and more are reshaped. With `verify_shape`, the value
    must have that shape already.
    """
    with blaming(current_origin()):
        array = as_array(value, None if dtype is None else as_dtype(dtype), "a constant")
        if shape is not None:
            array = _shaped_constant(array, tuple(shape), verify_shape)
    tensor = Tensor(None, array.shape, array.dtype).set_value(array)
    tensor.name = get_default_workspace().add(tensor, current_prefix() + (name or "Const"), ":0")
    return tensor


def _shaped_constant(array: Array, shape: tuple[int | None, ...], verify: bool) -> Array:
    if len(shape) == array.ndim and all(
        dim in (None, size) for dim, size in zip(shape, array.shape, strict=True)
    ):
        return array
    dims = [dim for dim in shape if dim is not None]
    if verify or len(dims) < len(shape) or array.size not in (1, product(dims)):
        raise ShapeError(f"a constant of shape {array.shape} does not fit shape {shape}")
    return np.broadcast_to(array.reshape(()), dims) if array.size == 1 else array.reshape(dims)
