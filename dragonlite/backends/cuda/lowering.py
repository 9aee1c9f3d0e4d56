"""What the GPU hands to libraries, and how it splits reductions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from dragonlite.backends.cuda.libraries.plain import RANK
from dragonlite.backends.cuda.printer import BLOCK_THREADS
from dragonlite.backends.cuda.skeletons import SCALAR
from dragonlite.backends.cuda.sorting import merged_top, sorted_scatter
from dragonlite.compiler.lowered import Anchor, Fold, Order, Reused, arranged, channels_last
from dragonlite.compiler.rewrite import Rule
from dragonlite.core.dtypes import FLOAT32, FLOAT64
from dragonlite.core.narrow import BFLOAT16
from dragonlite.core.sizes import clamp, example, larger, product, smaller
from dragonlite.graph.op import Contraction, Spec
from dragonlite.graph.primitives.convolution import ConvPass
from dragonlite.graph.primitives.elementwise import Cast
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.primitives.reduce import Reduce
from dragonlite.graph.primitives.views import Transpose
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.lowering import images, reduce_in_accumulator, shared_lowerings

# As many as a multiprocessor of an A100 or an H100 holds at once.
_BLOCKS_PER_MULTIPROCESSOR = 8
# A sum of no more terms is over before a second kernel would have started. A whole block can
# share a row whose terms lie side by side; across memory, only 32 threads do.
_SHORT_SUM, _SHORT_ROW = 1024, 8192
_LEAST_TERMS = 64
# Enough elements for each thread of a block to load eight vectors.
_LEAST_ELEMENTS = 32 * BLOCK_THREADS
# What a block takes at most, of the results of a long sum: eight vectors.
_RESULTS_PER_BLOCK = 32


@dataclass(frozen=True)
class LibraryProduct(Anchor):
    op: MatrixProduct
    transposed: tuple[bool, bool]
    contracts = True

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return Spec((*a.shape[:-1], b.shape[-1]), a.dtype)


@dataclass(frozen=True)
class LibraryConvolution(Anchor):
    op: ConvPass
    contracts = True

    def infer(self, *inputs: Tensor) -> Spec:
        return self.op.infer(*inputs)

    def order(self, ndim: int) -> Order:
        return channels_last(ndim)


def _rounded(has_bfloat16: bool, op: Contraction, x: Tensor) -> Tensor:
    """A factor as the library takes it. That adds in float32, and gives the factors' dtype."""
    narrow = has_bfloat16 and op.precision == "bfloat16" and x.dtype == FLOAT32
    return Cast(BFLOAT16)(x) if narrow else x


def _product(has_bfloat16: bool, op: MatrixProduct, *factors: Tensor) -> Tensor | None:
    if factors[0].dtype not in (FLOAT32, FLOAT64):  # all that we ask of cuBLAS
        return None
    rank = factors[0].ndim
    turned = (*range(rank - 2), rank - 1, rank - 2)
    a, b = (x.inputs[0] if isinstance(x.op, Reused) else x for x in factors)
    left, right = (isinstance(x.op, Transpose) and x.op.axes == turned for x in (a, b))
    a, b = (_rounded(has_bfloat16, op, x) for x in (a, b))
    y = LibraryProduct(op, (left, right))(
        arranged(a, turned if left else None), arranged(b, turned if right else None)
    )
    return y.astype(factors[0].dtype)


def _convolution(has_bfloat16: bool, op: ConvPass, *inputs: Tensor) -> Tensor | None:
    if not 2 <= op.window.rank <= RANK:
        return None
    factors = (images(_rounded(has_bfloat16, op, x)) for x in inputs)
    return LibraryConvolution(op)(*factors).astype(inputs[0].dtype)


def _fold(blocks: int, op: Reduce, x: Tensor) -> Tensor:
    """A long sum with few results is cut into enough shares to give every block one."""
    shape = op.infer(x).shape
    terms = product(x.shape[axis] for axis in op.axes)
    results = example(product(shape))
    in_rows = len(op.axes) == 1 and example(product(shape[op.axes[0] :])) == 1
    short, per_block = (_SHORT_ROW, 1) if in_rows else (_SHORT_SUM, _RESULTS_PER_BLOCK)
    if example(terms) <= short or results >= blocks // 2 * per_block:
        return Fold(op, 1)(x).reshape(shape)
    wanted = blocks * per_block // larger(product(shape), 1)
    worthwhile = smaller(terms // _LEAST_TERMS, x.size // _LEAST_ELEMENTS)
    parts = clamp(smaller(wanted, worthwhile), 1, blocks)
    shares = Fold(op, parts)(x)
    return (shares if parts == 1 else Fold(replace(op, axes=(0,)), 1)(shares)).reshape(shape)


def gpu_lowerings(multiprocessors: int, has_bfloat16: bool = True) -> list[Rule]:
    return [
        Rule(MatrixProduct, partial(_product, has_bfloat16)),
        Rule(ConvPass, partial(_convolution, has_bfloat16)),
        merged_top,
        sorted_scatter,
        reduce_in_accumulator,
        Rule(Reduce, partial(_fold, multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)),
        *shared_lowerings(SCALAR),
    ]
