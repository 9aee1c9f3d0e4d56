"""Sums and averages that a variable keeps from one call of a function to the next."""

from __future__ import annotations

from dragonlite.errors import GraphError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.state import with_update
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.settings import number


def stored(y: Tensor, variable: Tensor, new: Tensor, name: str) -> Tensor:
    """`with_update` for a `variable` that the user chose, which may turn out to be computed."""
    if variable.op is not None:
        raise GraphError(
            f"{name} is computed, so it cannot keep a value between calls",
            fix="declare it, as in Tensor(shape=...).Constant(0)",
        )
    return with_update(y, variable, new)


@graph_function
def accumulate(total: Tensor, x: Tensor, alpha: float = 1, beta: float = 1) -> Tensor:
    """`alpha * x + beta * total`. Each call that computes it also stores it in `total`."""
    new = (x * alpha + total * beta).astype(total.dtype)
    return stored(new, total, new, "the total")


@graph_function
def moving_average(average: Tensor, x: Tensor, decay: float = 0.9) -> Tensor:
    """`decay * average + (1 - decay) * x`, which is also stored in `average`."""
    decay = number(decay, "decay", 0, 1)
    new = (average * decay + x * (1 - decay)).astype(average.dtype)
    return stored(new, average, new, "the average")
