"""The kernels of `Pad` and `Gathers`."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.compiler.lowered import Gathers
from dragonlite.core.dtypes import UINT32
from dragonlite.core.sizes import Dim, replaced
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


@source(Gathers)
def gather(k: Kernel, op: Gathers, index: Sequence[Value], x: Operand, *tables: Operand) -> Value:
    """One element of a gather. Lanes that share an index, as in an embedding, make one load."""

    def found(at: Sequence[Value]) -> list[Value]:
        chosen = {
            a: clamped(table[at], x.shape[a]) for a, table in zip(op.axes, tables, strict=True)
        }
        return [chosen.get(axis, i) for axis, i in enumerate(at)]

    place = found(index)
    scattered = [axis for axis in op.axes if place[axis].vector]
    if not scattered or not isinstance(k.active, int):
        return x[place]

    def lane_by_lane() -> Value:
        """The vector from one scalar load for each lane, which beats the gather instruction."""
        assert isinstance(k.active, int)
        lanes = ([k.first_lane(i) + n if i.vector else i for i in index] for n in range(k.active))
        return k.pure("pack", tuple(x[found(at)] for at in lanes), x.dtype, True)

    axis = scattered[0]
    if k.active < k.processor.lanes or sum(i.vector for i in place) > 1 or x.strides[axis] != 1:
        return lane_by_lane()
    # Most vectors of a padding or a shift are a plain run of the input.
    run = replaced(tuple(place), axis, k.across(k.first_lane(place[axis])))
    broken, result = k.any(place[axis].not_equal(run[axis])), accumulator(k, index, 0, x.dtype)
    with k.when(broken):
        result.set(lane_by_lane())
    with k.when(broken.equal(False)):
        result.set(x[run])
    return result.get()
