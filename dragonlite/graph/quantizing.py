"""Puts `FakeQuantize` into a graph, at the places where a kernel can read 8 bits."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.quantization import Grid
from dragonlite.graph.op import Op, PassThrough
from dragonlite.graph.primitives.convolution import Conv
from dragonlite.graph.primitives.elementwise import Add
from dragonlite.graph.primitives.matmul import MatMul
from dragonlite.graph.primitives.pooling import AvgPool
from dragonlite.graph.primitives.quantization import FakeQuantize, FakeQuantizeWeights
from dragonlite.graph.primitives.views import Reshape, Transpose
from dragonlite.graph.scopes import origin_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.graph.walk import ancestors, on_inputs

#: The operators that have weights, and the axis of those along which the outputs lie.
_OUTPUT_AXES: dict[type, int] = {Conv: 0, MatMul: 1}


class Site(NamedTuple):
    """One operand of one node."""

    reader: Tensor
    position: int

    @property
    def operand(self) -> Tensor:
        return self.reader.inputs[self.position]

    @property
    def has_weights(self) -> bool:
        return type(self.reader.op) in _OUTPUT_AXES

    def trail(self) -> Iterator[Tensor]:
        """The operand, then each tensor behind it through reshapes, transposes and identities."""
        yield (x := self.operand)
        while isinstance(x.op, Reshape | Transpose | PassThrough):
            yield (x := x.inputs[0])

    def among(self, tensors: Sequence[Tensor]) -> int | None:
        """The index in `tensors` of the one that this operand is, or is a view of; or None."""
        return next((tensors.index(x) for x in self.trail() if x in tensors), None)


def sites_in(nodes: Sequence[Tensor]) -> Iterator[Site]:
    """The operands that can be quantised.

    They are the data of each convolution, product and average pooling, and both terms of each sum.
    """
    for node in nodes:
        if isinstance(node.op, Conv | MatMul | AvgPool | Add) and node.dtype == FLOAT32:
            yield from (Site(node, position) for position in range(1 + isinstance(node.op, Add)))


def quantized(
    roots: Sequence[Tensor],
    grids: Mapping[Site, Grid],
    stop: Container[Tensor] = (),
    choose: Callable[[Site, Tensor, Tensor], Tensor] = lambda site, rounded, exact: rounded,
) -> list[Tensor]:
    """`roots`, with each site's operand on its grid, and the weights of its reader rounded too.

    `choose` is given each rounded tensor and the exact one, and returns the one to read.
    """
    done: dict[Tensor, Tensor] = {}
    for node in ancestors(roots, stop):
        if node in stop:
            continue
        inputs = [done.get(x, x) for x in node.inputs]
        for site in filter(grids.__contains__, sites_in([node])):
            roundings: dict[int, Op] = {site.position: FakeQuantize(*grids[site])}
            if site.has_weights:
                roundings[1] = FakeQuantizeWeights(_OUTPUT_AXES[type(node.op)])
            with origin_scope(node.origin):
                for position, op in roundings.items():
                    inputs[position] = choose(site, op(inputs[position]), inputs[position])
        if inputs != list(node.inputs):
            done[node] = on_inputs(node, inputs)
    return [done.get(root, root) for root in roots]


def unquantized(roots: Sequence[Tensor], stop: Container[Tensor] = ()) -> list[Tensor]:
    """The inverse of `quantized`."""
    done: dict[Tensor, Tensor] = {}
    for node in ancestors(roots, stop):
        if node in stop:
            continue
        inputs = [done.get(x, x) for x in node.inputs]
        if isinstance(node.op, FakeQuantize | FakeQuantizeWeights):
            done[node] = inputs[0]
        elif inputs != list(node.inputs):
            done[node] = on_inputs(node, inputs)
    return [done.get(root, root) for root in roots]


def rounded_leaves(nodes: Sequence[Tensor]) -> dict[Tensor, int]:
    """The leaves that these nodes round as weights, each with the axis of its scales."""
    found = {}
    for node in nodes:
        if isinstance(node.op, FakeQuantizeWeights):
            x, axis = node.inputs[0], node.op.axis
            while True:
                if isinstance(x.op, Transpose):
                    axis = x.op.axes[axis]
                elif not (isinstance(x.op, Reshape) and _keeps_axis(x, axis)):
                    break
                x = x.inputs[0]
            if x.op is None:
                found[x] = axis
    return found


def _keeps_axis(reshaped: Tensor, axis: int) -> bool:
    return reshaped.shape[: axis + 1] == reshaped.inputs[0].shape[: axis + 1]
