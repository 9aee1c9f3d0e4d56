"""Reductions, running sums, softmax and ranking, to ONNX and from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dragonlite import ops
from dragonlite.core.dtypes import FLOAT64, INT64, is_float
from dragonlite.core.memory import Array
from dragonlite.core.sizes import replaced
from dragonlite.graph.op import Op, Spec, normalize_axis
from dragonlite.graph.primitives.arithmetic import mirrored
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.ranking import TopIndices
from dragonlite.graph.primitives.reduce import Max, Prod, Reduce, RunningSum, Sum
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.reader import Node, reads
from dragonlite.onnx.types import wide
from dragonlite.onnx.writer import Writer, rule
from dragonlite.ops.activation import LogSoftmax, Softmax
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.scan import scan


@dataclass(frozen=True)
class Mean(Op):
    """A mean, as one operator for export. Dividing a sum would need arithmetic on shapes."""

    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Spec:
        return Sum(self.axes).infer(x)

    def reference(self, x: Array) -> Array:
        return np.asarray(x.mean(self.axes, keepdims=True))


def _reduced(w: Writer, kind: str, x: OnnxValue, axes: tuple[int, ...]) -> OnnxValue:
    """`x` reduced over two of `axes` at a time, since OpenCV's result for three is wrong."""
    for stop in range(len(axes), 0, -2):
        x = w.add(kind, x, list(axes[max(stop - 2, 0) : stop]))
    return x


@rule(Sum, Max, Prod)
def _reduce(w: Writer, op: Reduce, y: Tensor, x: Tensor) -> OnnxValue:
    if not op.axes:
        return w[x]
    kind = f"Reduce{type(op).__name__}"
    return w.cast(_reduced(w, kind, w.cast(w[x], wide(x.dtype)), op.axes), y.dtype)


@rule(Mean)
def _mean(w: Writer, op: Mean, y: Tensor, x: Tensor) -> OnnxValue:
    if x.ndim == 4 and op.axes == (2, 3):
        return w.add("GlobalAveragePool", w[x])
    return _reduced(w, "ReduceMean", w[x], op.axes)


@rule(Softmax, LogSoftmax)
def _softmax(w: Writer, op: Softmax | LogSoftmax, y: Tensor, x: Tensor) -> OnnxValue:
    return w.add(type(op).__name__, w[x], axis=op.axis)


@rule(TopIndices)
def _top_indices(w: Writer, op: TopIndices, y: Tensor, x: Tensor) -> OnnxValue:
    values = w.cast(w[x], wide(x.dtype))
    if op.last_wins:  # ONNX's TopK gives a tie to the first index
        values = w.flip(values, op.axis)
    inputs = values, w.sizes.size(op.count)
    places = w.several("TopK", inputs, [values.dtype, INT64], axis=op.axis)[1]
    return w.add("Sub", w.sizes.scalar(x.shape[op.axis] - 1), places) if op.last_wins else places


@rule(RunningSum)
def _running_sum(w: Writer, op: RunningSum, y: Tensor, x: Tensor) -> OnnxValue:
    sums = w.add(
        "CumSum", w.cast(w[x], wide(x.dtype)), w.constant(op.axis), reverse=int(op.reverse)
    )
    return w.cast(sums, y.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceLogSumExp": ops.logsumexp,
    "ReduceMax": ops.max,
    "ReduceMean": lambda x, *how: ops.mean(x if is_float(x.dtype) else x.astype(FLOAT64), *how),
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceL1": lambda x, *how: ops.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: ops.sqrt(ops.sum(x * x, *how)),
    "ReduceLogSum": lambda x, *how: ops.log(ops.sum(x, *how)),
    "ReduceSumSquare": lambda x, *how: ops.sum(x * x, *how),
}


@reads(*_REDUCTIONS)
def _read_reduction(
    n: Node,
    x: Tensor,
    axes: Tensor | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = [] if axes is None else n.numbers(axes)
    return _REDUCTIONS[n.kind](
        x, chosen or list(range(0 if noop_with_empty_axes else x.ndim)), bool(keepdims)
    )


@reads("CumSum", "CumProd")
def _read_running(
    n: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    place, adds = normalize_axis(n.number(axis), x.ndim), n.kind == "CumSum"
    x = ops.flip(x, place) if reverse else x
    if exclusive:
        first = full(0 if adds else 1, replaced(x.shape, place, 1), x.dtype)
        x = narrow(ops.concat([first, x], place), place, 0, x.shape[place])
    if adds:
        y = ops.cumsum(x, place)
    else:
        rows = x.swapaxes(0, place)
        loop = scan(lambda row, so_far: [row * so_far], [rows], [full(1, rows.shape[1:], x.dtype)])
        y = loop.after_each_step(0).swapaxes(0, place)
    return ops.flip(y, place) if reverse else y


def _first_best(x: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    return ops.equal(along(arange(x.shape[axis]), axis, x.ndim), ops.argmax(x, axis, True))


@reads("Softmax", "LogSoftmax", "Hardmax")
def _read_softmax(n: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    function = {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax}.get(n.kind, _first_best)
    if n.version >= 13:
        return function(x, -1 if axis is None else axis)
    # Until then, all the axes from `axis` on counted as one.
    return function(ops.flatten(x, 1 if axis is None else axis), -1).reshape(x.shape)


@reads("ArgMax", "ArgMin")
def _read_best_index(
    n: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    _, index = ops.top_k(x if n.kind == "ArgMax" else mirrored(x), 1, axis, bool(select_last_index))
    return index if keepdims else ops.squeeze(index, axis)


@reads("TopK")
def _read_top_k(
    n: Node, x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    axis, count = normalize_axis(axis, x.ndim), n.dims(k)[0]
    if count == 0:
        index = full(0, replaced(x.shape, axis, 0), INT64)
    else:
        index = TopIndices(axis, count, False)(x if largest else mirrored(x))
    return [Gather(axis)(x, index), index]
