"""Loops, branches and gradients of the user's own, inside a compiled graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dragonlite.core.dtypes import BOOL, INT64, UINT32, is_float
from dragonlite.core.sizes import Dim
from dragonlite.errors import ArgumentError, DTypeError, GraphError, ShapeError
from dragonlite.graph.calls import modal
from dragonlite.graph.checks import (
    CheckedIndices,
    graph_function,
    require_tensor,
    with_requirements,
)
from dragonlite.graph.deferred import call_for_several, deferrable, tensors_in, with_tensors
from dragonlite.graph.host import HostOp
from dragonlite.graph.op import Gradients, is_tensor
from dragonlite.graph.primitives.markers import After, Gate, WithGradient
from dragonlite.graph.primitives.scan import Scan, close_scan
from dragonlite.graph.requirements import require_equal, require_same_shape
from dragonlite.graph.scopes import current_origin, origin_scope
from dragonlite.graph.seeds import is_stream
from dragonlite.graph.state import WithUpdate, carried_updates, with_update
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.tracing import TracedFunction, as_tensors, require_alike
from dragonlite.graph.walk import ancestors, on_inputs, substitute
from dragonlite.ops.arithmetic import where
from dragonlite.ops.array import arange, full

# Sets the random numbers of one step far apart from those of the next, and of the next call.
_STEP_GAP = 0x9E3779B1


def _inner_nodes(outputs: Sequence[Tensor], given: Iterable[Tensor]) -> list[Tensor]:
    outside = set(given)
    return [x for x in ancestors(outputs, outside) if x not in outside]


def fitted(new: Tensor, old: Tensor) -> Tensor:
    """`new`, a loop state's next value, checked against `old` and given its shape and dtype."""
    message, fix = "a state of shape {} is followed by one of shape {}", "keep each state's shape"
    require_same_shape(old.shape, new.shape, message, old.shape, new.shape, fix=fix)
    if is_float(new.dtype) and not is_float(old.dtype):
        raise DTypeError(
            f"a state of {old.dtype} is followed by one of {new.dtype}", fix="start it as a float"
        )
    return new.astype(old.dtype).reshape(old.shape)


def scanned(
    step: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
    initial: Sequence[Tensor],
    sequences: Sequence[Tensor],
    others: Sequence[Tensor],
    count: Dim,
    reverse: bool = False,
) -> list[Tensor]:
    """Build a loop of `count` steps. Returns the final states, and then each output's stack.

    `step(states, items)` gives the next states and the outputs in one flat list. `others` are all
    else that it reads. Unlike the bare operator, this lets a step draw random numbers, update
    variables and check indices.
    """
    tick = Tensor.leaf((), INT64)
    outside = set(others)
    items = {Tensor.leaf(x.shape[1:], x.dtype): x for x in sequences}
    states = {Tensor.leaf(x.shape, x.dtype): x for x in initial}
    results = step(list(states), list(items))
    results[: len(states)] = map(with_requirements(fitted), results, states)
    nodes = _inner_nodes(results, outside)
    inner = next((x for x in nodes if isinstance(x.op, Scan | HostOp)), None)
    if inner is not None:
        what = "another loop" if isinstance(inner.op, Scan) else "an operator that runs on the host"
        fix = "use a cell, or a Python loop, for one of the two"
        raise GraphError(f"a loop's body has {what}", origin=inner.origin, fix=fix)

    # A variable that the step updates becomes one more state. A random stream does not: its
    # counter is offset by the step number.
    updates = carried_updates(
        results, {x for node in nodes for x in node.inputs if x in outside and x.op}
    )
    streams = {x: new for x, new in updates.items() if x.storage and is_stream(x.storage)}
    carried = {x: Tensor.leaf(x.shape, x.dtype) for x in updates if x not in streams}
    moved = {x: x + (tick * _STEP_GAP * arange(2)).astype(UINT32) for x in streams}
    checks = [x for x in nodes if isinstance(x.op, CheckedIndices)]
    roots = [*results, *(updates[x] for x in carried), *(x.inputs[0] for x in checks)]
    built = iter(substitute(roots, carried | moved, outside))
    following, outputs, changed, checked = (
        list(itertools.islice(built, n))
        for n in (len(states), len(results) - len(states), len(carried), len(checks))
    )
    # `Scan` needs at least one state, so the step number is carried as one too.
    starts = (
        states
        | {leaf: x for x, leaf in carried.items()}
        | {Tensor.leaf((), INT64): full(0, (), INT64)}
    )
    loop = close_scan(
        {tick: arange(count)} | items,
        starts,
        [*following, *changed, tick + 0],
        [*outputs, *checked],
        outside,
        reverse,
        {},
    )
    found = [*map(loop.final, range(len(states))), *map(loop.at_each_step, outputs)]
    ends = {x: loop.final(index) for index, x in enumerate(carried, len(states))}
    effects = [with_update(x, x, new) for x, new in (ends | streams).items()]
    for check, indices in zip(checks, checked, strict=True):
        assert check.op is not None
        with origin_scope(check.origin):
            effects.append(check.op(loop.at_each_step(indices)))
    return [After()(y, *effects) for y in found] if effects else found


@modal
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    initial: Any,
    sequences: Any = None,
    length: Dim | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """A compiled loop over the first axis of `sequences`, or for `length` steps.

    `step(state, item)` gives `(next state, output)`, and is called once, to build the loop. The
    result is the last state and the stacked outputs. Each of these may be a tensor, None, or
    several in lists, tuples and dicts.
    """
    initial, sequences = as_tensors(initial), as_tensors(sequences)
    states, stacks = tensors_in(initial), tensors_in(sequences)
    if (length is None) != bool(stacks):
        message = "scan needs either sequences or a length"
        raise ArgumentError(message, origin=current_origin(), fix="give one of the two")
    traced = TracedFunction(step, initial, with_tensors(sequences, map(_item_like, stacks)))
    if not isinstance(traced.results, tuple | list) or len(traced.results) != 2:
        fix = "return (state, output), with None for either that you do not need"
        raise GraphError("scan's step did not give a pair", origin=current_origin(), fix=fix)
    require_alike(initial, traced.results[0], "the first state and the next")

    def build(states: list[Tensor], stacks: list[Tensor], captured: list[Tensor]) -> list[Tensor]:
        count = stacks[0].shape[0] if length is None else length
        return scanned(
            lambda s, x: traced([*s, *x], captured), states, stacks, captured, count, bool(reverse)
        )

    found = call_for_several(
        len(tensors_in(traced.results)), build, states, stacks, traced.captured
    )
    final, outputs = with_tensors(traced.results, found)
    return final, outputs


@deferrable
def _item_like(stack: Tensor) -> Tensor:
    if not stack.ndim:
        raise ShapeError("a sequence has no axis to loop over", fix="give it as (steps, ...)")
    return Tensor.leaf(stack.shape[1:], stack.dtype)


def as_condition(x: Tensor) -> Tensor:
    """`x`, which must have one element, as a boolean scalar."""
    require_equal(
        x.size, 1, "a condition has shape {}", x.shape, fix="give one value, or use ops.where"
    )
    return x.reshape(()).astype(BOOL)


def only_if(condition: Tensor, outputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
    """The graph from `given` to `outputs`, with no effect unless `condition` holds.

    It then passes back no gradient, updates no variable, and finds no fault with an index.
    """
    done = {x: Gate()(x, condition) if is_float(x.dtype) else x for x in given}
    for node in _inner_nodes(outputs, given):
        inputs = [done[x] for x in node.inputs]
        if isinstance(node.op, WithUpdate):
            variable = node.inputs[1]
            inputs[1:] = variable, where(condition, inputs[2], variable)
        elif isinstance(node.op, CheckedIndices):
            inputs[0] = where(condition, inputs[0], node.op.harmless)
        done[node] = on_inputs(node, inputs) if inputs else node
    return [done[y] for y in outputs]


@modal
def cond(
    condition: Tensor, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if the one value of `condition` holds, and else `if_false(*operands)`.

    Both are compiled into one program, and both run. But the other has no effect: on the result,
    on any gradient, on variables, or by an index that is out of range.
    """
    condition, operands = as_tensors((condition, operands))
    first, second = (TracedFunction(branch, *operands) for branch in (if_true, if_false))
    require_alike(first.results, second.results, "the results of the two branches")

    def build(condition: Tensor, given: list[Tensor], *captured: list[Tensor]) -> list[Tensor]:
        holds = with_requirements(as_condition)(condition)
        sides = (
            only_if(taken, traced(given, own), [*given, *own])
            for taken, traced, own in zip((holds, ~holds), (first, second), captured, strict=True)
        )
        return [_chosen(holds, a, b) for a, b in zip(*sides, strict=True)]

    count = len(tensors_in(first.results))
    found = call_for_several(
        count, build, condition, tensors_in(operands), first.captured, second.captured
    )
    return with_tensors(first.results, found)


@graph_function
def _chosen(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    require_same_shape(a.shape, b.shape, "the two branches give shapes {} and {}", a.shape, b.shape)
    return where(condition, a, b)


def custom_gradient(
    function: Callable[..., tuple[Tensor, Callable[[Tensor], Any]]],
) -> Callable[..., Tensor]:
    """Decorates `function(*tensors)`, which returns its result `y` and a function `backward`.

    `backward(dy)` gives the gradient of each of the tensors, or None, and takes the place of y's
    own. No gradient reaches anything else that `function` reads. Keywords are passed on.
    """

    @functools.wraps(function)
    def call(*tensors: Tensor, **options: Any) -> Any:
        for x in tensors:
            require_tensor(x, f"each positional argument of {function.__name__}")
        found = function(*tensors, **options)
        if not (
            isinstance(found, tuple)
            and len(found) == 2
            and is_tensor(found[0])
            and callable(found[1])
        ):
            message = f"{function.__name__} did not give a tensor and a function"
            raise GraphError(message, origin=current_origin(), fix="return y, backward")
        traced = TracedFunction(found[1], found[0])
        results = traced.results if isinstance(traced.results, tuple | list) else [traced.results]
        if len(results) != len(tensors):
            message = (
                f"the backward of {function.__name__} gives {len(results)} "
                f"gradients for {len(tensors)} tensors"
            )
            raise GraphError(message, origin=current_origin(), fix="give one for each, or None")
        marker = WithGradient(
            functools.partial(_backward, traced, [x is not None for x in results])
        )
        return _marked(marker, found[0], *tensors, *traced.captured)

    return call


@deferrable
def _marked(marker: WithGradient, *inputs: Tensor) -> Tensor:
    return marker(*inputs)


def _backward(
    traced: TracedFunction, present: Sequence[bool], dy: Tensor, *others: Tensor
) -> Gradients:
    captured = others[len(present) :]
    found = iter(traced([dy], captured))
    own = [
        _gradient_for(x, next(found)) if given else None
        for x, given in zip(others, present, strict=False)
    ]
    return *own, *[None] * len(captured)


@graph_function
def _gradient_for(x: Tensor, gradient: Tensor) -> Tensor:
    message = "backward gives a gradient of shape {} for a tensor of shape {}"
    require_same_shape(gradient.shape, x.shape, message, gradient.shape, x.shape)
    return gradient.astype(x.dtype)
