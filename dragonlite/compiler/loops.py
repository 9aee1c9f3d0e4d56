"""Opens scans into ordinary nodes that read and write at an offset which moves with each step.

Layout and fusion then treat a loop's body like any other code. What does not depend on the step,
such as packing the weights, falls outside the loop by itself.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from dragonlite.compiler.lowered import (
    AtStep,
    Filled,
    InMemory,
    Loop,
    Read,
    Reused,
    Tape,
    Write,
)
from dragonlite.compiler.rewrite import Rule, rewrite
from dragonlite.core.sizes import symbol
from dragonlite.graph.multiple import Item
from dragonlite.graph.primitives.matmul import MatMul
from dragonlite.graph.primitives.scan import Scan
from dragonlite.graph.primitives.views import Full
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.ops.array import full


def _used_results(outputs: Sequence[Tensor], given: Container[Tensor]) -> dict[Scan, set[int]]:
    """For each scan, the numbers of the results to compute: all states, and used sequences."""
    used: dict[Scan, set[int]] = {}
    live = set(outputs)
    for node in reversed(ancestors(outputs, given)):
        if node not in live or node in given:
            continue
        inputs = node.inputs
        if isinstance(node.op, Item) and isinstance(scan := inputs[0].op, Scan):
            used.setdefault(scan, set(range(len(scan.states)))).add(node.op.index)
        elif isinstance(scan := node.op, Scan):
            kept = [(scan.next_states + scan.recorded)[index] for index in used[scan]]
            read = {*ancestors(kept, set(scan.cuts)), *scan.states}
            inputs = tuple(x for cut, x in zip(scan.cuts, inputs, strict=True) if cut in read)
        live.update(inputs)
    return used


def _opened(scan: Scan, inputs: Sequence[Tensor], used: Sequence[int]) -> dict[int, Tensor]:
    """The `used` results of `scan`, by number, as tapes that the nodes of its body fill."""
    count = inputs[0].shape[0]
    loop = Loop(symbol("step", 0), count)
    step = count - 1 - loop.index if scan.reverse else loop.index
    results = scan.next_states + scan.recorded
    tapes = {
        index: Tape(
            (count + (index < len(scan.states)), *results[index].shape), results[index].dtype
        )
        for index in used
    }

    given = dict(zip(scan.cuts, inputs, strict=True))
    for x in scan.steps:
        sequence = given[x] if isinstance(given[x].op, Full) else InMemory()(given[x])
        given[x] = AtStep(loop, step)(sequence)
    starts = []
    for index, x in enumerate(scan.states):
        starts.append(Write(tape=tapes[index], slot=count * scan.reverse)(given[x]))
        given[x] = Read(loop, tapes[index], step + scan.reverse)(starts[-1])
    factors = {node.inputs[1] for node in scan.body if isinstance(node.op, MatMul)}
    given.update({x: Reused()(given[x]) for x in scan.captured if x in factors})

    values = rewrite([results[index] for index in used], [], given)
    writes = [
        Write(
            tape=tapes[index],
            slot=step + (index < len(scan.states) and not scan.reverse),
            loop=loop,
        )(x)
        for index, x in zip(used, values, strict=True)
    ]
    return {index: Filled(loop, tape)(*starts, *writes) for index, tape in tapes.items()}


def opening_scans(outputs: Sequence[Tensor], given: Container[Tensor]) -> Rule:
    """The rule that replaces each result of a scan behind `outputs` by its opened loop."""
    used = _used_results(outputs, given)
    opened: dict[Tensor, dict[int, Tensor]] = {}

    def replace(op: Item, bundle: Tensor) -> Tensor | None:
        scan = bundle.op
        if not isinstance(scan, Scan):
            return None
        if op.index not in used.get(scan, ()):  # only an unused input of another scan reads it
            spec = op.infer(bundle)
            return full(0, spec.shape, spec.dtype)
        if bundle not in opened:
            opened[bundle] = _opened(scan, bundle.inputs, sorted(used[scan]))
        return opened[bundle][op.index]

    return Rule(Item, replace)


def gather_loops(nodes: Sequence[Tensor]) -> tuple[list[Tensor], dict[Tensor, Loop]]:
    """`nodes` with each loop's together, just before its results; and each such node's loop."""
    loop_of: dict[Tensor, Loop] = {}
    waiting: dict[Loop, list[Tensor]] = {}
    ordered = []
    for node in nodes:
        if isinstance(node.op, Filled):
            ordered += waiting.pop(node.op.loop, [])
            loop = None
        elif isinstance(node.op, AtStep | Read | Write):
            loop = node.op.loop
        else:
            loop = next((loop_of[x] for x in node.inputs if x in loop_of), None)
        if loop is None:
            ordered.append(node)
        else:
            loop_of[node] = loop
            waiting.setdefault(loop, []).append(node)
    return ordered, loop_of
