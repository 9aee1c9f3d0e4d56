"""Long sums in the tuned kernels: their accumulators, their runs, and their parts."""

from __future__ import annotations

from collections.abc import Iterator

from dragonlite.compiler.lowered import Fold
from dragonlite.graph.primitives.reduce import Sum
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.language import Kernel, Pointer
from dragonlite.kernels.values import Index, least, most

# A longer sum is made in runs of this many terms, or it would drift.
_RUN = 2048


def fill_with_zeros(k: Kernel, scratch: Pointer, count: Index) -> None:
    """Zero `count` floats of scratch memory, and the rest of their last vector."""
    for i in k.loop(0, count, k.processor.lanes):
        scratch[k.across(i)] = 0.0


def is_short_sum(depth: Index, lanes: int) -> bool:
    """Whether a sum of `depth` terms, shared among `lanes`, is known to need only one run."""
    return isinstance(depth, int) and depth <= 2 * _RUN * lanes


def runs_of_sum(k: Kernel, depth: Index, lanes: int) -> Iterator[tuple[Index, Index]]:
    """A loop over the start and the length of each run of a sum, of which there is at least one."""
    if is_short_sum(depth, lanes):
        yield 0, depth
        return
    for start in k.loop(0, most(depth, 1), _RUN * lanes):
        yield start, least(depth - start, _RUN * lanes)


def summed_parts(parts: Tensor) -> Tensor:
    """The total of the partial sums that a kernel's tasks stacked along the first axis."""
    total = parts if parts.shape[0] == 1 else Fold(Sum((0,)), 1)(parts)
    return total.reshape(parts.shape[1:])
