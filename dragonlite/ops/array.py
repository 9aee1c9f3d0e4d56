"""Joining, cutting and numbering."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dragonlite.errors import ShapeError
from dragonlite.graph.checks import graph_function, with_requirements
from dragonlite.graph.deferred import deferrable
from dragonlite.graph.elementwise import common_dtype
from dragonlite.graph.memory import Array
from dragonlite.graph.op import DType, Gradients, Op, Spec, normalize_axis
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.sizes import Dim, Shape, product, replaced
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.views import Arange, Full, Slice
from dragonlite.ops.window import per_axis


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *parts: Tensor) -> Spec:
        message = f"shapes {{}} and {{}} may differ only on axis {self.axis}, which is joined"
        first = parts[0].shape
        shape, fix = replaced(first, self.axis, 0), "join them on the axis where they differ"
        for part in parts[1:]:
            require_equal(part.ndim, len(first), message, first, part.shape, fix=fix)
            others = replaced(part.shape, self.axis, 0)
            shape = require_same_shape(shape, others, message, first, part.shape, fix=fix)
        length = sum(part.shape[self.axis] for part in parts)
        return Spec(replaced(shape, self.axis, length), parts[0].dtype)

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def starts(self, parts: Sequence[Tensor]) -> list[Dim]:
        starts: list[Dim] = [0]
        for part in parts[:-1]:
            starts.append(starts[-1] + part.shape[self.axis])
        return starts

    def grad(self, dy: Tensor, y: Tensor, *parts: Tensor) -> Gradients:
        return [
            narrow(dy, self.axis, start, part.shape[self.axis])
            for start, part in zip(self.starts(parts), parts, strict=True)
        ]


@deferrable
def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    if not parts:
        raise ShapeError("concat needs at least one tensor")
    axis, dtype = normalize_axis(axis, parts[0].ndim), common_dtype(parts, floating=False)
    return parts[0] if len(parts) == 1 else Concat(axis)(*(part.astype(dtype) for part in parts))


@deferrable
def flatten(x: Tensor, axis: int = 1, end_axis: int = -1) -> Tensor:
    """Merge the axes from `axis` to `end_axis`, both included."""
    first, last = normalize_axis(axis, x.ndim), normalize_axis(end_axis, x.ndim)
    if first > last:
        raise ShapeError(f"axis {axis} comes after end_axis {end_axis}", fix="swap them")
    return x.reshape((*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def split(x: Tensor, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut along `axis`: into so many equal parts, or before each of a list of places."""
    if not isinstance(sections, Sequence):
        if sections < 1:
            raise ShapeError(f"cannot split into {sections} parts", fix="ask for 1 or more")
        return [_equal_part(x, axis, part, sections) for part in range(sections)]
    starts = [0, *map(operator.index, sections)]
    if starts != sorted(starts):
        raise ShapeError(f"cannot split at {list(sections)}", fix="give rising places, from 0 up")
    bounds = zip(starts, [*starts[1:], None], strict=True)
    return [_part(x, axis, start, stop, starts[-1]) for start, stop in bounds]


@deferrable
@with_requirements
def _equal_part(x: Tensor, axis: int, part: int, parts: int) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    each = x.shape[axis] // parts
    message = f"axis {axis} of shape {{}} cannot be cut into {parts} equal parts"
    fix = "use a number of parts that divides it, or say where to cut"
    require_equal(each * parts, x.shape[axis], message, x.shape, fix=fix)
    return narrow(x, axis, part * each, each)


@deferrable
@with_requirements
def _part(x: Tensor, axis: int, start: int, stop: int | None, last: int) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    message = f"axis {axis} of shape {{}} ends before the cut at {last}"
    require_at_least(x.shape[axis], last, message, x.shape, fix="cut earlier, or on another axis")
    return narrow(x, axis, start, (x.shape[axis] if stop is None else stop) - start)


@deferrable
def tile(x: Tensor, repeats: int | Sequence[int]) -> Tensor:
    """Copies of `x` side by side, as in NumPy: `repeats` counts them along the last axes."""
    counts = tuple(map(operator.index, repeats if isinstance(repeats, Sequence) else [repeats]))
    if any(count < 0 for count in counts):
        raise ShapeError(f"cannot tile {counts} times", fix="give counts of 0 or more")
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    axes = list(zip((1,) * (x.ndim - len(counts)) + counts, shape, strict=True))
    spaced = x.reshape([size for dim in shape for size in (1, dim)])
    copies = spaced.broadcast_to([size for pair in axes for size in pair])
    return copies.reshape([count * dim for count, dim in axes])


@graph_function
def channel_shuffle(x: Tensor, group: int, axis: int = 1) -> Tensor:
    """The channels dealt out anew: first the first of each of `group` groups, then the second."""
    axis, (groups,) = normalize_axis(axis, x.ndim), per_axis(group, 1, "group", 1)
    each = x.shape[axis] // groups
    message = f"{{}} channels cannot be split into {groups} groups"
    fix = "use a number of groups that divides them"
    require_equal(each * groups, x.shape[axis], message, x.shape[axis], fix=fix)
    grid = x.reshape((*x.shape[:axis], groups, each, *x.shape[axis + 1 :]))
    swapped = (*range(axis), axis + 1, axis, *range(axis + 2, grid.ndim))
    return grid.transpose(swapped).reshape(x.shape)


def narrow(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    return Slice(replaced((0,) * x.ndim, axis, start), replaced(x.shape, axis, count))(x)


def element(vector: Tensor, index: int) -> Tensor:
    return narrow(vector, 0, index, 1).reshape(())


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """`vector` shaped to broadcast along `axis` of a tensor of rank `ndim`."""
    return vector.reshape(replaced((1,) * ndim, axis, vector.size))


def full(value: float | Dim, shape: Shape, dtype: DType) -> Tensor:
    return Tensor.apply(Full(value, shape, dtype))


def arange(count: Dim) -> Tensor:
    return Tensor.apply(Arange(count))
