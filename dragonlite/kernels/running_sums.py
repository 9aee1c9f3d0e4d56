"""The kernel of `RunningSum`."""

from __future__ import annotations

from dataclasses import dataclass

from dragonlite.core.dtypes import FLOAT64, TRAITS, is_float
from dragonlite.core.sizes import ceil_div, example, replaced
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.reduce import RunningSum
from dragonlite.graph.primitives.views import Pad, narrow
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Processor
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.rows import RowKernel, result_of, rows_of_task

# A GPU's thread adds up a block of this many elements.
_BLOCK = 256


@dataclass(frozen=True)
class AddAlongRows(RowKernel):
    op: RunningSum

    def infer(self, x: Tensor) -> Spec:
        return self.op.infer(x)

    def emit(self, body: Body, x: Operand) -> None:
        k, axis, y = body.k, self.op.axis, result_of(body)
        others, size = [other for other in range(len(x.shape)) if other != axis], x.shape[axis]
        wide = FLOAT64 if is_float(x.dtype) and not k.processor.is_gpu else TRAITS[x.dtype].compute
        for _, place in rows_of_task(body, others, size):
            total = k.variable(k.value(0, wide))
            for step in map(k.value, k.loop(size)):
                at = body.index({**place, axis: size - 1 - step if self.op.reverse else step})
                total.set(total.get() + (term := x[at]).astype(wide))
                y[at] = total.get().astype(term.dtype)


def running_sum(op: RunningSum, x: Tensor, processor: Processor) -> Tensor:
    """Lower a `RunningSum`. A GPU sums a long row in blocks, and adds earlier blocks' totals."""
    axis, size = op.axis, x.shape[op.axis]
    if not processor.is_gpu or example(size) <= 2 * _BLOCK:
        return AddAlongRows(op).stored(x)
    count = ceil_div(size, _BLOCK)
    padded = Pad((0,) * x.ndim, replaced(x.shape, axis, count * _BLOCK))(x)
    blocks = padded.reshape((*x.shape[:axis], count, _BLOCK, *x.shape[axis + 1 :]))
    totals = blocks.sum(axis + 1, keepdims=True)
    shifted = Pad(
        replaced((0,) * totals.ndim, axis, 1 - op.reverse), replaced(totals.shape, axis, count + 1)
    )(totals)
    raises = op(narrow(shifted, axis, int(op.reverse), count))
    sums = AddAlongRows(RunningSum(axis + 1, op.reverse)).stored(blocks) + raises
    return narrow(sums.reshape(padded.shape), axis, 0, size)
