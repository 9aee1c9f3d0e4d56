"""What kernels take for granted, since the functions in `ops` see to it, and a file must prove.

A primitive's shape rule checks only what a caller of those functions can get wrong.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dragonlite.core.dtypes import INT32, INT64, INTEGERS, UINT32, kind_of
from dragonlite.core.sizes import Dim, Shape, Size, product, smaller
from dragonlite.errors import FormatError
from dragonlite.graph.multiple import Bundle, Item
from dragonlite.graph.op import Composite, Op
from dragonlite.graph.primitives import bins as roi
from dragonlite.graph.primitives import convolution
from dragonlite.graph.primitives import pooling as pool
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import Bitwise, Compare, Elementwise
from dragonlite.graph.primitives.gather import Indexed
from dragonlite.graph.primitives.matmul import BatchMatMul, MatMul
from dragonlite.graph.primitives.random import RandomUniform
from dragonlite.graph.primitives.ranking import TopIndices
from dragonlite.graph.primitives.reduce import Reduce, Sum
from dragonlite.graph.primitives.scan import Scan
from dragonlite.graph.primitives.views import Full, Pad, Slice
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.requirements import (
    collect_requirements,
    require_at_least,
    require_equal,
    require_same_shape,
    restate,
)
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors
from dragonlite.ops.arithmetic import clip
from dragonlite.ops.ctc import CheckedLabels
from dragonlite.ops.norm import ChannelEnergy
from dragonlite.ops.proposals import Propose

# Below these, no kernel's index arithmetic can overflow.
_MOST_AXES = 32
_MOST_ELEMENTS = 2**48
_LONGEST_WINDOW = 2**31
# Its expansion has a node for each.
_MOST_NEIGHBOURS = 2**12

_MISFIT = "the saved graph needs shape {} where there is {}"


def applied(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    """The node, whose requirements are all that its kernels need."""
    with collect_requirements() as requirements:
        _check(op, inputs)
        if isinstance(op, roi.BinPass):
            inputs = _with_bins_in_range(op, *inputs)
        node = Tensor.apply(op, *inputs)
        for spec in node.spec.items if isinstance(node.spec, Bundle) else [node]:
            check_shape(spec.shape)
        if isinstance(op, Composite):  # the compiler will not look at the expansion's requirements
            expanded, given = op.expand(*inputs), set(inputs)
            _require(expanded.dtype == node.dtype, "its dtypes differ")
            _fit(node.shape, expanded.shape)
            for part in ancestors([expanded], given):
                if part not in given and part.op is not None:
                    restate(applied(part.op, part.inputs).requirements)
    node.requirements += tuple(requirements)
    return node


def check_shape(shape: Shape) -> None:
    fixed = math.prod(max(dim, 1) for dim in shape[:_MOST_AXES] if isinstance(dim, int))
    _require(len(shape) <= _MOST_AXES and fixed <= _MOST_ELEMENTS, "a shape is too large")
    for dim in shape:
        require_at_least(dim, 0, "shape {} has a negative size", shape)


def _check(op: Op, inputs: Sequence[Tensor]) -> None:
    kind: type = type(op)
    count = _input_count(kind)
    counted = bool(inputs) if count is None else len(inputs) == count
    _require(counted, f"it cannot take {len(inputs)} inputs")
    bundles = [isinstance(x.spec, Bundle) for x in inputs]
    _require(bundles == [isinstance(op, Item)] * len(inputs), "it takes another kind of input")
    for kind, condition in _CONDITIONS:
        if isinstance(op, kind):
            condition(op, *inputs)


@functools.cache
def _input_count(kind: Any) -> int | None:
    """None if it takes any number."""
    _, *inputs = inspect.signature(kind.reference).parameters.values()
    return None if any(x.kind is x.VAR_POSITIONAL for x in inputs) else len(inputs)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise FormatError(problem)


def _fit(wanted: Shape, shape: Shape) -> None:
    require_same_shape(wanted, shape, _MISFIT, wanted, shape)


def _alike(*inputs: Tensor, kinds: str = "biuf") -> None:
    same = all(x.dtype == inputs[0].dtype and x.dtype.kind in kinds for x in inputs)
    _require(same, f"it cannot take dtypes {[x.dtype.name for x in inputs]}")


def _has_axis(axis: int, x: Tensor) -> None:
    _require(0 <= axis < x.ndim, f"shape {x.shape} has no axis {axis}")


def _elementwise(op: Elementwise, *inputs: Tensor) -> None:
    _alike(*inputs[: op.conditions], kinds="b")
    _alike(*inputs[op.conditions :], kinds="f" if op.floating else "iuf" if op.counting else "biuf")


def _compare(op: Compare, *inputs: Tensor) -> None:
    known = op.relation in ("less", "less_equal", "equal", "not_equal")
    _require(known, f"{op.relation!r} is not a relation")


def _bitwise(op: Bitwise, *inputs: Tensor) -> None:
    _require(op.operation in ("and", "or", "xor"), f"{op.operation!r} is not an operation")


def _full(op: Full) -> None:
    if kind_of(op.dtype) in INTEGERS and not isinstance(op.value, Size):
        limits = np.iinfo(op.dtype)
        _require(limits.min <= op.value <= limits.max, f"{op.dtype} cannot hold {op.value}")


def _slice(op: Slice, x: Tensor) -> None:
    _require(len(op.starts) == len(op.shape) == x.ndim, "its ranks differ")


def _pad(op: Pad, x: Tensor) -> None:
    _require(len(op.starts) == len(op.shape) == x.ndim, "its ranks differ")
    Slice(op.starts, x.shape).infer(Tensor.leaf(op.shape, x.dtype))


def _concat(op: Concat, *parts: Tensor) -> None:
    _alike(*parts)
    _has_axis(op.axis, parts[0])


def _indexed(op: Indexed, x: Tensor, index: Tensor) -> None:
    _has_axis(op.axis, x)
    _require(index.dtype == INT64, "its indices are not int64")


def _reduce(op: Reduce, x: Tensor) -> None:
    _alike(x, kinds="iuf" if isinstance(op, Sum) else "biuf")
    _require(bool(op.axes) and list(op.axes) == sorted(set(op.axes)), f"its axes are {op.axes}")
    for axis in op.axes:
        _has_axis(axis, x)


def _top_indices(op: TopIndices, x: Tensor) -> None:
    _has_axis(op.axis, x)
    _require(op.count > 0, "it takes no element")
    size = x.shape[op.axis]
    require_at_least(size, op.count, "cannot take the top {} of {} elements", op.count, size)


def _batch_matmul(op: BatchMatMul, a: Tensor, b: Tensor) -> None:
    _alike(a, b, kinds="iuf")
    _require(a.ndim == b.ndim == 3, "its factors need 3 axes")
    _fit((a.shape[0], a.shape[2], b.shape[2]), b.shape)


def _channel_energy(op: ChannelEnergy, x: Tensor) -> None:
    _has_axis(1, x)
    _require(0 < op.size < _MOST_NEIGHBOURS, f"it cannot sum {op.size} channels")


def _window(window: Window, inputs: Sequence[Tensor], *sizes: Shape) -> None:
    lengths = {len(x) for x in (window.stride, window.pad, window.dilation, *sizes)}
    lengths |= {x.ndim - 2 for x in inputs}
    _require(window.rank > 0 and lengths == {window.rank}, "its ranks differ")
    message = "the saved graph has a window with {} where it needs at least {}"
    for least, dims in ((1, window.kernel + window.stride + window.dilation), (0, window.pad)):
        for dim in dims:
            require_at_least(dim, least, message, dim, least)
            _require(isinstance(dim, Size) or dim < _LONGEST_WINDOW, "its window is too large")


def _convolution(op: convolution.ConvPass, a: Tensor, b: Tensor) -> None:
    """Whichever two it takes, the images, filters and results must be those of one convolution."""
    window, groups = op.window, op.groups
    _alike(a, b, kinds="f")
    _window(window, [a, b], *([op.size] if isinstance(op, convolution.ConvDataGrad) else []))
    _require(groups > 0 and window.rank > 1, "it has no groups, or too few axes")
    found = op.infer(a, b).shape
    x, w, y = a.shape, b.shape, found
    if isinstance(op, convolution.ConvDataGrad):
        x, y = found, a.shape
    elif isinstance(op, convolution.ConvFilterGrad):
        w, y = found, b.shape
    fixed = all(isinstance(dim, int) for dim in w + window.stride + window.pad)
    _require(fixed and 0 not in w and w[2:] == window.kernel, f"its filters have shape {w}")
    _require(w[0] // groups * groups == w[0], f"its filters are not in {groups} groups")
    images, filters = Tensor.leaf(x, a.dtype), Tensor.leaf(w, a.dtype)
    _fit(convolution.Conv(window, groups).infer(images, filters).shape, y)


def _pooling(op: pool.PoolPass, x: Tensor, *others: Tensor) -> None:
    window = op.window
    _alike(x, kinds="f")
    _window(window, [x, *others], op.size, op.out)
    _require(set(window.dilation) == {1}, "it is dilated")
    _fit(op.out if isinstance(op, pool.MaxPoolGrad | pool.AvgPoolGrad) else op.size, x.shape[2:])
    for other in others:
        _fit(x.shape[:2] + op.out, other.shape)
        wanted = x.dtype if isinstance(op, pool.SampledPoolIndex) else INT32
        _require(other.dtype == wanted, f"its second input is not {wanted}")
    message = "pooling windows of size {} do not fit in images of size {}"
    for axis, (size, out) in enumerate(zip(op.size, op.out, strict=True)):
        last = (out - 1) * window.stride[axis] - window.pad[axis]
        for slack in (size, out, size - last, window.kernel[axis] - window.pad[axis]):
            require_at_least(slack, 1, message, window.kernel, op.size)


def _bins(op: roi.BinPass, x: Tensor, images: Tensor, *bins: Tensor) -> None:
    extents, weights = bins[:2], bins[2:]
    shape = op.shape if isinstance(op, roi.BinSumGrad) else x.shape
    _require([len(shape), images.ndim] == [4, 1], "its ranks differ")
    _require(all(part.ndim == 3 for part in bins), "its ranks differ")
    _require(all(part.dtype == INT64 for part in (images, *extents)), "its bins are not int64")
    _alike(x, *weights, kinds="f")
    count = images.shape[0]
    for extent in extents:
        _fit((count, extent.shape[1], 2), extent.shape)
    for weight, extent, size in zip(weights, extents, shape[2:], strict=False):
        _fit((count, extent.shape[1], size), weight.shape)
    if isinstance(op, roi.BinSumGrad):
        _fit((count, shape[1], *(extent.shape[1] for extent in extents)), x.shape)
    pixels = product((shape[0], *shape[2:]))
    require_at_least(pixels, smaller(count, 1), "images of shape {} hold no region", shape)


def _with_bins_in_range(
    op: roi.BinPass, x: Tensor, images: Tensor, rows: Tensor, columns: Tensor, *weights: Tensor
) -> list[Tensor]:
    """These kernels alone trust the values of their indices, which no shape can vouch for."""
    batch, _, height, width = op.shape if isinstance(op, roi.BinSumGrad) else x.shape
    limits: list[tuple[Tensor, Dim]] = [(images, batch - 1), (rows, height), (columns, width)]
    return [x, *(clip(indices, 0, most) for indices, most in limits), *weights]


def _scan(op: Scan, *inputs: Tensor) -> None:
    _require(bool(op.steps and op.states) and len(inputs) == len(op.cuts), "its inputs are missing")
    for index, (cut, x) in enumerate(zip(op.cuts, inputs, strict=True)):
        is_sequence = index < len(op.steps)
        _alike(cut, x)
        require_equal(x.ndim, cut.ndim + is_sequence, _MISFIT, cut.shape, x.shape)
        _fit(cut.shape, x.shape[is_sequence:])
    for state, following in zip(op.states, op.next_states, strict=True):
        _alike(state, following)
        _fit(state.shape, following.shape)


def _item(op: Item, bundle: Tensor) -> None:
    assert isinstance(bundle.spec, Bundle)
    _require(0 <= op.index < len(bundle.spec.items), f"there is no result {op.index}")


def _propose(op: Propose, *inputs: Tensor) -> None:
    grids = op.proposals.grids
    paired = all(len(size) == 2 for grid in grids for size in grid.sizes)
    _require(bool(grids) and paired and len(inputs) >= 3, "its anchors or inputs are missing")


_CONDITIONS: list[tuple[type[Op], Callable[..., None]]] = [
    (Elementwise, _elementwise),
    (Compare, _compare),
    (Bitwise, _bitwise),
    (RandomUniform, lambda op, key, *_: _require(key.dtype == UINT32, "its key is not uint32")),
    (CheckedLabels, lambda op, x: _require(op.ignored is not None, "it has no blank")),
    (Full, _full),
    (Slice, _slice),
    (Pad, _pad),
    (Concat, _concat),
    (Indexed, _indexed),
    (Reduce, _reduce),
    (TopIndices, _top_indices),
    (MatMul, lambda op, a, b: _alike(a, b, kinds="iuf")),
    (BatchMatMul, _batch_matmul),
    (ChannelEnergy, _channel_energy),
    (convolution.ConvPass, _convolution),
    (pool.PoolPass, _pooling),
    (roi.BinPass, _bins),
    (Scan, _scan),
    (Item, _item),
    (Propose, _propose),
]
