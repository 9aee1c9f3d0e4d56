"""The diagram of a scripted graph: a box for each main operator, with what follows on its line."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dragonlite.core.sizes import Sizes, UnboundSymbol
from dragonlite.errors import Origin
from dragonlite.graph.multiple import Item
from dragonlite.graph.op import Composite
from dragonlite.graph.primitives.activation import Activation
from dragonlite.graph.primitives.elementwise import Cast, Identity
from dragonlite.graph.primitives.pooling import IndexedMaxPool, MaxPoolIndex
from dragonlite.graph.primitives.views import ViewOp
from dragonlite.graph.state import WithUpdate
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.report.diagram import Box, Diagram, Flow, shape_label

_MOST_NAMED, _MOST_LISTED = 4, 6


def place_of(origin: Origin | None) -> str:
    """The user's name for where a node comes from: a layer, or a line of a script."""
    if origin is None or origin.file is None or origin.layer is not None:
        return (origin and origin.layer) or ""
    return f"{os.path.basename(origin.file)}:{origin.line}"


def _role(node: Tensor) -> str | None:
    return node.op.diagram_role if node.op else None


def _runs(nodes: Sequence[Tensor]) -> list[list[Tensor]]:
    """Split `nodes` into the groups that each become a box.

    A group's nodes are consecutive in order of creation, so the boxes can form no cycle.
    """
    runs: list[list[Tensor]] = []
    for node in nodes:
        run = runs[-1] if runs else []
        second_main = _role(node) and any(map(_role, run)) and not (node.origin or Origin()).layer
        passes_on = isinstance(node.op, Identity | Item | WithUpdate) and node.inputs[0] in run
        if run and (passes_on or (node.origin == run[0].origin and not second_main)):
            run.append(node)
        else:
            runs.append([node])
    return runs


def _name(node: Tensor) -> str:
    return "MaxPool" if isinstance(node.op, IndexedMaxPool) else type(node.op).__name__


def _is_notable(node: Tensor) -> bool:
    whole = isinstance(node.op, Composite) and not _name(node).startswith("_")
    return whole or isinstance(node.op, Activation)


def _box(run: Sequence[Tensor], variables: Sequence[Tensor]) -> Box:
    plumbing = Identity | Item | WithUpdate | Cast | ViewOp | MaxPoolIndex
    working = [x for x in run if not isinstance(x.op, plumbing)] or run
    main = min(working, key=lambda x: (not _role(x), not _is_notable(x)))
    named = working if len(working) <= _MOST_NAMED else [main, *filter(_is_notable, working)]
    named = list(dict.fromkeys(named))[:_MOST_NAMED]
    title, others = " + ".join(map(_name, named)), len(working) - len(named)
    lines = [
        title,
        f"and {others} more operator{'s' * (others > 1)}" if others else "",
        place_of(main.origin),
    ]
    if main.origin and main.origin.layer:
        lines = [main.origin.layer, main.origin.layer_type or title]
    lines += [
        f"{x.stated_name or 'variable'}  {shape_label(x.shape)}" for x in variables[:_MOST_LISTED]
    ]
    if len(variables) > _MOST_LISTED:
        lines.append(f"and {len(variables) - _MOST_LISTED} more variables")
    return Box([line for line in lines if line], _role(main) or "other")


def _label(x: Tensor, sizes: Sizes | None) -> str:
    try:
        return shape_label(sizes.shape(x.shape) if sizes else x.shape)
    except UnboundSymbol:  # a size that depends on values
        return shape_label(x.shape)


def graph_diagram(
    inputs: Sequence[Tensor], outputs: Sequence[tuple[str, Tensor]], sizes: Sizes | None
) -> Diagram:
    """The diagram of a graph. Variables are listed in their readers' boxes; constants are not."""
    diagram, given = Diagram(), set(inputs)
    owners = {x: Box([x.stated_name or "input"], "data") for x in inputs}
    diagram.boxes += owners.values()
    flows: dict[Tensor, Flow] = {}

    def read(x: Tensor, box: Box) -> None:
        if owners.get(x, box) is not box:
            flow = flows.setdefault(x, Flow(owners[x], _label(x, sizes)))
            flow.readers += [box] * (box not in flow.readers)

    varying, computed = set(given), []
    for node in ancestors([y for _, y in outputs], given):
        if node.is_variable or not varying.isdisjoint(node.inputs):
            varying.add(node)
            computed += [node] * (node.op is not None and node not in given)
    for run in _runs(computed):
        reads = dict.fromkeys(x for node in run for x in node.inputs)
        box = _box(run, [x for x in reads if x.is_variable and x not in owners])
        diagram.boxes.append(box)
        owners.update(dict.fromkeys(run, box))
        for x in reads:
            read(x, box)
    for name, y in outputs:
        diagram.boxes.append(Box([name], "result"))
        read(y, diagram.boxes[-1])
    diagram.flows += flows.values()
    return diagram
