"""The ONNX rules for operators that become a Loop: over time, or over regions."""

from __future__ import annotations

import math

from dragonlite.core.dtypes import BOOL, INT32, INT64
from dragonlite.graph.op import Op
from dragonlite.graph.primitives.bins import BinMaxIndex, BinSum
from dragonlite.graph.primitives.scan import Scan
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.lowering import lowered
from dragonlite.onnx.writer import Writer, Written, rule

_Step = tuple[list[OnnxValue], list[OnnxValue]]


@rule(Scan)
def _scan(w: Writer, op: Scan, y: Tensor, *inputs: Tensor) -> dict[int, OnnxValue]:
    count, used, results = inputs[0].shape[0], list(w.items[y]), op.next_states + op.recorded
    given = {cut: w[x] for cut, x in zip(op.cuts, inputs, strict=True)}
    leaves = {cut: Tensor.leaf(cut.shape, cut.dtype) for cut in op.cuts}
    roots = lowered([*op.next_states, *(results[index] for index in used)], leaves)

    def step(turn: OnnxValue, *states: OnnxValue) -> _Step:
        time = w.add("Sub", w.sizes.scalar(count - 1), turn) if op.reverse else turn
        outside = dict(w.written)
        values = given | dict(zip(op.states, states, strict=True))
        values |= {x: w.add("Gather", given[x], time, axis=0) for x in op.steps}
        w.written.update({leaves[cut]: Written(value) for cut, value in values.items()})
        found, w.written = w.write(roots), outside
        return found[: len(states)], found[len(states) :]

    stacks = w.loop(w.sizes.size(count), [given[x] for x in op.states], step)
    items = {}
    for index, stack in zip(used, stacks, strict=True):
        stack = w.reshape(stack, (count, *results[index].shape))  # no turn leaves no shape
        if index < len(op.states):
            stack = w.add("Concat", w.add("Unsqueeze", given[op.states[index]], [0]), stack, axis=0)
        items[index] = w.add("Slice", stack, [-1], [-(2**63)], [0], [-1]) if op.reverse else stack
    return items


@rule(BinSum)
def _bin_sum(w: Writer, op: Op, y: Tensor, x: Tensor, images: Tensor, *bins: Tensor) -> OnnxValue:
    planes, numbers, down, across = (w[t] for t in (x, images, *bins[2:]))
    across = w.add("Transpose", across, perm=(0, 2, 1))

    def step(region: OnnxValue) -> _Step:
        image = w.add("Gather", planes, w.add("Gather", numbers, region))
        rows = w.add("MatMul", w.add("Gather", down, region), image)
        return [], [w.add("MatMul", rows, w.add("Gather", across, region))]

    return w.reshape(w.loop(w.sizes.size(y.shape[0]), [], step)[0], y.shape)


def _covered(w: Writer, extents: OnnxValue, size: OnnxValue) -> tuple[OnnxValue, OnnxValue]:
    """The pixels that any of these bins covers, at least one; and a mask of each bin's own."""
    starts, stops = (w.add("Gather", extents, [side], axis=1) for side in (0, 1))
    first = w.add("Min", w.add("ReduceMin", starts, keepdims=0), w.add("Sub", size, 1))
    stop = w.add("Max", w.add("ReduceMax", stops, keepdims=0), w.add("Add", first, 1))
    pixels = w.add("Range", first, stop, 1)
    inside = w.test("LessOrEqual", starts, pixels), w.test("Less", pixels, stops)
    return pixels, w.add("And", *inside, dtype=BOOL)


@rule(BinMaxIndex)
def _bin_max_index(w: Writer, op: Op, y: Tensor, x: Tensor, *regions: Tensor) -> OnnxValue:
    planes, whole = w[x], [w[t] for t in regions]
    height, width = map(w.sizes.scalar, x.shape[2:])

    def step(region: OnnxValue) -> _Step:
        image, rows, columns = (w.add("Gather", t, region) for t in whole)
        (ys, in_row), (xs, in_column) = _covered(w, rows, height), _covered(w, columns, width)
        box = w.add(
            "Gather", w.add("Gather", w.add("Gather", planes, image), ys, axis=1), xs, axis=2
        )
        # The best of each row within each column of bins, and then the best of those rows.
        lines = w.where(in_column, w.add("Unsqueeze", box, [2]), -math.inf)
        across = w.add("ArgMax", lines, dtype=INT64, axis=3, keepdims=0)
        best = w.add("Unsqueeze", w.add("ReduceMax", lines, [3], keepdims=0), [1])
        cells = w.where(w.add("Unsqueeze", in_row, [2]), best, -math.inf)
        down = w.add("ArgMax", cells, dtype=INT64, axis=2, keepdims=0)
        column = w.add("Gather", xs, w.add("GatherElements", across, down, axis=1))
        row = w.add("Add", w.add("Mul", image, height), w.add("Gather", ys, down))
        found = w.test("Less", -math.inf, w.add("ReduceMax", cells, [2], keepdims=0))
        return [], [w.where(found, w.add("Add", w.add("Mul", row, width), column), -1)]

    return w.cast(w.reshape(w.loop(w.sizes.size(y.shape[0]), [], step)[0], y.shape), INT32)
