"""Computes a cheap value again for each kernel that uses it, which beats storing it."""

from __future__ import annotations

from collections.abc import Container, Sequence

from dragonlite.compiler.fusion import takes_registers
from dragonlite.compiler.layout import Layout
from dragonlite.graph.primitives.elementwise import Add, Bitwise, Compare, Multiply, Subtract, Where
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, on_inputs, users_among

# Enough for a normalisation with its gain and shift.
_LONGEST_CHAIN = 4
_CHEAP = Bitwise, Compare, Multiply, Where


def _only_full_input(node: Tensor, layout: Layout) -> Tensor | None:
    """The only input of `node` that is not broadcast, if `node` scales or shifts that input."""
    if not isinstance(node.op, Add | Subtract | Multiply):
        return None
    full = [x for x in dict.fromkeys(node.inputs) if not layout[x].repeats]
    return full[0] if len(full) == 1 else None


def recompute_cheap_values(
    nodes: Sequence[Tensor], kept: Container[Tensor], layout: Layout
) -> list[Tensor]:
    """`nodes`, where each user of a scaled or shifted tensor has a copy of that arithmetic.

    So the input of a BatchNorm is all that its backward pass needs in memory. The nodes are the
    compiler's own, and are rewired in place. Those in `kept` stay as they are.
    """
    users = users_among(ancestors(nodes))
    #: For each node to repeat, the length of the chain of repeated nodes that ends with it.
    chain: dict[Tensor, int] = {}
    #: The repeated nodes that read only broadcast tensors, such as a one-hot mask of labels.
    patterns: set[Tensor] = set()
    for node in nodes:
        small = all(layout[x].repeats or x in patterns for x in node.inputs)
        length = max((chain.get(x, 0) for x in node.inputs), default=0)
        if small and isinstance(node.op, _CHEAP) and node not in kept:
            if length < _LONGEST_CHAIN and all(map(takes_registers, users[node])):
                chain[node] = length + 1
                patterns.add(node)
            continue
        if node in kept or (source := _only_full_input(node, layout)) is None:
            continue
        shared = len(users[node]) > 1 and all(map(takes_registers, users[node]))
        if shared and chain.get(source, 0) < _LONGEST_CHAIN:
            chain[node] = chain.get(source, 0) + 1

    ordered: list[Tensor] = []

    def own_inputs(node: Tensor) -> tuple[Tensor, ...]:
        copies = {}
        for x in dict.fromkeys(node.inputs):
            if x in chain:
                copies[x] = copy = on_inputs(x, own_inputs(x))
                layout[copy] = layout[x].of(copy)
                ordered.append(copy)
        return tuple(copies.get(x, x) for x in node.inputs)

    for node in nodes:
        if node not in chain:
            node.inputs = own_inputs(node)
            ordered.append(node)
    return ordered
