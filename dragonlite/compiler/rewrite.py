"""The driver for local rewrites. It also merges equal nodes and drops unused ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dragonlite.graph.op import Op
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors


@dataclass(frozen=True)
class Rule:
    """`replace(op, *inputs)` gives a tensor with the node's value, or None if it does not apply."""

    kind: type[Op]
    replace: Callable[..., Tensor | None]


def rule(kind: type[Op]) -> Callable[[Callable[..., Tensor | None]], Rule]:
    return lambda replace: Rule(kind, replace)


def rewrite(
    roots: Sequence[Tensor],
    rules: Iterable[Rule],
    given: Mapping[Tensor, Tensor],
    on_kept: Callable[[Tensor], Any] | None = None,
) -> list[Tensor]:
    """`roots`, rebuilt on the leaves in `given` until no rule applies. The first rule wins.

    Every node is copied, so the new graph keeps the old one's order of creation. `on_kept` sees
    each new node that no rule replaces, after its inputs.
    """
    rules = list(rules)
    done = {**given, **{leaf: leaf for leaf in given.values()}}
    known: dict[tuple[Op, tuple[Tensor, ...]], Tensor] = {}
    by_kind: dict[type[Op], list[Rule]] = {}

    def rules_for(kind: type[Op]) -> list[Rule]:
        if kind not in by_kind:
            by_kind[kind] = [candidate for candidate in rules if issubclass(kind, candidate.kind)]
        return by_kind[kind]

    def rebuilt(node: Tensor, op: Op, inputs: tuple[Tensor, ...]) -> Tensor:
        with origin_scope(node.origin):
            for candidate in rules_for(type(op)):
                replacement = candidate.replace(op, *inputs)
                if replacement is not None:
                    assert (replacement.ndim, replacement.dtype) == (node.ndim, node.dtype), op
                    return visit([replacement])[0]
            copy = Tensor.node(op, inputs, node.spec)
        done[copy] = copy
        if on_kept:
            on_kept(copy)
        return copy

    def visit(wanted: Sequence[Tensor]) -> list[Tensor]:
        for node in ancestors(wanted, done):
            if node.op is None:
                done.setdefault(node, node)
            elif node not in done:
                key = node.op, tuple([done[x] for x in node.inputs])
                if key not in known:
                    known[key] = rebuilt(node, *key)
                done[node] = known[key]
        return [done[root] for root in wanted]

    return visit(roots)
