"""Reading, adding and writing at indices. Nothing is changed in place."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import BOOL, INT64, as_dtype
from dragonlite.core.sizes import Dim, Shape, Size, replaced, row_major_strides
from dragonlite.graph.checks import CheckedIndices, graph_function
from dragonlite.graph.indexing import select, selected
from dragonlite.graph.op import is_tensor, normalize_axis
from dragonlite.graph.primitives.elementwise import TensorLike
from dragonlite.graph.primitives.gather import Gather, ScatterAdd, take_unchecked
from dragonlite.graph.primitives.nonzero import TruePlaces
from dragonlite.graph.primitives.views import Pad
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import equal, where
from dragonlite.ops.array import along, arange, concat, full, stack
from dragonlite.ops.settings import whole_number


@graph_function
def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The entries of `x` along `axis`, which the axes of `indices` replace.

    An index that is negative or too large raises `BadIndexError` when the graph runs.
    """
    axis = normalize_axis(axis, x.ndim)
    return take_unchecked(x, CheckedIndices(x.shape[axis]).whole_numbers(indices), axis)


@graph_function
def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Each row along `axis` read at its own indices. `indices` has the rank of `x`."""
    axis = normalize_axis(axis, x.ndim)
    return Gather(axis)(x, CheckedIndices(x.shape[axis]).whole_numbers(indices))


@graph_function
def index_add(x: Tensor, indices: Tensor, values: Tensor, axis: int = 0) -> Tensor:
    """`x` with `values` added to the entries that `take` would read. Repeats add up, in order."""
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    wanted = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    message = "the values have shape {}, but the entries they are added to have {}"
    require_same_shape(values.shape, wanted, message, values.shape, wanted)
    rows = values.reshape(replaced(x.shape, axis, indices.size))
    index = along(CheckedIndices(size).whole_numbers(indices), axis, x.ndim)
    return x + ScatterAdd(axis, size)(rows.astype(INT64) if rows.dtype == BOOL else rows, index)


@graph_function
def segment_sum(values: Tensor, segments: Tensor, count: Dim) -> Tensor:
    """For each of `count` segments, the sum of the rows of `values` that have its number."""
    require_at_least(count, 0, "there cannot be {} segments", count)
    return index_add(
        full(0, (count, *values.shape[segments.ndim :]), values.dtype), segments, values
    )


@graph_function
def put_along_axis(x: Tensor, indices: Tensor, values: TensorLike, axis: int = -1) -> Tensor:
    """`x` with `values` written where `take_along_axis` would read. The last of repeats wins."""
    axis = normalize_axis(axis, x.ndim)
    require_equal(
        indices.ndim, x.ndim, "indices of shape {} do not fit shape {}", indices.shape, x.shape
    )
    shape, size = replaced(x.shape, axis, indices.shape[axis]), x.shape[axis]
    turns = along(arange(shape[axis]) + 1, axis, x.ndim).broadcast_to(shape)
    writers = ScatterAdd(axis, size, overwrite=True)(
        turns, CheckedIndices(size).whole_numbers(indices)
    )
    numbered = concat(
        [full(0, replaced(shape, axis, 1), x.dtype), _as_values(values, x, shape)], axis
    )
    return where(writers > 0, Gather(axis)(numbered, writers), x)


def _as_values(value: TensorLike, x: Tensor, shape: Shape) -> Tensor:
    """`value` in the dtype of `x`, broadcast as NumPy does for an assignment."""
    if isinstance(value, Size):
        return full(value, shape, x.dtype)
    values = value if is_tensor(value) else x.of(as_array(value, x.dtype, "the value"))
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0]
    return values.astype(x.dtype).broadcast_to(shape)


@graph_function
def assign(x: Tensor, index: Any, value: TensorLike) -> Tensor:
    """What `x` would be after NumPy's `x[index] = value`. Write slices with `numpy.s_`."""
    selection = select(x, index)
    if selection.is_view:
        box = selection.box
        values = _as_values(value, x, selected(x, selection).shape).reshape(box.shape)
        padding = Pad(box.starts, selection.shape)
        inside = padding(full(True, box.shape, BOOL))
        return where(inside, padding(values), x.reshape(selection.shape)).reshape(x.shape)
    places = selected(arange(x.size).reshape(x.shape), selection)
    count = places.size
    # For each element, the number from 1 of the last value that goes there, or 0.
    scatter = ScatterAdd(0, x.size, overwrite=True)
    writers = scatter(arange(count) + 1, places.reshape((count,))).reshape(x.shape)
    values = _as_values(value, x, places.shape).reshape((count,))
    numbered = concat([full(0, (1,), x.dtype), values])
    return where(writers > 0, take_unchecked(numbered, writers, 0), x)


@graph_function
def masked_assign(x: Tensor, mask: Tensor, value: TensorLike) -> Tensor:
    """`x`, with `value` where `mask` is true. Both broadcast to `x`, whose dtype stays."""
    return where(mask.broadcast_to(x.shape), _as_values(value, x, x.shape), x)


@graph_function
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements of `x` where `mask`, which broadcasts to `x`, is true."""
    return x[mask.astype(BOOL).broadcast_to(x.shape)]


@graph_function
def nonzero(x: Tensor) -> Tensor:
    """The indices of the elements that are not 0, as int64 (count, x.ndim) in row-major order."""
    places = TruePlaces()(x.astype(BOOL))
    if not x.ndim:
        return places[:, None][:, :0]
    axes = zip(row_major_strides(x.shape), x.shape, strict=True)
    return stack([places // stride % size for stride, size in axes], 1)


@graph_function
def one_hot(
    indices: Tensor,
    depth: int,
    on_value: float = 1,
    off_value: float = 0,
    dtype: DTypeLike = "float32",
) -> Tensor:
    """A new last axis of size `depth`, with `on_value` at each index. One out of range raises."""
    count, wanted = whole_number(depth, "depth", 1), as_dtype(dtype)
    check = CheckedIndices(count, counted="classes", fix="number them from 0, or raise the depth")
    chosen = equal(check.whole_numbers(indices)[..., None], arange(count))
    on, off = (as_array(v, wanted, "a value of one_hot").item() for v in (on_value, off_value))
    return where(chosen, full(on, chosen.shape, wanted), full(off, chosen.shape, wanted))
