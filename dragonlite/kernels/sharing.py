"""Groups that differ only in where their tensors lie share one traced kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from dragonlite.base.progress import tracked
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.lowered import Copy
from dragonlite.compiler.memory import nbytes
from dragonlite.compiler.plan import Plan
from dragonlite.core.sizes import Dim
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.language import Address, Kernel


class Launch(NamedTuple):
    kernel: Kernel
    arguments: list[Address | Dim]


def launches_of(plan: Plan, trace: Callable[[Group], Kernel]) -> dict[Group, Launch]:
    """`trace` is called once for each form of group, so a net's repeated blocks cost little."""
    traced: dict[Hashable, tuple[Kernel, list[int]]] = {}
    launches = {}
    for group in tracked(plan.groups, "Tracing kernels"):
        form, homes = _form(plan, group)
        if (known := traced.get(form)) is None:
            known = traced[form] = trace(group), homes
        kernel, moved = known[0], dict(zip(known[1], homes, strict=True))
        arguments = [
            replace(x, home=moved[x.home]) if isinstance(x, Address) else x
            for x in kernel.arguments
        ]
        launches[group] = Launch(kernel, arguments)
    return launches


def _form(plan: Plan, group: Group) -> tuple[Hashable, list[int]]:
    """All that tracing can see of the group, with its homes renumbered; and those homes."""
    numbers = {x: number for number, x in enumerate([*group.reads, *group.nodes])}
    homes: dict[int, int] = {}

    def placed(x: Tensor) -> Hashable:
        view = plan.layout[x]
        home: Hashable = None if view.in_memory else view.base.op
        if view.base in plan.homes:
            home = homes.setdefault(plan.homes[view.base], len(homes)), nbytes(view.base)
        return x.dtype, x.shape, view.shape, view.strides, view.offset, view.whole, home

    work: list[Hashable] = [
        (type(x.op) if isinstance(x.op, Copy) else x.op, *[numbers[y] for y in x.inputs])
        for x in group.nodes
    ]
    stored = [numbers[x] for x in group.stored]
    form: Hashable = group.loop, tuple(work), tuple(stored), *map(placed, numbers)
    return form, list(homes)
