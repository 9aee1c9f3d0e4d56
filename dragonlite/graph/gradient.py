"""Reverse-mode differentiation, as a function from graphs to graphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

from dragonlite.core.dtypes import is_float
from dragonlite.errors import DTypeError, Error, GraphError
from dragonlite.graph.deferred import Pick, defer
from dragonlite.graph.primitives.arithmetic import zeros_like
from dragonlite.graph.primitives.elementwise import Identity
from dragonlite.graph.primitives.views import Full
from dragonlite.graph.scopes import current_origin, origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors

_Key = TypeVar("_Key")


def backpropagate(
    seeds: Mapping[Tensor, Tensor], wrt: Sequence[Tensor], stop: Sequence[Tensor] = ()
) -> list[Tensor | None]:
    """The gradients of `wrt`, given those of the keys of `seeds`; None where none arrives.

    The walk does not look behind the tensors in `stop`.
    """
    boundary = set(stop)
    order = ancestors(seeds, boundary)
    varying = set(wrt)
    for node in order:
        if is_float(node.dtype) and any(x in varying for x in node.inputs):
            varying.add(node)

    totals = dict(seeds)
    for node in reversed(order):
        if node in boundary or node not in totals or not any(x in varying for x in node.inputs):
            continue
        assert node.op is not None
        with origin_scope(node.origin):
            parts = node.op.grad(totals[node], node, *node.inputs)
            for x, part in zip(node.inputs, parts, strict=True):
                if part is not None and x in varying:
                    totals[x] = totals[x] + part if x in totals else part
    return [totals.get(x) for x in wrt]


def _gradients(cost: Tensor, wrt: Sequence[Tensor], labels: Sequence[str]) -> list[Tensor | Error]:
    """The gradient of `cost` for each of `wrt`, or an error where it has none.

    The errors are returned and not raised, so that the other gradients can still be used.
    """
    for x, label in zip([cost, *wrt], ["the cost", *labels], strict=True):
        if not is_float(x.dtype):
            raise DTypeError(
                f"{label} has dtype {x.dtype}, so it has no gradient", origin=current_origin()
            )
    ones = Tensor.apply(Full(1, cost.shape, cost.dtype))
    fix = "leave it out of wrt, or look for a stop_gradient on the way"
    return [
        GraphError(f"the cost does not depend on {label}", origin=current_origin(), fix=fix)
        if gradient is None
        else Identity()(gradient)  # a node of its own, to carry the name
        for label, gradient in zip(labels, backpropagate({cost: ones}, wrt), strict=True)
    ]


@overload
def grad(cost: Tensor | Sequence[Tensor], wrt: Tensor) -> Tensor: ...
@overload
def grad(cost: Tensor | Sequence[Tensor], wrt: list[Tensor]) -> list[Tensor]: ...
@overload
def grad(cost: Tensor | Sequence[Tensor], wrt: tuple[Tensor, ...]) -> tuple[Tensor, ...]: ...
@overload
def grad(cost: Tensor | Sequence[Tensor], wrt: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]: ...


def grad(cost: Tensor | Sequence[Tensor], wrt: Any) -> Any:
    """The gradient of the sum of one cost or several, for a tensor or for each of several.

    The gradient of `w` is named `w_grad`. It is an ordinary tensor, and after a call of a
    function that returns a cost, it also holds its value.
    """
    costs = list(cost) if isinstance(cost, Sequence) else [cost]
    several = isinstance(wrt, Iterable) and not isinstance(wrt, Tensor)
    targets = list(wrt.values() if isinstance(wrt, Mapping) else wrt) if several else [wrt]
    if not costs or not all(isinstance(x, Tensor) for x in [*costs, *targets]):
        raise DTypeError(
            "grad takes costs and variables, each as a tensor or a list of tensors",
            origin=current_origin(),
        )
    cost = costs[0] if len(costs) == 1 else sum((y.sum() for y in costs[1:]), costs[0].sum())
    labels = [x.label for x in targets]
    call = defer(_gradients, cost, targets, labels)
    results = [Tensor.node(Pick(index), (call,), None) for index in range(len(targets))]
    if all(x.spec for x in [cost, *targets]):
        found = _gradients(cost, targets, labels)
        for index, later in enumerate(results):
            results[index] = Pick(index).take(found)
            results[index].deferred_form = later
    for x, gradient in zip(targets, results, strict=True):
        gradient.gradient_of = cost, x
        if x.name and (workspace := x.workspace):  # asking names a computed tensor
            gradient.name = workspace._add_gradient(gradient, x)
    for y in costs:
        y.gradients += tuple(gradient for gradient in results if gradient.stated_name)
    if isinstance(wrt, Tensor):
        return results[0]
    if isinstance(wrt, Mapping):
        return dict(zip(wrt, results, strict=True))
    return tuple(results) if isinstance(wrt, tuple) else results


def gradients_or_zeros(
    cost: Tensor, wrt: Sequence[Tensor], needs_one: bool = False
) -> list[Tensor]:
    """Like `grad`, but zeros where no gradient arrives, and leaving `w_grad` to the user.

    They are deferred, so that they follow hooks and frozen layers that come later.
    """
    call = defer(_backpropagated, cost, list(wrt), needs_one)
    gradients = [Tensor.node(Pick(index), (call,), None) for index in range(len(wrt))]
    for x, gradient in zip(wrt, gradients, strict=True):
        gradient.gradient_of = cost, x
    return gradients


def _backpropagated(cost: Tensor, wrt: list[Tensor], needs_one: bool) -> list[Tensor]:
    found = backpropagate({cost: Tensor.apply(Full(1, cost.shape, cost.dtype))}, wrt)
    if needs_one and all(gradient is None for gradient in found):
        fix = "give the parameters of the model that it comes from"
        raise GraphError(f"the cost depends neither on {wrt[0].label} nor on the others", fix=fix)
    pairs = zip(wrt, found, strict=True)
    return [zeros_like(x) if gradient is None else gradient for x, gradient in pairs]
