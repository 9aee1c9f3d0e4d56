"""Groups that differ only in where their tensors lie share one traced kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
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


def launches_of(
    plans: Sequence[Plan], trace: Callable[[Plan, Group], Kernel]
) -> dict[Group, Launch]:
    """Each group's kernel and arguments. Groups of one form, as in a ResNet, share a trace."""
    traced: dict[Hashable, tuple[Kernel, list[int]]] = {}
    launches = {}
    groups = [(plan, group) for plan in plans for group in plan.groups]
    for plan, group in tracked(groups, "Tracing kernels"):
        form, buffers = _form(plan, group)
        if (known := traced.get(form)) is None:
            known = traced[form] = trace(plan, group), buffers
        kernel, moved = known[0], dict(zip(known[1], buffers, strict=True))
        arguments = [
            replace(x, buffer=moved[x.buffer]) if isinstance(x, Address) else x
            for x in kernel.arguments
        ]
        launches[group] = Launch(kernel, arguments)
    return launches


def _form(plan: Plan, group: Group) -> tuple[Hashable, list[int]]:
    """A key for all that tracing sees of `group` but its buffers' numbers; and those numbers."""
    numbers = {x: number for number, x in enumerate([*group.reads, *group.nodes])}
    buffers: dict[int, int] = {}

    def placed(x: Tensor) -> Hashable:
        view = plan.layout[x]
        buffer: Hashable = None if view.in_memory else view.base.op
        if view.base in plan.buffers:
            buffer = buffers.setdefault(plan.buffers[view.base], len(buffers)), nbytes(view.base)
        return x.dtype, x.shape, view.shape, view.strides, view.offset, view.whole, buffer

    work: list[Hashable] = [
        (type(x.op) if isinstance(x.op, Copy) else x.op, *[numbers[y] for y in x.inputs])
        for x in group.nodes
    ]
    stored = [numbers[x] for x in group.stored]
    form: Hashable = group.loop, tuple(work), tuple(stored), *map(placed, numbers)
    return form, list(buffers)
