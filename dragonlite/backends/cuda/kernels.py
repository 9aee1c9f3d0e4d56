"""Turns each group of a plan into a kernel that is shaped for a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dragonlite.backends.cuda.bundle import Bundle, within_argument_limit
from dragonlite.backends.cuda.launches import Wave
from dragonlite.backends.cuda.printer import print_kernel
from dragonlite.backends.cuda.skeletons import SCALAR, VECTOR, emit_map, emit_rows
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
    if anchor_at is None and group.anchor is not None:
        return trace(plan, group, SCALAR)
    return _trace_chain(plan, [group], anchor_at)


def _trace_chain(
    plan: Plan, chain: Sequence[Group], anchor_at: Callable[[Body, Place], Value] | None = None
) -> Kernel:
    statistics.traced += 1
    k = Kernel(VECTOR)
    bodies = [Body(k, plan, group) for group in chain]
    if chain[0].folds:
        emit_rows(bodies)
    else:
        emit_map(bodies[0], anchor_at)
    return k


def trace_wave(plan: Plan, wave: Wave) -> list[Kernel]:
    """One kernel, unless it would have too many arguments."""
    kernels = (_trace_chain(plan, chain) for chain in wave.chains)
    return [_bundled(run) for run in within_argument_limit(kernels)]


def _bundled(kernels: Sequence[Kernel]) -> Kernel:
    if len(kernels) == 1:
        return kernels[0]
    kinds: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        kinds.setdefault(print_kernel(kernel), []).append(kernel)
    return Bundle(list(kinds.values()))
