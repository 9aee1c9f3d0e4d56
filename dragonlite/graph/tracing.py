"""A user's function as a graph, which can be built again on other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dragonlite.core.dtypes import BOOL
from dragonlite.errors import GraphError
from dragonlite.graph.deferred import mapped, tensors_in, with_tensors
from dragonlite.graph.op import is_tensor
from dragonlite.graph.scopes import current_mode, current_origin
from dragonlite.graph.specialization import Resolution
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import OlderThan, ancestors


def as_tensors(values: Any) -> Any:
    """Nested lists, tuples and dicts, with a tensor in place of each number or array."""
    return mapped(values, lambda x: x if x is None or is_tensor(x) else Tensor.of(x))


class TracedFunction:
    """Calls `function` once, on stand-ins, whose shapes need not be known yet.

    Its `arguments` and `results` may be nested. `captured` are the other tensors that it reads.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any):
        older = OlderThan(Tensor.leaf((), BOOL).serial)
        self._parameters = [
            Tensor(None, x.shape, x.dtype) if x.spec else Tensor() for x in tensors_in(arguments)
        ]
        for x in self._parameters:
            x.is_variable = False
        self.results = as_tensors(function(*with_tensors(arguments, self._parameters)))
        self._outputs = tensors_in(self.results)
        self.captured = [x for x in ancestors(self._outputs, older) if x in older]

    def __call__(self, arguments: Sequence[Tensor], captured: Sequence[Tensor]) -> list[Tensor]:
        """The tensors of `results`, for these of known shape, in the present mode."""
        given = dict(zip([*self._parameters, *self.captured], [*arguments, *captured], strict=True))
        return Resolution(self._outputs, set(given), mode=current_mode()).specialize(
            self._outputs, given
        )


def require_alike(first: Any, second: Any, what: str) -> None:
    """Require two nested values to have their tensors in the same places."""
    if _form(first) != _form(second):
        message = f"{what} differ in form: {_form(first)} and {_form(second)}"
        raise GraphError(message, origin=current_origin(), fix="give as many tensors, nested alike")


def _form(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_form(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_form, value))})"
    return "None" if value is None else "tensor"
