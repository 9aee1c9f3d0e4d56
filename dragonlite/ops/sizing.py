"""Weights that are declared with a filler and no shape, which their first operator supplies."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeAlias, TypeVar

from dragonlite.core.sizes import Dim, Shape, Size, constant_shape
from dragonlite.errors import ShapeError, blaming
from dragonlite.graph.deferred import Reference, defer
from dragonlite.graph.op import is_tensor, normalize_axis
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.settings import whole_number

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: Gives one weight's shape. Its parameters are named after those of the operator that it reads.
ShapeRule: TypeAlias = Callable[..., Shape]


def sizes(**rules: ShapeRule) -> Callable[[Callable[_P, Tensor]], Callable[_P, Tensor]]:
    """Decorate an operator so that it gives shapes to weights that were declared without one.

    `rules` has a rule for each such parameter, applied in order. The first argument is the input.
    """

    def decorate(operator: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
        @functools.wraps(operator)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> Tensor:
            if not any(map(_may_wait, (*args[1:], *kwargs.values()))):
                return operator(*args, **kwargs)
            bound = inspect.signature(operator).bind(*args, **kwargs)
            bound.apply_defaults()
            first, x = next(iter(bound.arguments.items()))
            # The weights are hidden from `defer`, which would wait for their shapes.
            fill = functools.partial(_filled_for, rules, first, dict(bound.arguments))
            if is_tensor(x):
                waiting = [w for name in rules if _may_wait(w := bound.arguments[name])]
                with blaming(current_origin()):
                    now = x.spec and all(w.filler for w in waiting)
                    bound.arguments[first] = fill(x) if now else defer(fill, x)
            return operator(*bound.args, **bound.kwargs)

        return call

    return decorate


def _may_wait(w: object) -> bool:
    """Whether `w` has no shape and no value. It may still get its filler, or be declared."""
    if not is_tensor(w) or w.spec or w.storage:
        return False
    return w.op is None or isinstance(w.op, Reference)


def _filled_for(
    rules: Mapping[str, ShapeRule], first: str, arguments: Mapping[str, Any], x: Tensor
) -> Tensor:
    """Size and fill the waiting weights for the input `x`, which is returned."""
    known = {**arguments, first: x}
    for name, rule in rules.items():
        if known[name] is None:
            continue
        w = known[name].resolved()
        if w.filler:
            shape = rule(*(known[each] for each in inspect.signature(rule).parameters))
            if any(isinstance(dim, Size) for dim in shape):
                raise ShapeError(
                    f"{w.label} would have shape {shape}, which varies",
                    fix="declare the input's sizes, all but the batch; or the weight's shape",
                )
            w._take_shape(constant_shape(shape))
        known[name] = (
            w if w.spec or not w.storage else Tensor.leaf(w.storage.shape, w.storage.dtype)
        )
    return x


def stated(value: _T | None, name: str) -> _T:
    """`value`, an argument without which the weights cannot be sized."""
    if value is None:
        fix = f"give {name}=, or declare their shape"
        raise ShapeError("the weights have no shape yet", fix=fix)
    return value


def outputs_of(num_output: int | None) -> int:
    return whole_number(stated(num_output, "num_output"), "num_output", 1)


def require_outputs(count: Dim, num_output: int | None) -> None:
    if num_output is not None:
        message = "num_output is {}, but the weights have {} outputs"
        require_equal(count, num_output, message, num_output, count, fix="leave it out")


def channels_of(x: Tensor) -> Shape:
    return channels_on_axis(x, 1)


def channels_on_axis(x: Tensor, axis: int) -> Shape:
    return (x.shape[normalize_axis(axis, x.ndim)],)
