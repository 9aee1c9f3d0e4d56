"""Work that depends only on weights that seldom change, and so need not be done in every run."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence
from weakref import WeakKeyDictionary

from dragonlite.compiler.fusion import Group, is_computed
from dragonlite.compiler.layout import Layout
from dragonlite.compiler.lowered import Copy, Loop
from dragonlite.core.sizes import Size
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors

_steady: WeakKeyDictionary[Tensor, bool] = WeakKeyDictionary()


def mark_steady(leaves: Iterable[Tensor]) -> None:
    _steady.update(dict.fromkeys(leaves, True))


def is_steady(x: Tensor) -> bool:
    """Whether it comes from marked leaves and constants alone, whatever the sizes are."""
    if (known := _steady.get(x)) is not None:
        return known
    if _varies(x.shape):  # most of the graph, which then need not be walked
        return False
    for node in ancestors([x], _steady):
        if node not in _steady:
            known = node.storage is not None if node.op is None else True
            known = known and all(_steady[part] for part in node.inputs)
            _steady[node] = known and not _varies((node.op, node.shape))
    return _steady[x]


def _varies(value: object) -> bool:
    if isinstance(value, Size | Loop):
        return True
    if isinstance(value, int):  # most are, and the next test is slow
        return False
    if dataclasses.is_dataclass(value):
        value = tuple([getattr(value, field.name) for field in dataclasses.fields(value)])
    return isinstance(value, tuple) and any(map(_varies, value))


def worth_preparing(
    nodes: Sequence[Tensor], outputs: Container[Tensor], layout: Layout
) -> list[Tensor]:
    """The steady nodes, but for those that fill others' memory or only repeat a small tensor."""
    chosen: dict[Tensor, None] = {}
    for node in nodes:
        if node in outputs or isinstance(node.op, Copy | Concat) or not is_steady(node):
            continue
        dense = (layout[x].in_memory and not layout[x].repeats for x in node.inputs)
        if all(x in chosen for x in node.inputs) and (any(dense) or not is_computed(node)):
            chosen[node] = None
    return list(chosen)


def independent_sets(groups: Sequence[Group], layout: Layout) -> list[list[Group]]:
    """`groups`, gathered so that no set reads what another writes. The order within each stays."""
    set_of: dict[Tensor, list[Group]] = {}
    for group in groups:
        joined = [group]
        for x in group.reads:
            if (earlier := set_of.get(layout[x].base, joined)) is not joined:
                joined += earlier
                set_of.update({layout[y].base: joined for g in earlier for y in g.stored})
        set_of.update({layout[y].base: joined for y in group.stored})
    distinct = {id(joined): joined for joined in set_of.values()}.values()
    return [sorted(joined, key=lambda group: group.position) for joined in distinct]
