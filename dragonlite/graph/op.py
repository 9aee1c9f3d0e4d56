"""The operator: a frozen value with a shape rule, a NumPy reference and a gradient."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeGuard

import numpy as np

from dragonlite.core.dtypes import DType
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Shape, Size, Sizes, constant_shape
from dragonlite.errors import DTypeError, GraphError, ShapeError

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor

Gradients: TypeAlias = "Sequence[Tensor | None]"


@dataclass(frozen=True)
class Spec:
    shape: Shape
    dtype: DType


class Symbolic:
    """Marks `Tensor` for the modules that `Tensor` itself is built from."""

    __slots__ = ()


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Symbolic)


@dataclass(frozen=True)
class Op:
    """A pure function of tensors. Equal operators on the same inputs give the same result.

    Only a subclass that adds fields is made a dataclass, since each one slows the import.
    """

    if TYPE_CHECKING:
        # Subclasses name their inputs, so their signatures differ.
        @property
        def infer(self) -> Callable[..., Spec]:
            """(*inputs): the result's shape and type. Raises if the inputs do not fit."""

        @property
        def reference(self) -> Callable[..., Array]:
            """(*arrays): the result, in NumPy. This is the specification."""

    @property
    def grad(self) -> Callable[..., Gradients]:
        """(dy, y, *inputs): a gradient, or None, for each input. Unused ones are pruned."""
        raise GraphError(f"{type(self).__name__} has no gradient")

    def __call__(self, *inputs: Tensor) -> Tensor:
        for x in inputs:
            if not is_tensor(x):
                raise DTypeError(
                    f"{type(self).__name__} takes tensors, not {type(x).__name__}",
                    fix="wrap the value in dragonlite.constant()",
                )
        return inputs[0].apply(self, *inputs)

    def with_sizes(self, sizes: Sizes) -> Self:
        """This operator with its symbolic attributes evaluated."""
        return _evaluated(self, sizes)  # type: ignore[no-any-return]


def _evaluated(value: Any, sizes: Sizes) -> Any:
    if isinstance(value, Size):
        return sizes(value)
    if isinstance(value, tuple):
        return tuple(_evaluated(item, sizes) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return type(value)(**{f.name: _evaluated(getattr(value, f.name), sizes) for f in fields})
    return value


class Composite(Op):
    """An operator that has a gradient of its own, but compiles to other operators."""

    if TYPE_CHECKING:

        @property
        def expand(self) -> Callable[..., Tensor]:
            """(*inputs): the same result, from simpler operators."""


def as_dims(value: Any, what: str) -> Shape:
    """One whole number or several, Python's or NumPy's, as a tuple. Symbolic sizes pass."""
    try:
        items = value if isinstance(value, tuple) or np.iterable(value) else [value]
        return tuple([item if isinstance(item, Size) else operator.index(item) for item in items])
    except TypeError:
        raise DTypeError(f"{what} must be given in whole numbers, not as {value!r}") from None


def normalize_axis(axis: int, ndim: int) -> int:
    if not isinstance(axis, int | np.integer):
        raise DTypeError(f"an axis must be a whole number, not {axis!r}")
    if not -ndim <= axis < ndim:
        raise ShapeError(
            f"axis {axis} is out of range for {ndim} dimensions",
            fix=f"use an axis from {-ndim} to {ndim - 1}" if ndim else "a scalar has no axes",
        )
    return constant_shape(as_dims(axis % ndim, "an axis"))[0]


def normalize_axes(axes: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """Sorted, distinct axes; None means all."""
    if axes is None:
        return tuple(range(ndim))
    listed = constant_shape(as_dims(axes, "axes"))
    return tuple(sorted({normalize_axis(axis, ndim) for axis in listed}))
