"""CTPN (tianzhi0549/CTPN), which finds text with an LSTM along each row of an image."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_positive, require_shape
from dragonlite.core.sizes import product
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full
from dragonlite.ops.recurrent import lstm_step
from dragonlite.ops.scan import scan


@layer("Transpose", bottoms=1, tops=1)
def transpose(ctx: LayerContext, x: Tensor) -> Tensor:
    if sorted(order := list(ctx.proto.transpose_param.dim)) != list(range(x.ndim)):
        message = f"dim {order} does not fit a bottom with {x.ndim} axes"
        raise ctx.error(message, "transpose_param.dim", "name each axis once, from 0")
    return x.transpose(order)


@layer("Reverse", bottoms=1, tops=1)
def reverse(ctx: LayerContext, x: Tensor) -> Tensor:
    axis = normalize_axis(ctx.proto.reverse_param.axis, x.ndim)
    return x[(slice(None),) * axis + (slice(None, None, -1),)]


@layer("Lstm", bottoms=(1, 2), tops=1, constants=[1], recurrent=True)
def lstm(ctx: LayerContext, x: Tensor, cont: Tensor | None = None) -> Tensor:
    """An LSTM over (steps, streams, ...). Without `cont`, each pass starts its sequences afresh."""
    p = ctx.proto.lstm_param
    require_positive(ctx, "lstm_param", "num_output")
    if p.clipping_threshold > 0 and ctx.training:
        message = "CTPN's clipping of the gates' gradients is not supported"
        raise ctx.error(message, "lstm_param.clipping_threshold", "use the solver's clip_gradients")
    require_at_least(
        x.ndim, 2, "its bottom has shape {}", x.shape, fix="give (steps, streams, ...)"
    )
    (steps, streams), inputs, width = x.shape[:2], product(x.shape[2:]), p.num_output
    weight, recurrent = (
        ctx.add_blob((4 * width, size), p.weight_filler) for size in (inputs, width)
    )
    sums = x.reshape((steps * streams, inputs)) @ weight.T + ctx.add_blob(
        (4 * width,), p.bias_filler
    )
    sums, shape = sums.reshape((steps, streams, 4 * width)), (streams, width)
    if cont is None:

        def plain(sums: Tensor, hidden: Tensor, cell: Tensor) -> Sequence[Tensor]:
            return lstm_step(hidden @ recurrent.T + sums, cell, "ifog")

        return scan(plain, [sums], [full(0, shape, x.dtype)] * 2).after_each_step(0)

    def step(sums: Tensor, goes_on: Tensor, hidden: Tensor, cell: Tensor) -> Sequence[Tensor]:
        return lstm_step((hidden * goes_on) @ recurrent.T + sums, cell * goes_on, "ifog")

    marks = require_shape(
        cont, (steps, streams, 1), "the indicators", "give one for each step and stream"
    )
    states = [ctx.carried(shape) for _ in range(2)]
    scanned = scan(step, [sums, ops.not_equal(marks, 0).astype(x.dtype)], states)
    for index, state in enumerate(states):
        ctx.update(state, scanned.final(index))
    return scanned.after_each_step(0)
