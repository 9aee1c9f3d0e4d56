"""Walking and copying graphs. Nothing here recurses, so a graph may be of any depth."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dragonlite.graph.op import Op, is_tensor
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
    """The declared tensors that `roots` read."""
    return [node for node in ancestors(roots, stop) if node.op is None and node not in stop]


def on_inputs(node: Tensor, inputs: Sequence[Tensor], op: Op | None = None) -> Tensor:
    """A copy of `node` that reads `inputs`, which have the shapes of its own; maybe with `op`."""
    copy = Tensor.node(op or node.op, tuple(inputs), node.spec)
    copy.origin, copy.requirements = node.origin, node.requirements
    return copy


def substitute(
    roots: Sequence[Tensor], new: Mapping[Tensor, Tensor], stop: Container[Tensor] = ()
) -> list[Tensor]:
    """`roots`, rebuilt to read the values of `new` in place of its keys."""
    done = dict(new)
    for node in ancestors(roots, Either(new, stop)):
        if node not in done and node not in stop and any(x in done for x in node.inputs):
            done[node] = on_inputs(node, [done.get(x, x) for x in node.inputs])
    return [done.get(root, root) for root in roots]


def users_among(nodes: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For each of `nodes`, which include all their ancestors, the nodes that read it."""
    users: dict[Tensor, list[Tensor]] = {node: [] for node in nodes}
    for node in nodes:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    return users


class Either:
    """The union of two containers."""

    def __init__(self, first: Container[Tensor], second: Container[Tensor]):
        self._first, self._second = first, second

    def __contains__(self, x: object) -> bool:
        return x in self._first or x in self._second


@dataclass(frozen=True)
class OlderThan:
    """The set of tensors that were made before the one with this serial number."""

    serial: int

    def __contains__(self, x: object) -> bool:
        return is_tensor(x) and x.serial < self.serial
