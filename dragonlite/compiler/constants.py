"""Finds the work that depends only on constant inputs, such as packing a deployed net's weights.

That work becomes *preparations*: small plans that run again only when their inputs change.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from dragonlite.compiler.fusion import Group, is_computed
from dragonlite.compiler.layout import Layout
from dragonlite.compiler.lowered import Copy, Loop
from dragonlite.compiler.task import Task
from dragonlite.core.sizes import Size
from dragonlite.graph.fingerprint import fingerprint
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import Elementwise
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors

# Folding a BatchNorm takes about 30 nodes. The limit keeps `is_constant` cheap.
_LARGEST_EXPRESSION = 100


class _ConstantSpec(Spec):
    """Marks a leaf whose value stays the same from call to call."""


def constant_leaf(like: Tensor) -> Tensor:
    return Tensor.node(None, (), _ConstantSpec(like.shape, like.dtype))


def own_leaves(task: Task) -> dict[Tensor, Tensor]:
    """A new leaf for each of the task's inputs, and a constant one for each of its constants."""
    leaves = {x: Tensor.leaf(x.shape, x.dtype) for part in task.parts for x in part.inputs}
    return leaves | {x: constant_leaf(x) for x in task.constants}


def is_constant(x: Tensor) -> bool:
    """Whether `x` is a small expression of constant leaves, and the same at every size."""
    seen, stack = {x}, [x]
    while stack and len(seen) <= _LARGEST_EXPRESSION:
        if not _keeps_constant(node := stack.pop()):
            return False
        stack += [part for part in node.inputs if part not in seen]
        seen.update(node.inputs)
    return not stack


def _keeps_constant(node: Tensor) -> bool:
    """Whether the node is constant if its inputs are.

    A product or a convolution never is: one operand is likely to be data that was fed by name.
    """
    if _varies(node.shape):
        return False
    if node.op is None:
        return isinstance(node.spec, _ConstantSpec)
    simple = len(node.inputs) < 2 or isinstance(node.op, Elementwise | Concat)
    return simple and not _varies(node.op)


def _varies(value: object) -> bool:
    """Whether a shape, an operator or one of its fields holds a symbolic size or a loop."""
    kind: Any = type(value)
    if kind is Size or kind is Loop:
        return True
    if names := _field_names(kind):
        value = tuple([getattr(value, name) for name in names])
    return isinstance(value, tuple) and any([type(x) is not int and _varies(x) for x in value])  # noqa: C419


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [x.name for x in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def worth_preparing(
    nodes: Sequence[Tensor], outputs: Sequence[Tensor], layout: Layout
) -> list[Tensor]:
    """The constant nodes to compute ahead of time.

    Left out are those that would only store a broadcast, and those whose result lies in the memory
    of a node that is not prepared.
    """
    constant: set[Tensor] = set()
    for node in nodes:
        if constant.issuperset(node.inputs) and _keeps_constant(node):
            constant.add(node)
    # An output is written in every call. If it is constant, preparing its parts only adds a pass.
    constant.difference_update(ancestors(constant.intersection(outputs)))
    # A concatenation is prepared whole, or not at all.
    while True:
        chosen: dict[Tensor, None] = {}
        for node in nodes:
            dense = (layout[x].in_memory and not layout[x].repeats for x in node.inputs)
            ready = node in constant and all(x in chosen for x in node.inputs)
            if ready and (any(dense) or not is_computed(node)):
                chosen[node] = None
        fillers = [x for x in chosen if isinstance(x.op, Copy | Concat)]
        if not (strays := [x for x in fillers if layout[x].base not in chosen]):
            return list(chosen)
        constant.difference_update(strays)


def recipe(results: Sequence[Tensor], layout: Layout) -> tuple[str, list[Tensor]]:
    """A digest of how `results` are made and laid out, and the leaves that they are made from.

    Equal digests give the same bytes from the same leaves, whichever plan they come from.
    """
    numbers: dict[Tensor, int] = {}
    stack = list(reversed(results))
    while stack:  # by structure, since the order of creation differs from plan to plan
        if (node := stack.pop()) not in numbers:
            numbers[node] = len(numbers)
            stack += reversed(node.inputs)
    steps = [
        (x.op, x.shape, x.dtype, layout[x].strides, *[numbers[part] for part in x.inputs])
        for x in numbers
    ]
    # An operator of the user's own gets a recipe that equals no other.
    how = fingerprint((steps, [numbers[y] for y in results])) or os.urandom(16).hex()
    return how, [x for x in numbers if x.op is None]


def independent_sets(groups: Sequence[Group], layout: Layout) -> list[list[Group]]:
    """`groups`, gathered so that no set reads what another writes. The order within each stays."""
    set_of: dict[Tensor, list[Group]] = {}
    for group in groups:
        joined = [group]
        for x in group.reads + group.stored:
            if (earlier := set_of.get(layout[x].base, joined)) is not joined:
                joined += earlier
                set_of.update({layout[y].base: joined for g in earlier for y in g.stored})
        set_of.update({layout[y].base: joined for y in group.stored})
    distinct = {id(joined): joined for joined in set_of.values()}.values()
    return [sorted(joined, key=lambda group: group.position) for joined in distinct]
