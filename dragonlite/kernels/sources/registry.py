"""Which function computes an element of which operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from dragonlite.graph.op import Op
from dragonlite.kernels.values import Value

#: `(kernel, op, index, *operands)` gives the element at `index`. One entry of it may be a vector.
ElementKernel: TypeAlias = Callable[..., Value]
_Function = TypeVar("_Function", bound=ElementKernel)

_KERNELS: dict[type[Op], ElementKernel] = {}


def source(kind: type[Op]) -> Callable[[_Function], _Function]:
    """Make the function the kernel of `kind` and its subclasses, on both processors."""

    def register(function: _Function) -> _Function:
        _KERNELS[kind] = function
        return function

    return register


def source_for(op: Op) -> ElementKernel | None:
    return next((_KERNELS[kind] for kind in type(op).__mro__ if kind in _KERNELS), None)
