"""The driver for local rewrites. It also merges equal nodes and drops unused ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dragonlite.graph.op import Op
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, on_inputs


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
    return _Rewriter(list(rules), given, on_kept).visit(roots)


class _Rewriter:
    """The state of one `rewrite`. Recursive closures in its place would keep the graphs alive."""

    def __init__(
        self,
        rules: Sequence[Rule],
        given: Mapping[Tensor, Tensor],
        on_kept: Callable[[Tensor], Any] | None,
    ):
        self._rules, self._on_kept = rules, on_kept
        self._done = {**given, **{leaf: leaf for leaf in given.values()}}
        self._known: dict[tuple[Op, tuple[Tensor, ...]], Tensor] = {}
        self._by_kind: dict[type[Op], list[Rule]] = {}

    def visit(self, wanted: Sequence[Tensor]) -> list[Tensor]:
        done, known = self._done, self._known
        for node in ancestors(wanted, done):
            if node.op is None:
                done.setdefault(node, node)
            elif node not in done:
                key = node.op, tuple([done[x] for x in node.inputs])
                if key not in known:
                    known[key] = self._rebuilt(node, *key)
                done[node] = known[key]
        return [done[root] for root in wanted]

    def _rules_for(self, kind: type[Op]) -> list[Rule]:
        if kind not in self._by_kind:
            self._by_kind[kind] = [each for each in self._rules if issubclass(kind, each.kind)]
        return self._by_kind[kind]

    def _rebuilt(self, node: Tensor, op: Op, inputs: tuple[Tensor, ...]) -> Tensor:
        with origin_scope(node.origin):
            for candidate in self._rules_for(type(op)):
                replacement = candidate.replace(op, *inputs)
                if replacement is not None:
                    assert (replacement.ndim, replacement.dtype) == (node.ndim, node.dtype), op
                    return self.visit([replacement])[0]
            copy = Tensor.node(op, inputs, node.spec)
        self._done[copy] = copy
        if self._on_kept:
            self._on_kept(copy)
        return copy


def rebuild(
    roots: Sequence[Tensor], replace: Callable[[Tensor, Mapping[Tensor, Tensor]], Tensor | None]
) -> list[Tensor]:
    """`roots`, copied node by node, for rewrites that have first studied the whole graph.

    `replace` is given an old node, and the new version of each older one. It gives the node's new
    version, or None for a plain copy.
    """
    new: dict[Tensor, Tensor] = {}
    for node in ancestors(roots):
        if node.op is None:
            new[node] = node
            continue
        with origin_scope(node.origin):
            found = replace(node, new)
        new[node] = on_inputs(node, [new[x] for x in node.inputs]) if found is None else found
    return [new[root] for root in roots]
