"""Indexing by NumPy's rules. Integers and slices with a step of 1 are views; the rest gather."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import BOOL, INT64, is_float
from dragonlite.core.memory import Array
from dragonlite.core.sizes import (
    Dim,
    Shape,
    Size,
    ceil_div,
    clamp,
    compact,
    larger,
    product,
    shortened,
    smaller,
)
from dragonlite.errors import ArgumentError, BadIndexError, DTypeError
from dragonlite.graph.checks import CheckedIndices, graph_function
from dragonlite.graph.op import is_tensor
from dragonlite.graph.primitives.elementwise import Add, Subtract, Where
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.nonzero import TruePlaces
from dragonlite.graph.primitives.views import Arange, Full, Slice
from dragonlite.graph.requirements import require_at_least, require_same_shape

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


# A slice's numbers are clamped to this. It is beyond any axis, yet formulas of it fit in 64 bits,
# which those of `sys.maxsize`, a common end of a slice, would not.
_FAR = 2**48


class AxisRange(NamedTuple):
    """`length` indices along one axis, from `first` on and `step` apart."""

    first: Dim
    length: Dim
    step: int = 1
    #: The indices themselves, where a slice's bounds are tensors. `step` is then 0.
    places: Tensor | None = None


class Selection(NamedTuple):
    """The elements that an index expression selects from one tensor."""

    #: The tensor's shape, with an axis for each None, and each mask's axes merged.
    shape: Shape
    #: For each axis of `shape`: the indices that are taken.
    ranges: list[AxisRange]
    #: The axes that an integer or an array indexes, and for an array its checked int64 indices.
    indexed: dict[int, Tensor | None]
    #: Whether a slice, None or `...` stands between those axes in the index.
    apart: bool

    @property
    def box(self) -> Slice:
        """A slice that holds every selected element."""
        sides = [
            taken if taken.step == 1 else AxisRange(0, size)
            for taken, size in zip(self.ranges, self.shape, strict=True)
        ]
        return Slice(tuple(taken.first for taken in sides), tuple(taken.length for taken in sides))

    @property
    def is_view(self) -> bool:
        """Whether `box` is the whole selection, so that nothing needs gathering."""
        plain = all(places is None for places in self.indexed.values())
        return plain and all(taken.step == 1 for taken in self.ranges)


def _whole(value: Any) -> Dim | None:
    """`value` as an integer or a symbolic size, or None if it is neither. A bool is neither."""
    if isinstance(value, Size):
        return value
    try:
        return None if isinstance(value, bool | np.bool_) else operator.index(value)
    except TypeError:
        return None


def _entry(item: Any) -> Any:
    """One item of an index, checked: None, `...`, a slice, an integer, or an array or tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if (number := _whole(item)) is not None:
        return number
    fix = "use integers, slices, None, ..., or arrays of integers or booleans"
    if not is_tensor(item):
        if isinstance(item, list | tuple) and any(map(is_tensor, item)):
            raise BadIndexError("an index is a list of tensors", fix="join them with ops.stack")
        try:
            array = as_array(item, None, "an index")
        except DTypeError:
            raise BadIndexError(f"{type(item).__name__} is not an index", fix=fix) from None
        item = array if array.size or isinstance(item, np.ndarray) else array.astype(INT64)
    if is_float(item.dtype) if is_tensor(item) else item.dtype.kind == "f":
        raise BadIndexError(f"an index has dtype {item.dtype}", fix=fix)
    return item


def _is_mask(entry: Any) -> bool:
    return getattr(entry, "dtype", None) == BOOL


def _axes_taken(entry: Any) -> int:
    """How many of the tensor's axes one item of an index consumes. `...` counts as none."""
    return 0 if entry is None or entry is Ellipsis else entry.ndim if _is_mask(entry) else 1


def _from_start(place: Dim, size: Dim) -> Dim:
    """`place` as an index from the start. A negative one counts from the end."""
    if isinstance(place, int):
        return place + size if place < 0 else place
    return place + size * clamp(-place, 0, 1)


def _clamped_bound(place: Dim, size: Dim, shift: int) -> Dim:
    """A slice's start or stop as an index from the start, plus `shift`, clamped to 0..size."""
    moved = _from_start(place, size) + shift
    if isinstance(place, Size):
        return clamp(moved, 0, size)
    return larger(moved, 0) if place < 0 else smaller(moved, size) if moved else 0


def _slice_range(cut: slice, size: Dim) -> AxisRange:
    """The indices that the slice `cut` takes from an axis of this size."""
    given = cut.start, cut.stop, cut.step
    start, stop, step = parts = [None if part is None else _whole(part) for part in given]
    if any(a is None and b is not None for a, b in zip(parts, given, strict=True)):
        raise DTypeError(
            f"a slice needs whole numbers, not {cut}",
            fix="only its start and its stop can be tensors",
        )
    start, stop = (max(min(x, _FAR), -_FAR) if isinstance(x, int) else x for x in (start, stop))
    step = 1 if step is None else max(min(step, _FAR), -_FAR) if isinstance(step, int) else step
    if isinstance(step, Size) or step == 0:
        raise ArgumentError(f"a slice's step is {step}", fix="use a fixed number other than 0")
    if step < 0:
        start, stop = stop, start
    low = 0 if start is None else _clamped_bound(start, size, step < 0)
    high = size if stop is None else _clamped_bound(stop, size, step < 0)
    length = high if low == 0 else larger(high - low, 0)
    # The same length in a form that shows its limit, so that x[i : i + 1] can broadcast.
    if step > 0 and isinstance(start, int):
        if isinstance(stop, int) and (start < 0) == (stop < 0) and start < stop:
            length = smaller(high if start < 0 else size - low, stop - start)
        elif stop is None and start < 0:
            length = smaller(size, -start)
    # And in a form that x[1:] and x[:-1] share.
    first, last = start or 0, stop or 0
    trims = step > 0 and stop != 0
    if trims and isinstance(first, int) and isinstance(last, int) and last <= 0 <= first:
        length = shortened(size, first - last)
    return AxisRange(low if step > 0 else high - 1, ceil_div(compact(length), abs(step)), step)


def _fixed_length(start: Any, stop: Any) -> Dim | None:
    """The length n of a slice that is written as `i : i + n` or `i - n : i`; otherwise None."""
    for bound, other, kind in (stop, start, Add), (start, stop, Subtract):
        if is_tensor(bound) and type(bound.op) is kind:
            for a, b in (bound.inputs, bound.inputs[::-1])[: 2 if kind is Add else 1]:
                if a is other and isinstance(b.op, Full) and not isinstance(b.op.value, float):
                    return larger(b.op.value, 0)
    return None


def _computed_range(x: Tensor, cut: slice, size: Dim, axis: int) -> AxisRange:
    """The indices of a slice with a tensor for a bound."""
    for bound in filter(is_tensor, (cut.start, cut.stop)):
        if bound.ndim or is_float(bound.dtype):
            message = f"a slice's bound is {bound.dtype} of shape {bound.shape}"
            raise BadIndexError(message, fix="give one whole number, with no axes")
    if (
        (step := 1 if cut.step is None else _whole(cut.step)) is None
        or isinstance(step, Size)
        or step < 1
    ):
        raise ArgumentError(
            f"a slice's step is {cut.step}", fix="with a tensor as a bound, use a number above 0"
        )
    if (length := _fixed_length(cut.start, cut.stop)) is not None:
        places = _checked_indices(
            x, x.apply(Arange(ceil_div(length, step))) * step + cut.start, size, axis
        )
    else:  # the length depends on values, so the host counts them
        bounds = 0 if cut.start is None else cut.start, size if cut.stop is None else cut.stop
        given = (x.apply(Full(0, (), INT64)) + bound for bound in bounds)
        start, stop = (Where()(n < 0, Where()(n + size < 0, 0, n + size), n) for n in given)
        every = x.apply(Arange(size))
        places = TruePlaces()((every >= start) & (every < stop) & ((every - start) % step < 1))
    return AxisRange(0, places.shape[0], 0, places)


def _require_within(place: Dim, size: Dim, axis: int) -> None:
    message = f"index {{}} is out of range for axis {axis}, which has size {{}}"
    if isinstance(place, int) and isinstance(size, int) and not -size <= place < size:
        raise BadIndexError(message.format(place, size))
    require_at_least(size, larger(place + 1, -place), message, place, size)


def _checked_indices(x: Tensor, indices: Tensor | Array, size: Dim, axis: int) -> Tensor:
    """An array or tensor of indices into one axis, checked and made non-negative int64."""
    if isinstance(indices, np.ndarray):
        for place in (indices.min(), indices.max()) if indices.size else ():
            _require_within(int(place), size, axis)
        places = x.of(indices.astype(INT64))
        if not (indices < 0).any():
            return places
    else:
        fix = "number the indices from 0, or from -1 at the end"
        check = CheckedIndices(size, counted=f"entries on axis {axis}", fix=fix, from_end=True)
        places = check.whole_numbers(indices)
    return Where()(places < 0, places + size, places)


def _mask_indices(x: Tensor, mask: Tensor | Array, sizes: Shape) -> Tensor:
    """The flat indices of the true elements of `mask`, which covers axes of these sizes."""
    message = "a mask of shape {} does not fit axes of sizes {}"
    if all(isinstance(dim, int) for dim in mask.shape + sizes) and mask.shape != sizes:
        raise BadIndexError(message.format(mask.shape, sizes))
    require_same_shape(mask.shape, sizes, message, mask.shape, sizes)
    return x.of(np.flatnonzero(mask)) if isinstance(mask, np.ndarray) else TruePlaces()(mask)


def select(x: Tensor, index: Any) -> Selection:
    """Work out what `x[index]` selects. It states requirements, so it needs a `graph_function`."""
    entries = [_entry(item) for item in (index if isinstance(index, tuple) else (index,))]
    ellipses = sum(entry is Ellipsis for entry in entries)
    spare = x.ndim - sum(map(_axes_taken, entries))
    if ellipses > 1:
        raise BadIndexError("an index can have only one ellipsis")
    if spare < 0:
        raise BadIndexError(f"{x.ndim - spare} indices are too many for shape {x.shape}")

    shape: list[Dim] = []
    ranges: list[AxisRange] = []
    indexed: dict[int, Tensor | None] = {}
    positions, axis = [], 0
    for position, entry in enumerate(entries if ellipses else [*entries, Ellipsis]):
        sizes = x.shape[axis : axis + (spare if entry is Ellipsis else _axes_taken(entry))]
        size = product(sizes)
        if entry is Ellipsis or entry is None:
            kept = (1,) if entry is None else sizes
            shape += kept
            ranges += [AxisRange(0, dim) for dim in kept]
        elif isinstance(entry, slice):
            shape.append(size)
            computed = is_tensor(entry.start) or is_tensor(entry.stop)
            ranges.append(
                _computed_range(x, entry, size, axis) if computed else _slice_range(entry, size)
            )
        else:
            taken, places = AxisRange(0, size), None
            if isinstance(entry, int | Size):
                _require_within(entry, size, axis)
                taken = AxisRange(_from_start(entry, size), 1)
            elif _is_mask(entry):
                places = _mask_indices(x, entry, sizes)
            else:
                places = _checked_indices(x, entry, size, axis)
            indexed[len(shape)] = places
            positions.append(position)
            shape.append(size)
            ranges.append(taken)
        axis += len(sizes)
    apart = bool(positions) and positions[-1] - positions[0] >= len(positions)
    return Selection(tuple(shape), ranges, indexed, apart)


def _flat_indices(arrays: Sequence[tuple[Tensor, Dim]]) -> Tensor:
    """Row-major flat indices, from the indices along each axis and that axis's size."""
    flat = arrays[0][0]
    for places, size in arrays[1:]:
        flat = flat * size + places
    return flat


def selected(x: Tensor, selection: Selection) -> Tensor:
    """The elements of `x` that `selection` names, in the shape that NumPy would give."""
    y, box, indexed = x.reshape(selection.shape), selection.box, selection.indexed
    if box.shape != y.shape:
        y = box(y)
    for axis, taken in enumerate(selection.ranges):
        if taken.places is not None:
            y = take_unchecked(y, taken.places, axis)
        elif taken.step != 1:
            y = take_unchecked(y, y.apply(Arange(taken.length)) * taken.step + taken.first, axis)
    others = [axis for axis in range(y.ndim) if axis not in indexed]
    sizes = [y.shape[axis] for axis in others]
    arrays = [(places, y.shape[axis]) for axis, places in indexed.items() if places is not None]
    if not arrays:
        return y.reshape(sizes)
    # The indexed axes become one: where they were, or first if they were apart.
    at = 0 if selection.apart else min(indexed)
    merged = product(size for _, size in arrays)
    y = y.transpose((*others[:at], *indexed, *others[at:]))
    return take_unchecked(y.reshape((*sizes[:at], merged, *sizes[at:])), _flat_indices(arrays), at)


@graph_function
def indexed(x: Tensor, index: Any) -> Tensor:
    return selected(x, select(x, index))
