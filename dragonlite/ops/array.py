"""Joining, splitting, reshaping and repeating tensors, and ranges."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dragonlite.core.dtypes import FLOAT32, INT64, DType, as_dtype
from dragonlite.core.sizes import (
    Dim,
    Shape,
    Size,
    ceil_div,
    constant_shape,
    larger,
    product,
    replaced,
)
from dragonlite.errors import ArgumentError, DTypeError, ShapeError
from dragonlite.graph.checks import graph_function, plain, require_tensor
from dragonlite.graph.op import (
    as_dims,
    is_tensor,
    normalize_axes,
    normalize_axis,
)
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import common_dtype
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.primitives.views import Arange, Full, narrow
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import equal, where
from dragonlite.ops.settings import number, whole_number


def _require_parts(parts: Sequence[Tensor], name: str) -> None:
    if is_tensor(parts):
        raise DTypeError(f"{name} takes a list of tensors", fix="put them in one list")
    if not len(parts):
        raise ShapeError(f"{name} needs at least one tensor")
    for part in parts:
        require_tensor(part, f"each part of {name}")


@graph_function
def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    _require_parts(parts, "concat")
    axis, dtype = normalize_axis(axis, parts[0].ndim), common_dtype(parts, floating=False)
    return parts[0] if len(parts) == 1 else Concat(axis)(*(part.astype(dtype) for part in parts))


@graph_function
def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    _require_parts(parts, "stack")
    for part in parts[1:]:
        shapes = parts[0].shape, part.shape
        require_same_shape(*shapes, "shapes {} and {} differ, so they cannot be stacked", *shapes)
    return concat([expand_dims(part, axis) for part in parts], axis)


@graph_function
def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return x.reshape(shape)


@graph_function
def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return x.transpose(axes)


@graph_function
def expand_dims(x: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.ndim + 1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


@graph_function
def squeeze(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """`x` without the given axes, which have size 1; by default, all that are fixed at 1."""
    axes = [i for i in normalize_axes(axis, x.ndim) if axis is not None or x.shape[i] == 1]
    for i in axes:
        require_equal(x.shape[i], 1, f"axis {i} of shape {{}} does not have size 1", x.shape)
    return x.reshape([dim for i, dim in enumerate(x.shape) if i not in axes])


@graph_function
def shape(x: Tensor) -> Tensor:
    """The sizes that `x` has in each call, as an int64 vector."""
    sizes = [full(dim, (1,), INT64) for dim in x.shape]
    return concat(sizes) if sizes else full(0, (0,), INT64)


@graph_function
def repeat(x: Tensor, repeats: int, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row, along `axis` or in the flattened tensor."""
    if axis is None:
        x, axis = x.reshape((x.size,)), 0
    axis, count = normalize_axis(axis, x.ndim), whole_number(repeats, "repeats", 0)
    spaced = expand_dims(x, axis + 1)
    copies = spaced.broadcast_to(replaced(spaced.shape, axis + 1, count))
    return copies.reshape(replaced(x.shape, axis, x.shape[axis] * count))


@graph_function
def flatten(x: Tensor, axis: int = 1, end_axis: int = -1) -> Tensor:
    """Merge the axes from `axis` to `end_axis`, both included."""
    first, last = normalize_axis(axis, x.ndim), normalize_axis(end_axis, x.ndim)
    if first > last:
        raise ShapeError(f"axis {axis} comes after end_axis {end_axis}", fix="swap them")
    return x.reshape((*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def split(
    x: Tensor,
    sections: int | Sequence[int] | None = None,
    axis: int = 0,
    *,
    sizes: int | Sequence[int] | None = None,
) -> list[Tensor]:
    """`x` cut along `axis`: into so many equal parts, or before each of a list of indices.

    `sizes` gives the parts' lengths instead: a list, or one for all but a shorter last.
    """
    if (sections is None) == (sizes is None):
        message = "split needs either sections or sizes"
        raise ArgumentError(message, origin=current_origin(), fix="give one of the two")
    if isinstance(sizes := plain(sizes), Sequence):
        *sections, total = itertools.accumulate([whole_number(x, "sizes", 0) for x in sizes] or [0])
        x = _of_length(x, axis, total)
    elif sizes is not None:
        length = len(swapaxes(x, 0, axis))
        sections = range(whole_number(sizes, "sizes", 1), length, sizes)
    if not isinstance(sections := plain(sections), Sequence):
        if sections < 1:
            raise ShapeError(f"cannot split into {sections} parts", fix="ask for 1 or more")
        return [_equal_part(x, axis, part, sections) for part in range(sections)]
    starts = [0, *map(operator.index, sections)]
    if starts != sorted(starts):
        raise ShapeError(f"cannot split at {list(sections)}", fix="give rising places, from 0 up")
    bounds = zip(starts, [*starts[1:], None], strict=True)
    return [_part(x, axis, start, stop, starts[-1]) for start, stop in bounds]


@graph_function
def _of_length(x: Tensor, axis: int, length: int) -> Tensor:
    message = f"the sizes add up to {length}, which axis {axis} of shape {{}} does not have"
    require_equal(x.shape[normalize_axis(axis, x.ndim)], length, message, x.shape)
    return x


@graph_function
def _equal_part(x: Tensor, axis: int, part: int, parts: int) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    each = x.shape[axis] // parts
    message = f"axis {axis} of shape {{}} cannot be cut into {parts} equal parts"
    fix = "use a number of parts that divides it, or say where to cut"
    require_equal(each * parts, x.shape[axis], message, x.shape, fix=fix)
    return narrow(x, axis, part * each, each)


@graph_function
def _part(x: Tensor, axis: int, start: int, stop: int | None, last: int) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    message = f"axis {axis} of shape {{}} ends before the cut at {last}"
    require_at_least(x.shape[axis], last, message, x.shape, fix="cut earlier, or on another axis")
    return narrow(x, axis, start, (x.shape[axis] if stop is None else stop) - start)


@graph_function
def tile(x: Tensor, repeats: int | Sequence[int]) -> Tensor:
    """Copies of `x` side by side, as in NumPy: `repeats` counts them along the last axes."""
    counts = as_dims(repeats, "repeats")
    if any(isinstance(count, int) and count < 0 for count in counts):
        raise ShapeError(f"cannot tile {counts} times", fix="give counts of 0 or more")
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    axes = list(zip((1,) * (x.ndim - len(counts)) + counts, shape, strict=True))
    spaced = x.reshape([size for dim in shape for size in (1, dim)])
    copies = spaced.broadcast_to([size for pair in axes for size in pair])
    return copies.reshape([count * dim for count, dim in axes])


@graph_function
def channel_shuffle(x: Tensor, group: int, axis: int = 1) -> Tensor:
    """ShuffleNet's shuffle: the channels of `group` groups, interleaved."""
    axis, groups = normalize_axis(axis, x.ndim), whole_number(group, "group", 1)
    each = x.shape[axis] // groups
    message = f"{{}} channels cannot be split into {groups} groups"
    fix = "use a number of groups that divides them"
    require_equal(each * groups, x.shape[axis], message, x.shape[axis], fix=fix)
    grid = x.reshape((*x.shape[:axis], groups, each, *x.shape[axis + 1 :]))
    swapped = (*range(axis), axis + 1, axis, *range(axis + 2, grid.ndim))
    return grid.transpose(swapped).reshape(x.shape)


def element(vector: Tensor, index: int) -> Tensor:
    return narrow(vector, 0, index, 1).reshape(())


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """`vector` shaped to broadcast along `axis` of a tensor of rank `ndim`."""
    return vector.reshape(replaced((1,) * ndim, axis, vector.size))


def per_channel(values: Tensor, x: Tensor, axis: int, name: str) -> Tensor:
    """`values` shaped to broadcast along `axis` of `x`. There must be one for each index on it."""
    message = f"{name} has shape {{}}, but axis {axis} of shape {{}} needs {{}} values"
    fix = "give one value for each channel"
    require_equal(
        values.size, x.shape[axis], message, values.shape, x.shape, x.shape[axis], fix=fix
    )
    return along(values, axis, x.ndim)


def full(value: float | Dim, shape: Shape, dtype: DType) -> Tensor:
    return Tensor.apply(Full(value, shape, dtype))


@graph_function
def arange(
    start: float | Size,
    stop: float | Size | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """NumPy's `arange`, whose limits may be symbolic sizes. It is int64, or float32 for floats."""
    given: list[Any] = [0, start, step] if stop is None else [start, stop, step]
    first, last, step = given = [x.item() if isinstance(x, np.generic) else x for x in given]
    if step == 0:
        raise ArgumentError("the step of a range is 0", fix="use another")
    if isinstance(first, int | Size) and isinstance(last, int | Size) and isinstance(step, int):
        count = ceil_div((last - first) * (1 if step > 0 else -1), abs(step))
        plain = stop is None and step == 1 and isinstance(count, Size)
        y, natural = Tensor.apply(Arange(count if plain else larger(count, 0))), INT64
    else:
        limit = np.finfo(FLOAT32).max.item()
        low, high, gap = (number(x, "a range's number", -limit, limit) for x in given)
        count = max(math.ceil((high - low) / gap), 0)
        y, natural = Tensor.apply(Arange(count)).astype("float64"), FLOAT32
    if (first, step) != (0, 1):
        y = y * step + first
    return y.astype(natural if dtype is None else as_dtype(dtype))


@graph_function
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    order, (a, b) = list(range(x.ndim)), (normalize_axis(axis, x.ndim) for axis in (axis1, axis2))
    order[a], order[b] = b, a
    return x.transpose(order)


@graph_function
def flip(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    axes = normalize_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


@graph_function
def roll(x: Tensor, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Tensor:
    """`x` shifted by `shift` along `axis`, wrapping round. With no `axis`, as if flattened."""
    if axis is None:
        return roll(x.reshape((x.size,)), shift, 0).reshape(x.shape)
    shifts, axes = as_dims(shift, "shift"), constant_shape(as_dims(axis, "axis"))
    if len(shifts) not in (1, len(axes)):
        raise ShapeError(
            f"there are {len(shifts)} shifts for {len(axes)} axes", fix="give one each"
        )
    for distance, each in zip(itertools.cycle(shifts), axes):
        size = x.shape[each := normalize_axis(each, x.ndim)]
        x = take_unchecked(x, (arange(size) - distance) % larger(size, 1), each)
    return x


def _above_diagonal(rows: Dim, columns: Dim) -> Tensor:
    """For each element of a matrix, the number of its diagonal."""
    return arange(columns) - arange(rows)[:, None]


def _diagonals_of(x: Tensor) -> Tensor:
    require_at_least(x.ndim, 2, "a tensor of shape {} has no diagonal", x.shape)
    return _above_diagonal(*x.shape[-2:])


@graph_function
def tril(x: Tensor, k: int = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes."""
    return where(_diagonals_of(x) <= k, x, False)


@graph_function
def triu(x: Tensor, k: int = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    return where(_diagonals_of(x) >= k, x, False)


@graph_function
def eye(rows: Dim, columns: Dim | None = None, k: int = 0, dtype: DTypeLike = "float32") -> Tensor:
    sides = as_dims((rows, rows if columns is None else columns), "a size")
    for side in sides:
        require_at_least(side, 0, "a matrix cannot have shape {}", sides)
    return equal(_above_diagonal(*sides), k).astype(dtype)


@graph_function
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """(N, C * factor ** 2, H, W) images as (N, C, H * factor, W * factor)."""
    require_equal(x.ndim, 4, "pixel_shuffle needs (N, C, H, W), got shape {}", x.shape)
    (batch, channels, height, width), side = x.shape, whole_number(factor, "factor", 1)
    fewer, message = channels // side**2, f"{{}} channels are no multiple of {side} squared"
    require_equal(fewer * side**2, channels, message, channels)
    blocks = x.reshape((batch, fewer, side, side, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return blocks.reshape((batch, fewer, height * side, width * side))
