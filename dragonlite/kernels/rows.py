"""Kernels that walk along one axis and keep their running result in its own memory.

Each element belongs to one task, which works in order. So there are no atomics, and every run
gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dragonlite.core.sizes import Dim, ceil_div, larger
from dragonlite.graph.primitives.views import Reshape
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.body import Body, Place, Span
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.trace import Tiled
from dragonlite.kernels.values import Index, least


class RowKernel(Tiled):
    """An anchor that reads back and changes its own result, so nothing can be fused after it."""

    def stored(self, *inputs: Tensor) -> Tensor:
        """This anchor's result behind a view, which keeps it in memory and bars an epilogue."""
        y = self(*inputs)
        return Reshape(y.shape)(y)


def result_of(body: Body) -> Operand:
    """The anchor's own result, as an operand."""
    assert body.group.anchor is not None
    return body.operand(body.group.anchor)


def rows_of_task(
    body: Body, axes: Sequence[int], cost: Dim, *pieces: Dim
) -> Iterator[tuple[list[Index], Place]]:
    """Split the indices on `axes` among tasks, and loop over this task's share of them.

    Each index is a row, which takes about `cost` steps. `pieces` are counts that split every row
    among further tasks. It yields this task's index into `pieces`, and the row's place.
    """
    k = body.k
    span = Span(list(axes), [body.shape[axis] for axis in axes])
    each = larger(k.processor.grain // larger(cost, 1), 1)
    order = [*pieces, ceil_div(span.count, each)]
    # Neighbouring threads of a GPU take neighbouring rows. A CPU's thread takes a row's pieces.
    if k.processor.lanes == 1:
        *piece, share = k.split_tasks(*order)
    else:
        share, *piece = k.split_tasks(order[-1], *pieces)
    for row in k.loop(share * each, least((share + 1) * each, span.count)):
        yield piece, span.place(k.value(row))
