"""The operator: a frozen value with a shape rule, a NumPy reference and a gradient."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeGuard

import numpy as np

from dragonlite.core.dtypes import FLOAT32, DType, Kind, kind_of
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, Size, Sizes, constant_shape
from dragonlite.errors import DTypeError, GraphError, ShapeError
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.scopes import checked_precision

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor

Gradients: TypeAlias = "Sequence[Tensor | None]"


@dataclass(frozen=True)
class Spec:
    """What is known of a tensor before it has a value."""

    shape: Shape
    dtype: DType


class Symbolic:
    """The base of `Tensor`, by which the modules that `Tensor` is built from recognise one."""

    __slots__ = ()


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Symbolic)


#: The precision of a contraction of whole numbers, whose sums are exact. The compiler gives it.
INTEGER_PRECISION = "int8"
#: The precisions that need instructions of their own.
NARROW_PRECISIONS = ("float16", "bfloat16", INTEGER_PRECISION)

#: The operators that a saved function may hold, by their saved names.
SAVED_OPERATORS: dict[str, type[Op]] = {}


@dataclass(frozen=True)
class Op:
    """A pure function of tensors. Equal operators on the same inputs give the same result.

    An operator's class holds all that is known about it, whatever the target: its shape rule, its
    NumPy reference, its gradient, its cost and its saved name. Kernels and ONNX rules are with
    their targets.

    `class Relu(Elementwise, saved_as="relu")` lets a saved function hold the operator. That name
    and the names of the fields are then promises: stored files must open in every later release,
    so a new field needs a default.

    Only a subclass that adds fields is made a dataclass, since each one slows the import.
    """

    #: What `saved_as` gave this very class. It is not inherited.
    saved_name: ClassVar[str | None] = None
    #: The role of its box in a diagram, such as "convolution". None puts it in a neighbour's box.
    diagram_role: ClassVar[str | None] = None

    def __init_subclass__(cls, saved_as: str | None = None) -> None:
        cls.saved_name = saved_as
        if saved_as is None:
            return
        owner = SAVED_OPERATORS.get(saved_as, cls)
        # A notebook's cell that runs again defines the same class again.
        if (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
            raise GraphError(
                f"{owner.__name__} is saved as {saved_as!r} already",
                fix=f"give {cls.__name__} another saved name",
            )
        SAVED_OPERATORS[saved_as] = cls

    if TYPE_CHECKING:
        # Subclasses name their inputs, so their signatures differ.
        @property
        def infer(self) -> Callable[..., Spec]:
            """The shape rule, `infer(*inputs)`: the result's shape and dtype.

            It states every condition that the kernels rely on, since the operator and its inputs
            may come from a damaged file.
            """

        @property
        def reference(self) -> Callable[..., Array]:
            """The specification, `reference(*arrays)`: the result, computed with NumPy."""

    @property
    def grad(self) -> Callable[..., Gradients]:
        """`grad(dy, y, *inputs)`: a gradient, or None, for each input. Unused ones are pruned."""
        raise GraphError(f"{type(self).__name__} has no gradient")

    def flops(self, y: Tensor) -> Dim:
        """The arithmetic in the node `y` of this operator, whichever kernel runs it.

        A multiply-add counts two, other arithmetic one for each element, and a move nothing.
        """
        return 0

    def sanitize(self, *inputs: Tensor) -> Sequence[Tensor]:
        """The inputs to use when the operator comes from a file.

        It is for what a shape rule cannot or need not demand: an operator whose kernels trust the
        values of an input clamps that here, and one whose cost a setting can blow up raises.
        """
        return inputs

    def __call__(self, *inputs: Tensor) -> Tensor:
        for x in inputs:
            if not is_tensor(x):
                raise DTypeError(
                    f"{type(self).__name__} takes tensors, not {type(x).__name__}",
                    fix="wrap the value in dragonlite.constant()",
                )
        return inputs[0].apply(self, *inputs)

    def with_sizes(self, sizes: Sizes) -> Self:
        """This operator with numbers in place of the symbolic sizes in its fields."""
        return _evaluated(self, sizes)  # type: ignore[no-any-return]

    @property
    def precisions(self) -> set[str]:
        """The precisions that it, or an operator inside it, was built for."""
        return set()

    def with_precision(self, precision: str) -> Self:
        """This operator with `precision` wherever it has none yet. It is itself if none is open."""
        return self

    def invalid(self, problem: str) -> GraphError:
        """The error for settings that this operator cannot have."""
        return GraphError(f"{type(self).__name__} is not valid: {problem}")

    def require_dtype(self, kinds: Container[Kind], *inputs: Tensor) -> DType:
        """The one dtype of all `inputs`, which must be of one of these kinds."""
        dtype = inputs[0].dtype
        for x in inputs:
            if x.dtype != dtype:
                break
        else:
            if kind_of(dtype) in kinds:
                return dtype
        names = ", ".join(x.dtype.name for x in inputs)
        raise DTypeError(f"{type(self).__name__} cannot take dtypes {names}")

    def require_exact_dtype(self, dtype: DType, *inputs: Tensor) -> None:
        for x in inputs:
            if x.dtype != dtype:
                raise DTypeError(f"{type(self).__name__} needs {dtype} where there is {x.dtype}")

    def require_rank(self, rank: int, *shapes: Shape) -> None:
        for shape in shapes:
            if len(shape) != rank:
                raise ShapeError(f"{type(self).__name__} needs {rank} axes where there is {shape}")

    def require_axis(self, axis: int, x: Tensor) -> None:
        if not 0 <= axis < x.ndim:
            raise ShapeError(f"{type(self).__name__} needs axis {axis}, but has shape {x.shape}")

    def require_shape(self, wanted: Shape, shape: Shape) -> None:
        if wanted != shape:
            message = f"{type(self).__name__} needs shape {{}} where there is {{}}"
            require_same_shape(wanted, shape, message, wanted, shape)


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
            """`expand(*inputs)`: the same result, built from simpler operators."""

    def flops(self, y: Tensor) -> Dim:
        return y.inputs[0].size


class PassThrough(Op):
    """An operator whose value is its first input's, so that it needs no kernel.

    It is in the graph for something else: a gradient, a name, a check or an update.
    """


@dataclass(frozen=True)
class Contraction(Op):
    """An operator whose every element is a long sum of products: a matmul or a convolution."""

    #: The precision of the scope that it was built in. Its gradients and rewrites must keep it.
    precision: str | None = dataclasses.field(default=None, kw_only=True)
    #: Which factor, if any, is a gradient, and so needs the loss scale to fit in float16.
    gradient_factor: int | None = dataclasses.field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        if self.precision not in (None, INTEGER_PRECISION):
            checked_precision(self.precision)

    @property
    def precisions(self) -> set[str]:
        return {self.precision} if self.precision else set()

    def with_gradient_as(self, factor: int | None) -> Self:
        return dataclasses.replace(self, gradient_factor=factor)

    def reference(self, a: Array, b: Array) -> Array:
        return self.contract(self._factor(a), self._factor(b)).astype(a.dtype, copy=False)

    def contract(self, a: Array, b: Array, /) -> Array:
        """The reference, on factors that have been rounded as the precision says."""
        raise NotImplementedError

    def _factor(self, x: Array) -> Array:
        from dragonlite.core.narrow import HALVES

        if x.dtype == FLOAT32 and self.precision in HALVES:
            return x.astype(HALVES[self.precision]).astype(FLOAT32)
        return x.astype(np.float64) if self.precision == INTEGER_PRECISION else x

    def with_precision(self, precision: str) -> Self:
        return self if self.precision else dataclasses.replace(self, precision=precision)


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
    """`axes` as sorted, distinct, non-negative axes. None means all."""
    if axes is None:
        return tuple(range(ndim))
    listed = constant_shape(as_dims(axes, "axes"))
    return tuple(sorted({normalize_axis(axis, ndim) for axis in listed}))
