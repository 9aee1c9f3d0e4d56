"""How much arithmetic a graph stands for, whichever kernels run it."""

from __future__ import annotations

from dragonlite.core.sizes import Dim, product
from dragonlite.graph.op import Composite
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad
from dragonlite.graph.primitives.elementwise import Elementwise, Identity
from dragonlite.graph.primitives.matmul import BatchMatMul, MatMul
from dragonlite.graph.primitives.pooling import MaxPoolIndex, PoolPass
from dragonlite.graph.primitives.reduce import Reduce
from dragonlite.graph.primitives.scan import Scan
from dragonlite.graph.tensor import Tensor


def flops(node: Tensor) -> Dim:
    """A multiply-add is two, other arithmetic is one for each element, and a move is none."""
    op, inputs = node.op, node.inputs
    if isinstance(op, MatMul | BatchMatMul):
        return 2 * node.size * inputs[0].shape[-1]
    if isinstance(op, Conv):
        return 2 * node.size * product(inputs[1].shape[1:])
    if isinstance(op, ConvDataGrad):
        return 2 * inputs[0].size * product(inputs[1].shape[1:])
    if isinstance(op, ConvFilterGrad):
        return 2 * inputs[1].size * product(node.shape[1:])
    if isinstance(op, Scan):
        return inputs[0].shape[0] * sum(map(flops, op.body))
    if isinstance(op, Identity | MaxPoolIndex):  # the index comes with the maximum
        return 0
    if isinstance(op, PoolPass):
        return product((*node.shape[:2], *op.out, *op.window.kernel))
    if isinstance(op, Reduce | Composite):
        return inputs[0].size
    return node.size if isinstance(op, Elementwise) else 0
