"""`Tensor`: declaring one, its value, and its operators."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dragonlite.core.arrays import DLPACK_HOST, as_array
from dragonlite.core.dtypes import FLOAT32, INT64, as_dtype, is_float
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, Size, constant_shape, product, symbol
from dragonlite.core.storage import Storage
from dragonlite.errors import DTypeError, GraphError, ShapeError, blaming
from dragonlite.graph import fillers, indexing
from dragonlite.graph.defaults import get_default_workspace
from dragonlite.graph.deferred import Reference, copy_if_array, deferrable
from dragonlite.graph.op import Spec, as_dims, normalize_axes, normalize_axis
from dragonlite.graph.primitives import arithmetic, elementwise, reduce, views
from dragonlite.graph.primitives.elementwise import Bitwise, Compare, TensorLike
from dragonlite.graph.primitives.matmul import matmul
from dragonlite.graph.scopes import current_origin, current_prefix
from dragonlite.graph.variable import VariableNode

Axes = int | Sequence[int] | None


def _operator(name: str) -> Callable[..., Tensor]:
    """A method that calls the function of this name in `ops`, which is imported on first use."""

    def method(x: Tensor, /, *arguments: Any, **options: Any) -> Tensor:
        y: Tensor = getattr(importlib.import_module("dragonlite.ops"), name)(
            x, *arguments, **options
        )
        return y

    return method


class Tensor(VariableNode):
    """A symbolic array. One that is declared, not computed, can also hold a value.

    The name gets the scope's prefix and is made unique; without one the tensor is anonymous.
    None in `shape` is a size that varies. With no shape, the first call or value supplies it.
    """

    __array_ufunc__ = None  # so that `array * tensor` comes to us

    def __init__(
        self,
        name: str | None = None,
        shape: Sequence[Dim | None] | None = None,
        dtype: DTypeLike | None = None,
    ):
        self.declared_dtype = as_dtype(dtype or FLOAT32)
        self.states_dtype = dtype is not None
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
        self.is_variable = True
        self.workspace = workspace = get_default_workspace()
        if name:
            self.name = workspace.add(self, current_prefix() + name)

    @classmethod
    def Ref(
        cls,
        name: str | None = None,
        shape: Sequence[Dim | None] | None = None,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """The tensor with exactly this name, which need not have been declared yet.

        If it has not, a `shape` or a `dtype` declares it, and so does a value or a filler.
        """
        workspace, stated = get_default_workspace(), cls(None, shape, dtype)
        if not name:
            return stated
        if name in workspace:
            with blaming(current_origin()):
                return workspace[name]._agreeing_with(stated)
        if shape is not None or dtype is not None:
            stated.name = workspace.add(stated, name)
            return stated
        reference = cls.node(Reference(name), (), None)
        reference.name, reference.workspace = name, workspace
        return reference

    def _agreeing_with(self, stated: Tensor) -> Self:
        """This tensor, which takes the shape and dtype of `stated` if it has none yet."""
        known = self.spec or self.storage
        if known is None and self.op is None:
            if stated.states_dtype and not self.states_dtype:
                self.declared_dtype, self.states_dtype = stated.declared_dtype, True
            if stated.spec:
                self.spec = Spec(stated.shape, self.declared_dtype)
                self._fill_if_sized()
        fix = "leave the shape and dtype out, or use another name"
        dtype = known.dtype if known else self.declared_dtype
        if stated.states_dtype and (known or self.op is None) and stated.declared_dtype != dtype:
            raise DTypeError(f"{self.label} is {dtype}, not {stated.declared_dtype}", fix=fix)
        if stated.spec and self.spec and not shapes_fit(self.shape, stated.shape):
            raise ShapeError(f"{self.label} has shape {self.shape}, not {stated.shape}", fix=fix)
        return self

    @classmethod
    def of(cls, value: object) -> Tensor:
        """An anonymous tensor that holds a copy of `value`."""
        array = as_array(value, None, "an operand")
        return cls.leaf(array.shape, array.dtype, Storage.of(array))

    def resolved(self) -> Tensor:
        """The tensor that a `Ref` stands for; any other tensor stands for itself."""
        if not isinstance(self.op, Reference):
            return self
        with blaming(self.origin):
            if (workspace := self.workspace) is None:
                fix = "keep the net that owns the workspace"
                raise GraphError(f"the workspace of {self.label} no longer exists", fix=fix)
            return workspace[self.name]

    def _is_new_name(self) -> bool:
        """Whether this is a `Ref` to a name that its workspace lacks."""
        workspace = self.workspace if isinstance(self.op, Reference) else None
        return workspace is not None and self.name not in workspace

    def _held(self) -> Storage:
        """The storage of this tensor's value. It raises if there is none."""
        storage = self.resolved().storage
        if storage is None:
            fix = "give it a filler or a value, or compute it with dragonlite.function"
            if self.resolved().filler:
                fix = "its filler waits for a shape: declare one, or run an operator that sizes it"
            raise GraphError(f"{self.label} has no value", fix=fix)
        return storage

    def get_value(self) -> Array:
        """A copy of the value."""
        return self._held().read().copy()

    def __dlpack__(self, **options: Any) -> Any:
        """The value in host memory, shared and not copied: each side sees the other's writes."""
        return self._held().view().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_HOST

    if not TYPE_CHECKING:  # a tensor is not to pass for an ArrayLike

        def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
            """Refuse conversion. NumPy would otherwise index every element, as for a sequence."""
            raise DTypeError(
                f"{self.label} is symbolic, so NumPy cannot read it",
                origin=current_origin(),
                fix="use dragonlite.ops on it, compute it with dragonlite.function, or get_value()",
            )

    def set_value(self, value: ArrayLike) -> Self:
        if self._is_new_name() and (workspace := self.workspace):
            workspace.feed(self.name, value)
            return self
        tensor = self.resolved()
        if tensor.op is not None and tensor.storage is None:
            raise GraphError(f"{self.label} is computed, so it cannot be given a value")
        known = tensor.spec or tensor.storage
        dtype = known.dtype if known else tensor.declared_dtype
        array = as_array(value, dtype, f"the value of {self.label}")
        if tensor.spec and not shapes_fit(tensor.shape, array.shape):
            raise ShapeError(f"{self.label} has shape {tensor.shape}, not {array.shape}")
        tensor.storage = tensor.storage or Storage(array.shape, dtype)
        tensor.storage.write(array)
        tensor.filler = None
        return self

    def Variable(self) -> Self:
        """Declare that a function's argument, or `set_value`, supplies the value."""
        return self

    def Placeholder(self) -> Self:
        """`Variable`, under the name that suits an input."""
        return self

    def Fill(self, type: str, **options: Any) -> Self:
        """Give the tensor a value from the named filler: now, or once an operator has sized it."""
        with blaming(current_origin()):
            filler = fillers.filler(type, **options)
            if self._is_new_name() and (workspace := self.workspace):
                workspace._declare(self.name, None)
            tensor = self.resolved()
            if tensor.op is not None and tensor.storage is None:
                raise GraphError(f"{self.label} is computed, so it cannot be filled")
            tensor.filler = filler
            tensor._fill_if_sized()
        return self

    def _fill_if_sized(self) -> None:
        known, filler = self.spec or self.storage, self.filler
        if known is None or filler is None:
            return
        self.filler = None
        if any(isinstance(dim, Size) for dim in known.shape):
            raise ShapeError(
                f"{self.label} cannot be filled before its shape is known",
                fix="declare it with shape=(...), giving every size",
            )
        self.set_value(filler(constant_shape(known.shape)).astype(known.dtype))

    def _take_shape(self, shape: tuple[int, ...]) -> None:
        """Give a tensor whose filler is waiting its shape, and so its value."""
        self.spec = Spec(shape, self.declared_dtype)
        self._fill_if_sized()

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

    def GlorotUniform(self, scale: float = 3, mode: str = "fan_in") -> Self:
        return self.Fill("glorot_uniform", scale=scale, mode=mode)

    def GlorotNormal(self, scale: float = 2, mode: str = "fan_in") -> Self:
        return self.Fill("glorot_normal", scale=scale, mode=mode)

    def copy(self) -> Tensor:
        """An equal tensor that is a node of its own, for `grad` or a function to refer to."""
        return elementwise.Identity()(self)

    @deferrable
    def astype(self, dtype: DTypeLike) -> Tensor:
        if isinstance(dtype, np.dtype) and dtype == self.dtype:  # the compiler's own ones too
            return self
        wanted = as_dtype(dtype)
        return self if wanted == self.dtype else self.apply(elementwise.Cast(wanted), self)

    @deferrable
    def reshape(self, shape: Dim | Sequence[Dim], *more: Dim) -> Tensor:
        """The same elements in another shape. One size may be -1, for whatever remains."""
        dims = list(as_dims((shape, *more) if more else shape, "a shape"))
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
    def transpose(self, axes: int | Sequence[int] | None = None, *more: int) -> Tensor:
        given: Any = (axes, *more) if more or isinstance(axes, int | np.integer) else axes
        listed = reversed(range(self.ndim)) if axes is None else given
        order = tuple(normalize_axis(axis, self.ndim) for axis in listed)
        return self if order == tuple(range(self.ndim)) else views.Transpose(order)(self)

    @deferrable
    def dimshuffle(self, *pattern: int | str | Sequence[int | str]) -> Tensor:
        """The tensor with its axes in this order.

        "x" inserts an axis of size 1, and an axis that is left out is dropped.
        """
        order: Sequence[Any] = pattern
        if len(order) == 1 and isinstance(order[0], list | tuple):
            order = order[0]
        kept = [normalize_axis(axis, self.ndim) for axis in order if axis != "x"]
        dropped = [axis for axis in range(self.ndim) if axis not in kept]
        shape = [1 if axis == "x" else self.shape[axis] for axis in order]
        return self.transpose(kept + dropped).reshape(shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """Each matrix in the last two axes, transposed."""
        return self.swapaxes(-1, -2)

    def ravel(self) -> Tensor:
        return self.reshape(-1)

    flatten = ravel
    all, any, argmax, argmin, argsort = map(
        _operator, ("all", "any", "argmax", "argmin", "argsort")
    )
    clip, cumsum, prod, repeat, round = map(
        _operator, ("clip", "cumsum", "prod", "repeat", "round")
    )
    squeeze, std, swapaxes, var = map(_operator, ("squeeze", "std", "swapaxes", "var"))

    @deferrable
    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        if shape is self.shape or (dims := as_dims(shape, "a shape")) == self.shape:
            return self
        own = (1,) * (len(dims) - self.ndim) + self.shape
        if len(own) == len(dims):
            pairs = zip(own, dims, strict=True)
            own = tuple(1 if old != new and views.at_most_one(old) else old for old, new in pairs)
        x = self.reshape(own)
        return x if x.shape == dims else views.Broadcast(dims)(x)

    @deferrable
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        x = self if is_float(self.dtype) else self.astype(INT64)
        return x._reduced(reduce.Sum, axis, keepdims)

    @deferrable
    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduced(reduce.Max, axis, keepdims)

    @deferrable
    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return arithmetic.mirrored(arithmetic.mirrored(self).max(axis, keepdims))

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
        return matmul(self, other if isinstance(other, Tensor) else self.of(other))

    def __rmatmul__(self, other: Array) -> Tensor:
        return matmul(self.of(other), self)

    def __add__(self, other: TensorLike) -> Tensor:
        return elementwise.Add()(self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return elementwise.Add()(other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return elementwise.Subtract()(self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return elementwise.Subtract()(other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return elementwise.Multiply()(self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return elementwise.Multiply()(other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return elementwise.Divide()(self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return elementwise.Divide()(other, self)

    def __floordiv__(self, other: TensorLike) -> Tensor:
        return arithmetic.FloorDivide()(self, other)

    def __rfloordiv__(self, other: TensorLike) -> Tensor:
        return arithmetic.FloorDivide()(other, self)

    def __mod__(self, other: TensorLike) -> Tensor:
        return arithmetic.Remainder()(self, other)

    def __rmod__(self, other: TensorLike) -> Tensor:
        return arithmetic.Remainder()(other, self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return arithmetic.power(self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return arithmetic.power(other, self)

    def __abs__(self) -> Tensor:
        return arithmetic.Abs()(self)

    def __invert__(self) -> Tensor:
        return arithmetic.invert(self)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return elementwise.Negate()(self)

    def __eq__(self, other: object) -> Any:
        return _equality("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return _equality("not_equal", self, other)

    __hash__ = VariableNode.__hash__

    def __lt__(self, other: TensorLike) -> Tensor:
        return Compare("less")(self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return Compare("less_equal")(self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return Compare("less")(other, self)

    def __ge__(self, other: TensorLike) -> Tensor:
        return Compare("less_equal")(other, self)

    def __and__(self, other: TensorLike) -> Tensor:
        return Bitwise("and")(self, other)

    def __or__(self, other: TensorLike) -> Tensor:
        return Bitwise("or")(self, other)

    def __xor__(self, other: TensorLike) -> Tensor:
        return Bitwise("xor")(self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.indexed(self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise DTypeError(
            f"{self.label} cannot be changed in place",
            origin=current_origin(),
            fix="ops.assign(x, index, value) and ops.masked_assign(x, mask, value) give a new one",
        )

    def __len__(self) -> int:
        length = self.spec.shape[0] if self.spec and self.spec.shape else None
        if not isinstance(length, int):
            raise DTypeError(
                f"{self.label} has no first axis of fixed size, so it has no len() and no items",
                origin=current_origin(),
                fix="index it, use shape[0] or ops.shape, or declare that size",
            )
        return length

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> NoReturn:
        raise DTypeError(
            f"{self.label} is symbolic, so it is neither true nor false",
            origin=current_origin(),
            fix="choose between tensors with ops.where",
        )

    def __repr__(self) -> str:
        known = f", shape={self.spec.shape}, dtype={self.spec.dtype}" if self.spec else ""
        return f"Tensor({self.name!r}{known})"


class Equality(Tensor):
    """The result of `==` or `!=`. Its truth is whether the two are the same object.

    `x in list` makes one for each item, so its node is built only when it is used as a tensor.
    """

    def __init__(self, kind: str, a: Tensor, b: Any):
        self._comparison = kind, a, b

    def __bool__(self) -> bool:  # type: ignore[override]
        kind, a, b = self._comparison
        return (a is b) == (kind == "equal")

    def __getattr__(self, name: str) -> Any:
        if "op" in vars(self) or "_comparison" not in vars(self):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        kind, a, b = self._comparison
        built = elementwise.Identity()(Compare(kind)(a, b))
        vars(self).update(vars(built))
        return getattr(self, name)

    @classmethod
    def node(cls, *parts: Any) -> Any:
        return Tensor.node(*parts)


_COMPARABLE = Tensor, int, float, np.ndarray, np.number, np.bool_, Size


def _equality(kind: str, a: Tensor, b: object) -> Any:
    if not isinstance(b, _COMPARABLE):
        return NotImplemented
    return Equality(kind, a, copy_if_array(b))


def shapes_fit(declared: Shape, shape: Shape) -> bool:
    """Whether two shapes can be equal. A symbolic size matches any other."""
    return len(declared) == len(shape) and all(
        isinstance(a, Size) or isinstance(b, Size) or a == b
        for a, b in zip(declared, shape, strict=True)
    )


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
    tensor.is_variable = False
    tensor.name = get_default_workspace().add(tensor, current_prefix() + (name or "Const"), ":0")
    return tensor


def _size_as_tensor(size: Size) -> Tensor:
    return Tensor.apply(views.Full(size, (), FLOAT32))


Size.as_tensor = _size_as_tensor


def _shaped_constant(array: Array, shape: tuple[int | None, ...], verify: bool) -> Array:
    if len(shape) == array.ndim and all(
        dim in (None, size) for dim, size in zip(shape, array.shape, strict=True)
    ):
        return array
    dims = [dim for dim in shape if dim is not None]
    if verify or len(dims) < len(shape) or array.size not in (1, product(dims)):
        raise ShapeError(f"a constant of shape {array.shape} does not fit shape {shape}")
    return np.broadcast_to(array.reshape(()), dims) if array.size == 1 else array.reshape(dims)
