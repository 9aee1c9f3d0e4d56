"""Calls that wait for their arguments' shapes.

Primitives only ever see tensors of known rank and type. A function marked `@deferrable` that is
given any other tensor records the call, and runs when the graph is specialised to its inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from dragonlite.errors import Error
from dragonlite.graph.op import Op, is_tensor
from dragonlite.graph.scopes import Mode, current_mode, current_origin, mode_scope

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor

_P = ParamSpec("_P")


@dataclass(frozen=True)
class _Input:
    index: int


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, with `change` applied to each item in them."""
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(mapped(item, change) for item in value)
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), change))
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    return change(value)


def copy_if_array(value: Any) -> Any:
    """A copy of a NumPy array, and any other value as it is.

    A call that is made later must see the values that its arguments had when the user wrote it.
    """
    return value.copy() if isinstance(value, np.ndarray) else value


class Deferred(Op):
    """A call that is recorded until its arguments' shapes are known.

    Its result is a tensor, or a list from which `Pick` takes one.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, function: Callable[..., Any], arguments: Any, mode: Mode):
        self.function = function
        self.arguments = arguments
        self.mode = mode

    def call(self, inputs: Sequence[Tensor]) -> Any:
        """Make the call, with `inputs` in place of the tensors that it was recorded with."""
        args, kwargs = mapped(
            self.arguments, lambda item: inputs[item.index] if isinstance(item, _Input) else item
        )
        with mode_scope(self.mode):
            return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Pick(Op):
    """Takes one tensor from the list that a `Deferred` call gives."""

    index: int

    def take(self, results: Sequence[Tensor | Error]) -> Tensor:
        """The result at `index`. An error among the results is raised only if it is that one."""
        result = results[self.index]
        if isinstance(result, Error):
            raise result
        return result


@dataclass(frozen=True)
class Reference(Op):
    """A placeholder for the tensor that will have this name by the time the graph runs."""

    name: str


def defer(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """A tensor of unknown shape that stands for `function(*args, **kwargs)`."""
    inputs: list[Tensor] = []

    def hold(item: Any) -> Any:
        if not is_tensor(item):
            return copy_if_array(item)
        inputs.append(item)
        return _Input(len(inputs) - 1)

    arguments = mapped((args, kwargs), hold)
    return inputs[0].node(Deferred(function, arguments, current_mode()), tuple(inputs), None)


def _unknown(values: Iterable[Any]) -> bool:
    """Whether `values`, or the lists among them, hold a tensor whose shape is not known yet."""
    for value in values:  # a plain loop, since every operator passes through it
        if type(value) is int:
            continue
        if is_tensor(value):
            if value.spec is None:
                return True
        elif isinstance(value, (list, tuple)):
            if _unknown(value):
                return True
        elif type(value) is slice and _unknown((value.start, value.stop)):
            return True
    return False


def call_for_several(
    count: int, function: Callable[..., Sequence[Tensor]], *args: Any
) -> list[Tensor]:
    """Call a function that gives `count` tensors, as soon as its arguments' shapes are known."""
    if not _unknown(args):
        return list(function(*args))
    call = defer(function, *args)
    return [call.node(Pick(index), (call,), None) for index in range(count)]


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts, in order."""
    found: list[Any] = []
    mapped(value, found.append)
    return [item for item in found if is_tensor(item)]


def with_tensors(value: Any, tensors: Iterable[Tensor]) -> Any:
    """A copy of the nested `value`, in which `tensors` replace the ones that it holds."""
    supply = iter(tensors)
    return mapped(value, lambda item: next(supply) if is_tensor(item) else item)


def deferrable(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Make `function` record its call, and not run, while an argument's shape is unknown."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        if _unknown(args) or (kwargs and _unknown(kwargs.values())):
            return defer(function, *args, **kwargs)
        try:
            return function(*args, **kwargs)
        except Error as error:
            error.origin = error.origin or current_origin()
            raise

    return call
