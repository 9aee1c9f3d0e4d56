"""Checks that a shape rule cannot make: on the values of indices, and on a function's arguments."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from dragonlite.core.dtypes import INT64, NO_FAULT, is_float
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim
from dragonlite.errors import DTypeError, Error
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.op import Gradients, PassThrough, is_tensor
from dragonlite.graph.primitives.elementwise import Compare, Elementwise, Identity, Where
from dragonlite.graph.requirements import collect_requirements
from dragonlite.graph.scopes import current_origin

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor

_P = ParamSpec("_P")

# An annotation that is made only of numbers and sequences of them.
_NUMBERS = re.compile(r"(int|float|bool|Ints|Dim|Axes|Shape|None|Sequence|tuple|[][|,. ])+")


@dataclass(frozen=True)
class CheckedIndices(Elementwise, PassThrough, saved_as="checked_indices"):
    """The identity on indices from the user's data, which marks them for a range check.

    Kernels clamp indices and never report them. Instead, whatever runs the graph computes `fault`
    as one more output, and raises an error if that is not `NO_FAULT`.
    """

    #: Good indices are below this, or are `ignored`.
    count: Dim
    ignored: int | None = None
    #: The words of the error: what an index is called, what it counts, and the remedy.
    noun: str = "index"
    counted: str = "entries"
    fix: str = "number the indices from 0"
    #: Whether -count to -1 are good too.
    from_end: bool = False

    def reference(self, indices: Array) -> Array:
        return indices

    def grad(self, dy: Tensor, y: Tensor, indices: Tensor) -> Gradients:
        return [None]

    def whole_numbers(self, indices: Tensor) -> Tensor:
        """`indices` with this check on them, as int64. Caffe keeps indices in floats."""
        return self(indices if is_float(indices.dtype) else indices.astype(INT64)).astype(INT64)

    @property
    def harmless(self) -> int:
        """An index that passes the check."""
        return 0 if self.ignored is None else self.ignored

    def good(self, indices: Tensor) -> Tensor:
        """A mask of the indices that are in range or ignored."""
        good = (indices > -1 - self.count * self.from_end) & (indices < self.count)
        return good if self.ignored is None else good | Compare("equal")(indices, self.ignored)

    def fault(self, indices: Tensor) -> Tensor:
        """The largest bad index, or `NO_FAULT` if all are good. NaN counts as infinity."""
        value, where = indices.astype("float32"), Where()
        bad = where(value > NO_FAULT, value, float("inf"))
        return where(self.good(indices), NO_FAULT, bad).max()


def with_requirements(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Let `function` state requirements on sizes. Its result carries the symbolic ones."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        try:
            with collect_requirements() as postponed:
                y = function(*args, **kwargs)
        except Error as error:
            error.origin = error.origin or current_origin()
            raise
        if postponed:
            y = Identity()(y)
            y.requirements = tuple(postponed)
        return y

    return call


def require_tensor(value: object, what: str) -> None:
    if not is_tensor(value):
        listed = isinstance(value, list | tuple) and any(map(is_tensor, value))
        raise DTypeError(
            f"{what} must be a tensor, not {type(value).__name__}",
            origin=current_origin(),
            fix="give each tensor as an argument of its own"
            if listed
            else "wrap the value in dragonlite.constant()",
        )


def plain(value: Any) -> Any:
    """`value` with Python's numbers for NumPy's, and tuples for arrays, lists and ranges."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


def graph_function(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """The decorator for an operator that is composed of others.

    The function may state requirements on sizes, and its call is deferred while a rank is unknown.
    A parameter that is annotated as a tensor refuses anything else. One that is annotated with
    numbers gets Python's own in place of NumPy's.
    """
    body = deferrable(with_requirements(function))
    parameters = inspect.signature(function).parameters
    optional = {
        name: parameter.annotation != "Tensor"
        for name, parameter in parameters.items()
        if parameter.annotation in ("Tensor", "Tensor | None")
    }
    numeric = {name for name, x in parameters.items() if _NUMBERS.fullmatch(str(x.annotation))}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        if numeric:
            named = itertools.zip_longest(list(parameters)[: len(args)], args)
            args = tuple([plain(x) if name in numeric else x for name, x in named])
            kwargs = {name: plain(x) if name in numeric else x for name, x in kwargs.items()}
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            if name in optional and not (value is None and optional[name]):
                require_tensor(value, f"argument {name!r} of {function.__name__.lstrip('_')}")
        return body(*args, **kwargs)

    return call
