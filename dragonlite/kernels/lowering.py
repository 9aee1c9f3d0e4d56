"""The lowering rules that both processors share: layouts, anchors and two-stage reductions."""

from __future__ import annotations

from dataclasses import replace

from dragonlite.compiler.lowered import Arrange, Fold, Gathers, arranged, channels_last
from dragonlite.compiler.rewrite import Rule, rule
from dragonlite.core.dtypes import TRAITS
from dragonlite.core.sizes import Dim, ceil_div, clamp, example, larger, product
from dragonlite.graph.op import Op
from dragonlite.graph.primitives.bins import BinMaxIndex, BinSum, BinSumGrad
from dragonlite.graph.primitives.convolution import Conv, ConvDataGrad, ConvFilterGrad
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.matching import GreedyPicks
from dragonlite.graph.primitives.matmul import BatchMatMul
from dragonlite.graph.primitives.pooling import PoolPass
from dragonlite.graph.primitives.ranking import TopIndices
from dragonlite.graph.primitives.reduce import Reduce, RunningSum
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.bins import FindBinMaxima, SpreadBins, SumBins
from dragonlite.kernels.language import Processor
from dragonlite.kernels.matching import PickInRounds
from dragonlite.kernels.pooling_rules import pooling_rules
from dragonlite.kernels.ranking import HeapTop
from dragonlite.kernels.running_sums import running_sum
from dragonlite.kernels.scatter import scatter, scatter_onto
from dragonlite.kernels.suppression import suppress

# A share of a reduction has at least this many terms, or combining the shares would cost more.
_LEAST_TERMS = 64
# And at most this many: each term is rounded to the sum so far, so a long float32 sum drifts.
MOST_TERMS = 8192


def images(x: Tensor) -> Tensor:
    """`x` with its channels last in memory, as the kernels of convolution and pooling want it."""
    return arranged(x, channels_last(x.ndim))


@rule(Reduce)
def reduce_in_accumulator(op: Reduce, x: Tensor) -> Tensor | None:
    """Reduce a narrow dtype in its wider accumulator, partial results included. Both casts fuse."""
    accumulator = TRAITS[x.dtype].accumulator
    return None if accumulator == x.dtype else op(x.astype(accumulator)).astype(x.dtype)


def fold(op: Reduce, x: Tensor, processor: Processor) -> Tensor:
    """The reduction as one `Fold`, or as two if it is worth splitting among threads.

    The first of two reduces a share of the terms in each part, and the second combines the parts.
    """
    shape = op.infer(x).shape
    terms = product(x.shape[axis] for axis in op.axes)
    worthwhile = clamp(terms // _LEAST_TERMS, 1, ceil_div(x.size, processor.grain))
    # Many results are parallel work already. Known short sums need no second kernel.
    wanted = larger(processor.shares * 16 * processor.lanes // larger(product(shape), 1), 1)
    parts = clamp(clamp(worthwhile, 1, wanted), 1, processor.shares)
    parts = larger(parts, ceil_div(terms, MOST_TERMS))
    # With so few terms for so many results, a second kernel would take as long as the first.
    wide = example(terms) <= _LEAST_TERMS and example(product(shape)) >= processor.grain
    if wide or (isinstance(terms, int) and terms <= 32 * _LEAST_TERMS):
        parts = 1
    return fold_in_shares(op, x, parts)


def fold_in_shares(op: Reduce, x: Tensor, parts: Dim) -> Tensor:
    """The reduction as a `Fold` into `parts` shares, and another that combines those."""
    shares = Fold(op, parts)(x)
    total = shares if parts == 1 else Fold(replace(op, axes=(0,)), 1)(shares)
    return total.reshape(op.infer(x).shape)


@rule(Gather)
def gather_at_once(op: Gather, x: Tensor, index: Tensor) -> Tensor:
    """Merge gathers along different axes, as in padding or resizing an image, into one kernel."""
    if isinstance(inner := x.op, Gathers) and op.axis not in inner.axes:
        source, *indices = x.inputs
        if all(other.shape[op.axis] == 1 for other in indices):
            return Gathers((*inner.axes, op.axis))(source, *indices, index)
    return Gathers((op.axis,))(x, index)


def _on_images(op: Op, *inputs: Tensor) -> Tensor | None:
    return None if isinstance(inputs[0].op, Arrange) else op(*map(images, inputs))


def _on_images_and_filters(op: Op, x: Tensor, w: Tensor) -> Tensor | None:
    """Lay out a convolution's operands.

    Filters get their outputs last, since neighbouring lanes compute neighbouring channels.
    """
    if isinstance(x.op, Arrange):
        return None
    by_output = isinstance(op, Conv) or w.shape[1] == 1
    return op(images(x), arranged(w, (*range(2, w.ndim), *((1, 0) if by_output else (0, 1)))))


def _row_major(op: Op, *inputs: Tensor) -> Tensor | None:
    return None if isinstance(inputs[0].op, Arrange) else op(*map(arranged, inputs))


def shared_lowerings(processor: Processor) -> list[Rule]:
    return [
        reduce_in_accumulator,
        Rule(Reduce, lambda op, x: fold(op, x, processor)),
        *pooling_rules(processor.lanes),
        *([] if processor.is_gpu else [Rule(PoolPass, _on_images)]),  # a thread takes any layout
        Rule(Conv, _on_images_and_filters),
        Rule(ConvDataGrad, _on_images_and_filters),
        Rule(ConvFilterGrad, _on_images),
        Rule(BatchMatMul, _row_major),
        Rule(BinMaxIndex, lambda op, x, *bins: FindBinMaxima(op)(images(x), *bins)),
        Rule(BinSum, lambda op, x, *bins: SumBins(op)(images(x), *bins)),
        Rule(BinSumGrad, lambda op, dy, *bins: SpreadBins(op).stored(images(dy), *bins)),
        gather_at_once,
        scatter,
        scatter_onto,
        Rule(Survivors, lambda op, boxes, scores: suppress(op, boxes, scores, processor)),
        Rule(GreedyPicks, lambda op, *inputs: PickInRounds(op).stored(*inputs)),
        Rule(RunningSum, lambda op, x: running_sum(op, x, processor)),
        Rule(TopIndices, lambda op, x: HeapTop(op).stored(x)),
    ]
