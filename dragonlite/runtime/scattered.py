"""Finds the outputs of a graph that are a few rows of a large table, scattered among zeros."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from dragonlite.core.sizes import example
from dragonlite.graph.op import PassThrough
from dragonlite.graph.primitives.elementwise import Add
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import concat
from dragonlite.runtime.sparse import are_few

# Updating a smaller table takes less time than picking its rows in Python.
_LEAST_ELEMENTS = 1 << 18


class ScatteredRows(NamedTuple):
    indices: Tensor
    values: Tensor


def _scatters(y: Tensor, inputs: Container[Tensor]) -> list[Tensor] | None:
    """The scatters of whole rows that `y` is the sum of, if it is nothing else."""
    found, stack = [], [y]
    while stack:
        if (x := stack.pop()) in inputs:
            return None
        if isinstance(x.op, PassThrough | Add):
            stack += x.inputs if isinstance(x.op, Add) else x.inputs[:1]
        elif x.op == ScatterAdd(0, y.shape[0]) and set(x.inputs[1].shape[1:]) <= {1}:
            found.append(x)
        else:
            return None
    return found


def rows_of(y: Tensor, inputs: Container[Tensor]) -> ScatteredRows | None:
    """The indices and values of `y`'s rows, if `y` is large and is zero but for a few rows.

    The gradient of a table that is read twice has the rows of both reads.
    """
    if not (isinstance(y.size, int) and y.size >= _LEAST_ELEMENTS):
        return None
    scatters = _scatters(y, inputs)
    if not scatters or not are_few(
        sum(example(x.inputs[0].shape[0]) for x in scatters), example(y.shape[0])
    ):
        return None
    with origin_scope(y.origin):
        values, indices = (concat([x.inputs[n] for x in scatters], 0) for n in range(2))
    return ScatteredRows(indices, values)
