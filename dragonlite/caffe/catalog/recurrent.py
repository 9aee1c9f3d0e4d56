"""RNN and LSTM over (steps, streams, ...) blobs. Where `cont` is 0, a stream starts afresh."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.core.sizes import product
from dragonlite.graph.requirements import require_at_least, require_equal, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.recurrent import lstm_step
from dragonlite.ops.scan import scan


def _projected(ctx: LayerContext, x: Tensor, axis: int, width: int, bias: bool) -> Tensor:
    """`x` from `axis` on, times a new weight matrix with `width` rows, plus any bias."""
    p = ctx.proto.recurrent_param
    weight = ctx.add_blob((width, product(x.shape[axis:])), p.weight_filler)
    y = x.reshape((product(x.shape[:axis]), weight.shape[1])) @ weight.T
    if bias:
        y = y + ctx.add_blob((width,), p.bias_filler)
    return y.reshape((*x.shape[:axis], width))


def _recur(
    ctx: LayerContext,
    bottoms: Sequence[Tensor],
    gates: int,
    states: int,
    cell: Callable[..., Sequence[Tensor]],
) -> list[Tensor]:
    """A recurrent layer's tops: the hidden state at every step, then any exposed final states.

    `cell(sums, cont, *other states)` gives the next states.
    """
    p = ctx.proto.recurrent_param
    x, cont, *rest = bottoms
    exposed = states * p.expose_hidden
    if not p.num_output:
        raise ctx.error("it has no outputs", "recurrent_param", "set num_output")
    if len(rest) - exposed not in (0, 1) or ctx.top_count != 1 + exposed:
        fix = f"give it x, cont, maybe a static input, and {exposed} states; and {1 + exposed} tops"
        raise ctx.error(f"it has {len(bottoms)} bottoms and {ctx.top_count} tops", "bottom", fix)
    message = (
        "its first two bottoms must be (steps, streams, ...) and (steps, streams), not {} and {}"
    )
    require_at_least(x.ndim, 2, message, x.shape, cont.shape)
    steps, streams = require_same_shape(x.shape[:2], cont.shape, message, x.shape, cont.shape)

    sums = _projected(ctx, x, 2, gates * p.num_output, bias=True)
    if len(rest) > exposed:
        static = rest.pop(0)
        message = "its static input has shape {}, but there are {} streams"
        require_equal((*static.shape, 0)[0], streams, message, static.shape, streams)
        sums = sums + _projected(ctx, static, 1, gates * p.num_output, bias=False)
    weight = ctx.add_blob((gates * p.num_output, p.num_output), p.weight_filler).T

    shape = (1, streams, p.num_output)
    for state in rest:
        message = "an initial state has shape {}, but should have {}"
        require_same_shape(state.shape, shape, message, state.shape, shape)
    initial = rest if exposed else [ctx.carried(shape) for _ in range(states)]

    def step(sums: Tensor, cont: Tensor, hidden: Tensor, *others: Tensor) -> Sequence[Tensor]:
        return cell((hidden * cont) @ weight + sums, cont, *others)

    marks = ops.stop_gradient(cont).reshape((steps, streams, 1))
    scanned = scan(step, [sums, marks], [state.reshape(shape[1:]) for state in initial])
    final = [scanned.final(index).reshape(shape) for index in range(states)]
    if not exposed:
        for state, value in zip(initial, final, strict=True):
            ctx.update(state, value)
    return [scanned.after_each_step(0), *final[:exposed]]


def _lstm_cell(sums: Tensor, cont: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    return lstm_step(sums, cell * cont, "ifog")


@layer("LSTM", bottoms=(2, 5), tops=(1, 3), constants=[1], recurrent=True)
def lstm(ctx: LayerContext, *bottoms: Tensor) -> list[Tensor]:
    return _recur(ctx, bottoms, gates=4, states=2, cell=_lstm_cell)


@layer("RNN", bottoms=(2, 4), tops=(1, 2), constants=[1], recurrent=True)
def rnn(ctx: LayerContext, *bottoms: Tensor) -> list[Tensor]:
    hidden, *final = _recur(ctx, bottoms, gates=1, states=1, cell=lambda sums, _: [ops.tanh(sums)])
    width = ctx.proto.recurrent_param.num_output
    return [ops.tanh(_projected(ctx, hidden, 2, width, bias=True)), *final]


@layer("LSTMUnit", bottoms=3, tops=2, constants=[2], recurrent=True)
def lstm_unit(ctx: LayerContext, cell: Tensor, sums: Tensor, cont: Tensor) -> list[Tensor]:
    message = "its bottoms must be (1, n, d), (1, n, 4 d) and (1, n), not {}, {} and {}"
    shapes = cell.shape, sums.shape, cont.shape
    require_equal(cell.ndim, 3, message, *shapes)
    _, streams, width = cell.shape
    expected = (1, streams, width), (1, streams, 4 * width), (1, streams)
    for shape, wanted in zip(shapes, expected, strict=True):
        require_same_shape(shape, wanted, message, *shapes)
    hidden, cell = _lstm_cell(sums, ops.stop_gradient(cont).reshape((1, streams, 1)), cell)
    return [cell, hidden]
