"""How the threads of a GPU's block work together. On a CPU, such a team is one thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dragonlite.kernels.language import Kernel
from dragonlite.kernels.values import Value


def across_threads(
    k: Kernel,
    values: Sequence[Value],
    combine: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]],
    count: int,
    spacing: int = 1,
) -> list[Value]:
    """`values`, combined over `count` threads that lie `spacing` apart. Each gets the result.

    Both numbers are powers of two. The order is fixed, so every run gives the same bits.
    """
    for level in range(count.bit_length() - 1):
        theirs = [k.here("exchange", (x,), x.dtype, x.vector, spacing << level) for x in values]
        values = combine(values, theirs)
    return list(values)
