"""Reading, adding and writing at indices."""

from __future__ import annotations

from dragonlite.graph.checks import CheckedIndices, with_requirements
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.gather import Gather, ScatterAdd, take_unchecked
from dragonlite.graph.op import BOOL, INT64, normalize_axis
from dragonlite.graph.requirements import require_same_shape
from dragonlite.graph.sizes import replaced
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along


@deferrable
def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The entries of `x` along `axis`, which the axes of `indices` replace.

    An index that is negative or too large raises `BadIndexError` when the graph runs.
    """
    axis = normalize_axis(axis, x.ndim)
    return take_unchecked(x, CheckedIndices(x.shape[axis]).whole_numbers(indices), axis)


@deferrable
def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Each row along `axis` read at its own indices. `indices` has the rank of `x`."""
    axis = normalize_axis(axis, x.ndim)
    return Gather(axis)(x, CheckedIndices(x.shape[axis]).whole_numbers(indices))


@deferrable
@with_requirements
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
