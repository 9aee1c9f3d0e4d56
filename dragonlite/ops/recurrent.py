"""Recurrent cells. Each takes its gates' sums, so the caller's products can cover many steps."""

from __future__ import annotations

from dragonlite.graph.deferred import call_for_several
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import sigmoid, tanh


def gates_of(sums: Tensor, order: str) -> dict[str, Tensor]:
    """The equal parts of the last axis, named by the letters of `order`."""
    width = sums.shape[-1] // len(order)
    return {name: narrow(sums, sums.ndim - 1, i * width, width) for i, name in enumerate(order)}


def lstm_step(sums: Tensor, cell: Tensor, order: str) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell. `order` is "ifog" in Caffe and "ifgo" in cuDNN."""
    gate = gates_of(sums, order)
    cell = sigmoid(gate["f"]) * cell + sigmoid(gate["i"]) * tanh(gate["g"])
    return sigmoid(gate["o"]) * tanh(cell), cell


def lstm_cell(sums: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell, from gate sums in Caffe's order: i, f, o, g."""
    hidden, cell = call_for_several(2, lstm_step, sums, cell, "ifog")
    return hidden, cell
