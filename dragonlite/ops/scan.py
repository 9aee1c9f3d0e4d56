"""`scan`, which traces a Python function for one step into a `Scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

from dragonlite.graph.primitives.scan import Scanned, close_scan
from dragonlite.graph.scopes import setting
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import OlderThan
from dragonlite.ops.array import full

_probes: ContextVar[list[Tensor] | None] = ContextVar("probes", default=None)


def probing_scans(probes: list[Tensor]) -> AbstractContextManager[object]:
    """Make each scan in the block add a sequence of zeros to its first state.

    Those sequences are appended to `probes`. The gradient of one is the state's whole gradient at
    each step.
    """
    return setting(_probes, probes)


def scan(
    step: Callable[..., Sequence[Tensor]],
    sequences: Sequence[Tensor],
    initial: Sequence[Tensor],
    reverse: bool = False,
) -> Scanned:
    """Loop over the first axis of `sequences`, carrying states that start as `initial`.

    `step(*one step of each sequence, *states)` gives the next states, of the same shapes and
    dtypes. It is called once, to build the loop's body.
    """
    count = len(sequences)
    if (probes := _probes.get()) is not None:
        probes.append(full(0, (sequences[0].shape[0], *initial[0].shape), initial[0].dtype))
        sequences = [*sequences, probes[-1]]
    steps = {Tensor.leaf(x.shape[1:], x.dtype): x for x in sequences}
    states = {Tensor.leaf(x.shape, x.dtype): x for x in initial}
    present = list(steps)
    first, *others = step(*present[:count], *states)
    first = sum(present[count:], first)
    return close_scan(
        steps, states, [first, *others], [], OlderThan(present[0].serial), reverse, {}
    )
