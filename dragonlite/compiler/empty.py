"""Removes the work on tensors that have an axis fixed at size 0, so that no kernel is made for it.

An axis whose size is a symbol may still be 0 when a kernel runs. Its loops are then empty.
"""

from __future__ import annotations

from dragonlite.compiler.lowered import Copy
from dragonlite.compiler.rewrite import rule
from dragonlite.graph.op import Contraction, Op
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.convolution import ConvDataGrad
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.primitives.reduce import Reduce
from dragonlite.graph.primitives.views import Pad, ViewOp
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import full


@rule(Op)
def skip_empty_operands(op: Op, *inputs: Tensor) -> Tensor | None:
    """An operator with an empty input gives an empty result, or sums over no terms."""
    # Padding gives even empty images a result, whose gradient is then empty.
    empty = any(0 in x.shape for x in inputs) or (isinstance(op, ConvDataGrad) and 0 in op.size)
    # A `Copy` must stay, since its users rely on where it stores. A view costs nothing.
    if not empty or isinstance(op, Copy | ViewOp):
        return None
    y = op(*inputs)
    if 0 in y.shape or isinstance(op, Contraction | Pad | ScatterAdd):
        return full(0, y.shape, y.dtype)
    if isinstance(op, Reduce):
        return full(op.neutral(y.dtype), y.shape, y.dtype)
    if isinstance(op, Concat):
        return op(*(x for x in inputs if 0 not in x.shape)).reshape(y.shape)
    return None
