"""The GPU as the compiler's target: its rules in order, and how it splits reductions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from dragonlite.backends.cuda.attention import attention_rules
from dragonlite.backends.cuda.bundle import BLOCK_THREADS
from dragonlite.backends.cuda.gains import fold_gains
from dragonlite.backends.cuda.launches import gather_launches
from dragonlite.backends.cuda.library_ops import LibraryRules
from dragonlite.backends.cuda.recurrence import shorten_steps
from dragonlite.backends.cuda.settings import current_settings
from dragonlite.backends.cuda.skeletons import SCALAR
from dragonlite.backends.cuda.sorting import merged_top, sorted_scatter
from dragonlite.compiler.plan import Plan
from dragonlite.compiler.rewrite import Rule, rule
from dragonlite.core.dtypes import DType
from dragonlite.core.narrow import HALVES
from dragonlite.core.sizes import Dim, clamp, example, larger, product, smaller
from dragonlite.graph.primitives.convolution import ConvPass
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.primitives.reduce import Reduce, Sum
from dragonlite.graph.primitives.views import Broadcast, Pad, Slice
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.lowering import fold_in_shares, reduce_in_accumulator, shared_lowerings

# As many as a multiprocessor of an A100 or an H100 holds at once.
_BLOCKS_PER_MULTIPROCESSOR = 8
# A sum of up to so many terms is not worth cutting into shares. The limit is higher for a row whose
# terms lie side by side, since a whole block works on it; other sums get only 32 threads.
_SHORT_SUM, _SHORT_ROW = 1024, 8192
# The fewest terms of a sum that are worth a share of their own.
_LEAST_TERMS = 64
# Enough elements for each thread of a block to load eight vectors.
_LEAST_ELEMENTS = 32 * BLOCK_THREADS
# What a block takes at most, of the results of a long sum: eight vectors.
_RESULTS_PER_BLOCK = 32


def _fold(blocks: int, op: Reduce, x: Tensor) -> Tensor:
    """A long sum with few results is cut into enough shares to give every block one."""
    shape = op.infer(x).shape
    terms = product(x.shape[axis] for axis in op.axes)
    results = example(product(shape))
    in_rows = len(op.axes) == 1 and example(product(shape[op.axes[0] :])) == 1
    short, per_block = (_SHORT_ROW, 1) if in_rows else (_SHORT_SUM, _RESULTS_PER_BLOCK)
    if example(terms) <= short or results >= blocks // 2 * per_block:
        return fold_in_shares(op, x, 1)
    wanted = blocks * per_block // larger(product(shape), 1)
    worthwhile = smaller(terms // _LEAST_TERMS, x.size // _LEAST_ELEMENTS)
    parts = clamp(smaller(wanted, worthwhile), 1, blocks)
    return fold_in_shares(op, x, parts)


@rule(Sum)
def _sum_of_one_term(op: Sum, x: Tensor) -> Tensor | None:
    """A sum of at most one term, such as a normalisation's sample, needs no fold of its own."""
    if not all(_is_one_unless_empty(x.shape[axis], _length_of(x, axis)) for axis in op.axes):
        return None
    shape = op.infer(x).shape
    return x if shape == x.shape else Pad((0,) * x.ndim, shape)(x)


def _length_of(x: Tensor, axis: int) -> Dim:
    """The length of `axis` in the tensor that `x` is a slice of, or else in `x`."""
    return (x.inputs[0] if isinstance(x.op, Slice) else x).shape[axis]


def _is_one_unless_empty(dim: Dim, whole: Dim) -> bool:
    return dim in (1, smaller(whole, 1))


@rule(Broadcast)
def _repeat_in_place(op: Broadcast, x: Tensor) -> Tensor | None:
    """Broadcasts a slice directly, without the `Pad` that `_sum_of_one_term` put around it.

    The padding adds an element only to an empty slice, and then the broadcast is empty too.
    """
    if not (isinstance(x.op, Pad) and isinstance((corner := x.inputs[0]).op, Slice)):
        return None
    sizes = zip(corner.shape, x.shape, op.shape, strict=True)
    if not all(a == b or (b == 1 and _is_one_unless_empty(a, c)) for a, b, c in sizes):
        return None
    return op(Tensor.node(Slice(corner.op.starts, x.shape), corner.inputs, x.spec))


class GpuTarget:
    """The compiler's target: a GPU with so many multiprocessors, and these floats of 16 bits."""

    def __init__(self, multiprocessors: int, halves: Mapping[str, DType] = HALVES):
        self._blocks, self._halves = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, halves

    @property
    def lowerings(self) -> list[Rule]:
        libraries = LibraryRules(self._halves, current_settings())
        return [
            *attention_rules(self._halves),
            Rule(MatrixProduct, libraries.product),
            Rule(ConvPass, libraries.convolution),
            merged_top,
            sorted_scatter,
            _sum_of_one_term,
            _repeat_in_place,
            reduce_in_accumulator,
            Rule(Reduce, partial(_fold, self._blocks)),
            *shared_lowerings(SCALAR),
        ]

    def restructured(self, roots: Sequence[Tensor]) -> Sequence[Tensor]:
        return shorten_steps(fold_gains(roots))

    def gathered(self, plan: Plan) -> Plan:
        return gather_launches(plan)
