"""The kernels of `Pad` and `Gather`."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.core.dtypes import UINT32
from dragonlite.core.sizes import Dim, replaced
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.views import Pad
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.sources.parts import accumulator, both, clamped, masked
from dragonlite.kernels.sources.registry import source
from dragonlite.kernels.values import Value


def _lanes_within(k: Kernel, i: Value, size: Dim) -> Value:
    """The mask 0 <= i < size. 32-bit lanes halve the work, and one unsigned test serves."""
    spacing = i.as_ramp()
    if spacing and isinstance(size, int) and size < 2**31:
        lanes = (k.across() * spacing[1]).astype(UINT32)
        return lanes + spacing[0].astype(UINT32) < size
    return (i >= 0) & (i < size)


@source(Pad)
def pad(k: Kernel, op: Pad, index: Sequence[Value], x: Operand) -> Value:
    place, inside, lanes = [], None, None
    for i, start, size, padded in zip(index, op.starts, x.shape, op.shape, strict=True):
        if size != padded:
            i = i - start
            if i.vector:  # clamping each lane would turn one load into a gather
                lanes = _lanes_within(k, i, size)
            else:
                inside = both(inside, (i >= 0) & (i < size))
                i = clamped(i, size)
        place.append(i)
    result = accumulator(k, index, 0, x.dtype)
    with k.when(k.value(x.size) > 0):
        result.set(masked(inside, x[place] if lanes is None else x.in_lanes(place, lanes)))
    return result.get()


@source(Gather)
def gather(k: Kernel, op: Gather, index: Sequence[Value], x: Operand, places: Operand) -> Value:
    """One element of a gather. Lanes that share an index, as in an embedding, make one load."""
    return x[replaced(tuple(index), op.axis, clamped(places[index], x.shape[op.axis]))]
