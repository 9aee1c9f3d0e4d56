"""Turns each group of a plan into a kernel that is shaped for a GPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dragonlite.backends.cuda.bundle import Bundle, within_argument_limit
from dragonlite.backends.cuda.launches import Wave
from dragonlite.backends.cuda.library_ops import calls_library
from dragonlite.backends.cuda.printer import print_kernel
from dragonlite.backends.cuda.skeletons import SCALAR, VECTOR, Counters, emit_chain, emit_map
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.plan import Plan
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.trace import statistics, trace


def trace_kernels(plan: Plan, launch: Group) -> list[Kernel]:
    """Our own kernels for one of a plan's launches.

    A wave is one, unless it would have too many arguments. A library call has none, unless it is
    a convolution with a bias and a ReLU, for which cuDNN may turn out to have no plan.
    """
    if isinstance(launch, Wave):
        counters = Counters()
        return bundled(_trace_chain(plan, chain, counters) for chain in launch.chains)
    if not calls_library(launch):
        return [trace(plan, launch, SCALAR)]
    if len(launch.nodes) == 1:
        return []
    (body,) = _bodies(plan, [launch])
    result = body.operand(launch.stored[0])  # the library leaves the convolution there
    emit_map(body, lambda place: result[body.index(place)])
    return [body.k]


def _bodies(plan: Plan, chain: Sequence[Group]) -> list[Body]:
    statistics.traced += 1
    k = Kernel(VECTOR)
    return [Body(k, plan, group) for group in chain]


def _trace_chain(plan: Plan, chain: Sequence[Group], counters: Counters) -> Kernel:
    bodies = _bodies(plan, chain)
    if chain[0].folds or len(chain) > 1:
        emit_chain(bodies, counters)
    else:
        emit_map(bodies[0])
    return bodies[0].k


def bundled(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Independent `kernels`, joined into as few as CUDA's limit on arguments allows."""
    return [_as_one(run) for run in within_argument_limit(kernels)]


def _as_one(kernels: Sequence[Kernel]) -> Kernel:
    if len(kernels) == 1:
        return kernels[0]
    kinds: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        kinds.setdefault(print_kernel(kernel), []).append(kernel)
    return Bundle(list(kinds.values()))
