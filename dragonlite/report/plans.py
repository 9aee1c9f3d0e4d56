"""A compiled plan in the user's terms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dragonlite.compiler.fusion import Group
from dragonlite.compiler.lowered import Fold
from dragonlite.compiler.plan import Plan
from dragonlite.core.sizes import Sizes
from dragonlite.errors import Origin
from dragonlite.report.graphs import place_of
from dragonlite.report.table import scaled, shape_text, table


def origins_of(group: Group) -> list[Origin]:
    """Where a kernel's work comes from, with the main part first."""
    nodes = [x for x in (group.anchor, *group.sources, *group.folds, *group.nodes) if x is not None]
    return list(dict.fromkeys(x.origin for x in nodes if x.origin and place_of(x.origin)))


def work_of(group: Group) -> str:
    ops = (x.op.reduce if isinstance(x.op, Fold) else x.op for x in group.nodes)
    counts = Counter(type(op).__name__.lstrip("_") for op in ops)
    return ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items())


def plan_lines(plans: Sequence[Plan], sizes: Sizes | None) -> list[str]:
    """A row for each kernel. Without `sizes`, those that vary are shown as "?"."""
    groups = [(plan, group) for plan in plans for group in plan.groups]
    rows = []
    for number, (plan, group) in enumerate(groups):
        runs = "after new weights" if plan.ports.recipe else "each step" if group.loop else ""
        places = ", ".join(dict.fromkeys(map(place_of, origins_of(group))))
        shape = shape_text(sizes.shape(group.shape) if sizes else group.shape)
        rows.append([str(number + 1), shape, places, runs, work_of(group)])
    operators = sum(len(group.nodes) for _, group in groups)
    total = f"Operators: {operators}. Kernels: {len(rows)}."
    if sizes:
        total += f" Temporary memory: {scaled(plans[-1].arena.offsets(sizes)[-1], 'B')}."
    return [*table([">Kernel", "Shape", "From", "Runs", "Computes"], rows), total]
