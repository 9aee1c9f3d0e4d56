"""ONNX's RNN, GRU and LSTM. Ours are exported as the loops that they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dragonlite import ops
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.recurrent import live_steps, while_live
from dragonlite.onnx.reader import Node, reads
from dragonlite.ops.array import full
from dragonlite.ops.recurrent import gates_of
from dragonlite.ops.scan import scan
from dragonlite.ops.settings import one_of

#: Each activation, with the defaults of as many of alpha and beta as it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "leakyrelu": (ops.relu, (0.01,)),
    "elu": (ops.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_Activation = Callable[[Tensor], Tensor]


def _activation(name: str, supplies: Sequence[Iterator[float]]) -> _Activation:
    function, defaults = _ACTIVATIONS[one_of(name.lower(), "activation", tuple(_ACTIVATIONS))]
    settings = list(map(next, supplies, defaults))
    return lambda x: function(x, *settings)


@dataclass
class _Cell:
    """One direction of an RNN, a GRU or an LSTM.

    Each step method takes the input's projection, `sums`, and the states; it gives the next states.
    """

    recurrent: Tensor
    hidden_bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[_Activation]
    clip: float | None
    input_forget: int
    linear_before_reset: int

    def _activated(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](
            x if self.clip is None else ops.clip(x, -self.clip, self.clip)
        )

    def rnn(self, sums: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self._activated(0, hidden @ self.recurrent + sums)]

    def gru(self, sums: Tensor, hidden: Tensor) -> list[Tensor]:
        new = gates_of(sums, "zrh")
        old = gates_of(hidden @ self.recurrent + self.hidden_bias, "zrh")
        keep, reset = (self._activated(0, new[gate] + old[gate]) for gate in "zr")
        last = 2 * hidden.shape[1]
        recalled = (
            reset * old["h"]
            if self.linear_before_reset
            else (reset * hidden) @ self.recurrent[:, last:] + self.hidden_bias[last:]
        )
        candidate = self._activated(1, new["h"] + recalled)
        return [candidate + keep * (hidden - candidate)]

    def lstm(self, sums: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        gates = gates_of(hidden @ self.recurrent + sums, "iofc")

        def gate(name: str, cell: Tensor) -> Tensor:
            seen = (
                gates[name]
                if self.peepholes is None
                else gates[name] + gates_of(self.peepholes[None], "iof")[name] * cell
            )
            return self._activated(0, seen)

        taken = gate("i", cell)
        kept = 1 - taken if self.input_forget else gate("f", cell)
        cell = kept * cell + taken * self._activated(1, gates["c"])
        return [gate("o", cell) * self.activations[2](cell), cell]


@reads(*_USUAL)
def _read_recurrent(
    n: Node,
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    x, usual = x.swapaxes(0, 1) if layout else x, _USUAL[n.kind]
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    supplies = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, supplies) for name in activations or usual * 2]
    zeros = full(0, (len(backwards), x.shape[1], recurrent.shape[2]), x.dtype)
    starts = [
        zeros if y is None else (y.swapaxes(0, 1) if layout else y).broadcast_to(zeros.shape)
        for y in (hidden, cell)[: 1 + (n.kind == "LSTM")]
    ]
    live = None if lengths is None else live_steps(x, lengths)
    results = []
    for index, reverse in enumerate(backwards):
        first, second = (
            [full(0, weights.shape[1:2], x.dtype)] * 2
            if biases is None
            else ops.split(biases[index], 2)
        )
        sums = x @ weights[index].T + (first if n.kind == "GRU" else first + second)
        own = _Cell(
            recurrent[index].T,
            second,
            None if peepholes is None else peepholes[index],
            functions[index * len(usual) :],
            clip,
            input_forget,
            linear_before_reset,
        )
        step, states = getattr(own, n.kind.lower()), [y[index] for y in starts]
        if live is None:
            loop = scan(step, [sums], states, reverse)
        else:
            loop = scan(functools.partial(while_live, step), [sums, live], states, reverse)
        y = loop.after_each_step(0)
        results.append(
            [y if live is None else ops.where(live, y, 0), *map(loop.final, range(len(states)))]
        )
    outputs, *finals = zip(*results, strict=True)
    y = ops.stack(outputs, 1)
    return [
        y.transpose((2, 0, 1, 3)) if layout else y,
        *(ops.stack(final, layout) for final in finals),
    ]
