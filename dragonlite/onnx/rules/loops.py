"""Loops and branches, to ONNX and from it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, INT64
from dragonlite.core.sizes import larger
from dragonlite.errors import ExportError, FormatError, GraphError, ShapeError
from dragonlite.graph.multiple import Item
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.scan import Scan
from dragonlite.graph.scopes import current_device
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue, StepResults
from dragonlite.onnx.lowering import lowered
from dragonlite.onnx.reader import Node, Value, reads, unsupported
from dragonlite.onnx.writer import Writer, Written, rule
from dragonlite.ops.array import arange, full
from dragonlite.ops.control import as_condition, fitted, only_if, scanned
from dragonlite.ops.python import PythonCall
from dragonlite.proto import Message
from dragonlite.runtime.while_loop import Repeat

# The limit on a loop that has to be unrolled, since each step adds its body to the graph.
_MOST_UNROLLED = 1000


@rule(Scan)
def _scan(w: Writer, op: Scan, y: Tensor, *inputs: Tensor) -> dict[int, OnnxValue]:
    count, used, results = inputs[0].shape[0], list(w.items[y]), op.next_states + op.recorded
    given = {cut: w[x] for cut, x in zip(op.cuts, inputs, strict=True)}
    leaves = {cut: Tensor.leaf(cut.shape, cut.dtype) for cut in op.cuts}
    roots = lowered([*op.next_states, *(results[index] for index in used)], leaves)

    def step(turn: OnnxValue, *states: OnnxValue) -> StepResults:
        time = w.add("Sub", w.sizes.scalar(count - 1), turn) if op.reverse else turn
        outside = dict(w.written)
        values = given | dict(zip(op.states, states, strict=True))
        values |= {x: w.add("Gather", given[x], time, axis=0) for x in op.steps}
        w.written.update({leaves[cut]: Written(value) for cut, value in values.items()})
        found, w.written = w.write(roots), outside
        return found[: len(states)], found[len(states) :]

    stacks = w.loop(w.sizes.size(count), [given[x] for x in op.states], step)
    items = {}
    for index, stack in zip(used, stacks, strict=True):
        stack = w.reshape(stack, (count, *results[index].shape))  # an empty loop loses the shape
        if index < len(op.states):
            stack = w.add("Concat", w.add("Unsqueeze", given[op.states[index]], [0]), stack, axis=0)
        items[index] = w.flip(stack, 0) if op.reverse else stack
    return items


@rule(PythonCall)
def _python(*arguments: object) -> OnnxValue:
    message = "it runs Python code, which has no ONNX form"
    fix = "write it with operators, as register_layer does; or export outputs that come before it"
    raise ExportError(message, fix=fix)


@reads("If")
def _read_if(
    n: Node, condition: Tensor, *, then_branch: Message, else_branch: Message
) -> list[Value]:
    if not n.known.follows_from_shapes(condition):
        # Both branches are computed, and `where` chooses, if their outputs have the same shapes.
        holds, sides = as_condition(condition), []
        for taken, branch in (holds, then_branch), (~holds, else_branch):
            found = n.call(branch, [])
            types = [n.type_of(y) if isinstance(y, Tensor) else None for y in found]
            sides.append(
                only_if(taken, found, list(n.captured(branch).values()))
                if None not in types
                else []
            )
        if sides[0] and [y.shape for y in sides[0]] == [y.shape for y in sides[1]]:
            return [
                n.marked(ops.where(holds, a, b), dtype)
                for a, b, dtype in zip(*sides, types, strict=True)
                if dtype is not None
            ]
    return n.call(then_branch if n.number(condition) else else_branch, [])


def _as_typed(n: Node, values: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """`values`, each marked with the ONNX type of its counterpart in `like`."""
    return [n.marked(x, n.type_of(other)) for x, other in zip(values, like, strict=True)]


@reads("Scan")
def _read_scan(
    n: Node,
    *inputs: Tensor,
    body: Message,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Tensor]:
    if n.version < 9:
        raise unsupported("the Scan of opset 8")
    cut = len(inputs) - num_scan_inputs
    sequences = []
    for x, axis, backwards in itertools.zip_longest(
        inputs[cut:], scan_input_axes, scan_input_directions, fillvalue=0
    ):
        x = _moved(cast(Tensor, x), axis, 0)
        sequences.append(ops.flip(x, 0) if backwards else x)
    body_outputs: list[Tensor] = []

    def step(states: Sequence[Tensor], items: Sequence[Tensor]) -> list[Tensor]:
        body_outputs[:] = n.call(body, _as_typed(n, [*states, *items], inputs))
        return list(body_outputs)

    captured = list(n.captured(body).values())
    found = scanned(step, inputs[:cut], sequences, captured, sequences[0].shape[0])
    for index, axis, backwards in itertools.zip_longest(
        range(cut, len(found)), scan_output_axes, scan_output_directions, fillvalue=0
    ):
        found[index] = _moved(ops.flip(found[index], 0) if backwards else found[index], 0, axis)
    return _as_typed(n, found, [*inputs[:cut], *body_outputs[cut:]])


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(normalize_axis(destination, x.ndim), order.pop(normalize_axis(source, x.ndim)))
    return x.transpose(order)


@reads("Loop")
def _read_loop(
    n: Node, limit: Tensor | None, going: Tensor | None, *initial: Value, body: Message
) -> list[Value]:
    """A Loop, compiled as a loop if its states keep their shapes, and otherwise unrolled."""
    if all(isinstance(x, Tensor) for x in initial):
        with suppress(ShapeError, GraphError):
            return _compiled_loop(n, limit, going, initial, body)
    most = math.inf if limit is None else n.number(limit)
    states = list(initial)
    rows = list[list[Tensor]]()
    holds = full(True, (), BOOL) if going is None else going
    while len(rows) < most and (going is None or n.number(holds)):
        if len(rows) == _MOST_UNROLLED:
            raise unsupported(f"a loop of over {len(rows)} steps whose shapes change")
        holds, *found = n.call(body, [full(len(rows), (), INT64), holds, *states])
        states = found[: len(states)]
        rows.append(found[len(states) :])
    if not rows and n.count > len(states):
        raise unsupported("a loop of no steps whose shapes change")
    return [*states, *(ops.stack(column) for column in zip(*rows, strict=True))]


def _compiled_loop(
    n: Node, limit: Tensor | None, going: Tensor | None, initial: Sequence[Tensor], body: Message
) -> list[Tensor]:
    """A Loop whose states keep their shapes, as a scan over the numbers of its steps.

    If their count depends on values, a while loop finds it first.
    """
    captured, true, count = n.captured(body), full(True, (), BOOL), len(initial)
    others = list(captured.values())

    def turn(number: Tensor, states: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
        given = dict(zip(captured, others, strict=False))
        return n.call(body, [number, true, *_as_typed(n, states, initial)], given)

    def stays_true(x: Tensor) -> bool:
        return (known := n.known.literal(x)) is not None and bool(known.all())

    def advance(now: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
        """The while loop's body. Its states are the step's number, the condition, and ONNX's."""
        holds, *found = turn(now[0], now[2:], others)
        return [now[0] + 1, true if going is None else holds.reshape(()), *found[:count]]

    # One trial step shows the outputs' types, and raises if a state changes its shape.
    trial_states = [Tensor.leaf(x.shape, x.dtype) for x in initial]
    condition, *outputs = turn(Tensor.leaf((), INT64), trial_states, others)
    for new, old in zip(outputs, initial, strict=False):
        fitted(new, old)

    never_breaks = going is None or (stays_true(going) and stays_true(condition))
    if limit is not None and n.known.follows_from_shapes(limit) and never_breaks:
        numbers = arange(larger(n.dims(limit)[0], 0))
    elif limit is None and going is None:
        raise FormatError("the loop has neither a count nor a condition, so it never ends")
    else:
        most = full(2**62, (), INT64) if limit is None else limit.reshape(())
        starts = [full(0, (), INT64), true if going is None else going.reshape(()), *initial]
        repeat = Repeat(
            lambda now, others: [now[1] & (now[0] < others[-1])],
            advance,
            len(starts),
            current_device(),
        )(*starts, *others, most)
        if len(outputs) == count:  # nothing is stacked, so the last states are all there is
            return _as_typed(n, [Item(2 + index)(repeat) for index in range(count)], initial)
        numbers = Item(len(starts))(repeat).cumsum() - 1

    found = scanned(
        lambda states, items: turn(items[0], states, others)[1:],
        initial,
        [numbers],
        others,
        numbers.shape[0],
    )
    return _as_typed(n, found, outputs)
