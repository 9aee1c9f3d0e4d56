"""Walking a graph, and rebuilding it for inputs of known shape. Nothing here recurses by depth."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from dragonlite.errors import blaming
from dragonlite.graph.deferred import Deferred, Pick, Reference
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor


def ancestors(roots: Iterable[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """`roots` and all they are computed from, oldest first. It does not look behind `stop`."""
    found = dict.fromkeys(roots)
    stack = list(found)
    while stack:
        node = stack.pop()
        if node not in stop:
            for x in node.inputs:
                if x not in found:
                    found[x] = None
                    stack.append(x)
    return sorted(found, key=lambda node: node.serial)


def leaves(roots: Iterable[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """The declared tensors that `roots` read, with references resolved."""
    found: dict[Tensor, None] = {}
    for node in ancestors(roots, stop):
        if node in stop:
            continue
        if isinstance(node.op, Reference):
            found.update(dict.fromkeys(leaves([node.resolved()], stop)))
        elif node.op is None:
            found[node] = None
    return list(found)


def specialize(roots: Sequence[Tensor], known: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """`roots` with every deferred call made.

    `known` gives a stand-in for each tensor of unknown shape that is not computed.
    """
    done: dict[Tensor, Any] = dict(known)

    def visit(wanted: Sequence[Tensor]) -> None:
        for node in ancestors(wanted, done):
            if node in done:
                continue
            if isinstance(node.op, Reference):
                visit([node.resolved()])
                done[node] = done[node.resolved()]
            else:
                done[node] = _specialized(node, [done[x] for x in node.inputs])

    visit(roots)
    return [done[root] for root in roots]


def _specialized(node: Tensor, inputs: list[Any]) -> Any:
    if node.spec is not None:
        return node
    with origin_scope(node.origin), blaming(node.origin):
        if isinstance(node.op, Pick):
            return node.op.take(inputs[0])
        assert isinstance(node.op, Deferred), node
        return node.op.call(inputs)
