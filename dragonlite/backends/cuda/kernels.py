"""Turns each group of a plan into a kernel that is shaped for a GPU."""

from __future__ import annotations

from collections.abc import Callable

from dragonlite.backends.cuda.skeletons import SCALAR, emit_map
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.plan import Plan
from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.trace import statistics, trace
from dragonlite.kernels.values import Value


def trace_kernel(
    plan: Plan, group: Group, anchor_at: Callable[[Body, Place], Value] | None = None
) -> Kernel:
    """`anchor_at` loads the value that a library left for the anchor; the rest is its epilogue.

    The index along the innermost axis of its place may be a vector.
    """
    if anchor_at is None:
        return trace(plan, group, SCALAR)
    statistics.traced += 1
    body = Body(Kernel(SCALAR), plan, group)
    emit_map(body, anchor_at)
    return body.k
