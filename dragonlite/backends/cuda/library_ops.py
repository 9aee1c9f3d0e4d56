"""The operators that NVIDIA's libraries compute, and the rules that hand work to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dragonlite.backends.cuda.libraries.plain import RANK
from dragonlite.backends.cuda.loss_scale import scale_down, scale_up
from dragonlite.backends.cuda.settings import Settings
from dragonlite.compiler.fusion import Group
from dragonlite.compiler.layout import Layout
from dragonlite.compiler.lowered import Anchor, Order, Reused, arranged, channels_last
from dragonlite.core.dtypes import FLOAT32, FLOAT64, DType
from dragonlite.core.narrow import FLOAT16
from dragonlite.graph.op import Contraction, Spec
from dragonlite.graph.primitives.activation import Relu
from dragonlite.graph.primitives.convolution import Conv, ConvPass
from dragonlite.graph.primitives.elementwise import Add, Cast
from dragonlite.graph.primitives.matmul import MatrixProduct
from dragonlite.graph.primitives.views import Transpose
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class LibraryProduct(Anchor):
    """A matrix product by cuBLAS, whose result has the dtype of its factors."""

    op: MatrixProduct
    #: For each factor, whether it is stored column by column.
    transposed: tuple[bool, bool]

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        return Spec((*a.shape[:-1], b.shape[-1]), a.dtype)


@dataclass(frozen=True)
class LibraryConvolution(Anchor):
    """One pass of a convolution by cuDNN or im2col, whose result has the dtype of its factors."""

    op: ConvPass
    #: Whether its tensors have their channels last. Otherwise they are row-major.
    channels_last: bool

    def infer(self, *inputs: Tensor) -> Spec:
        return self.op.infer(*inputs)

    def order(self, ndim: int) -> Order:
        return channels_last(ndim) if self.channels_last else tuple(range(ndim))


def calls_library(group: Group) -> bool:
    anchor = group.anchor
    return anchor is not None and isinstance(anchor.op, LibraryProduct | LibraryConvolution)


def bias_before_relu(group: Group, layout: Layout) -> Tensor | None:
    """The bias, if the group is relu(convolution + bias) in float32, and stores nothing else."""
    if len(group.nodes) != 3 or group.stored != group.nodes[2:]:
        return None
    anchor, total, y = group.nodes
    op, others = anchor.op, [x for x in total.inputs if x is not anchor]
    if not (isinstance(op, LibraryConvolution) and isinstance(op.op, Conv)):
        return None
    if not (isinstance(total.op, Add) and len(others) == 1 and y.op == Relu(0.0)):
        return None
    view = layout[others[0]]
    by_channel = all(view.strides[axis] == int(axis == 1) for axis in view.long_axes)
    dense = y.inputs[0] is total and layout[y].is_dense(op.order(y.ndim))
    is_float32 = {anchor.dtype, others[0].dtype, y.dtype} == {FLOAT32}
    return others[0] if view.in_memory and by_channel and dense and is_float32 else None


def wants_channels_last(dtype: DType, settings: Settings) -> bool:
    """Whether convolutions are faster with channels last, as on tensor cores and with im2col.

    cuDNN's other engines are row-major, and would transpose every tensor into their workspace.
    """
    return dtype != FLOAT32 or settings.precision == "tf32" or not settings.cudnn


@dataclass(frozen=True)
class LibraryRules:
    """Lowers products and convolutions for one GPU, with the settings as they are."""

    #: The floats of 16 bits that the GPU has, by the name of their precision.
    halves: Mapping[str, DType]
    settings: Settings

    def _in_precision(
        self, op: Contraction, factors: Sequence[Tensor], call: Callable[..., Tensor]
    ) -> Tensor:
        """`call(*factors)`, with the factors rounded to 16 bits if the precision of `op` says so.

        A library adds in float32, but rounds its result to the factors' dtype.
        """
        half = self.halves.get(op.precision or "") if factors[0].dtype == FLOAT32 else None
        if half is None:
            return call(*factors)
        scaled = op.gradient_factor if half == FLOAT16 else None
        factors = [scale_up(x) if n == scaled else x for n, x in enumerate(factors)]
        y = call(*map(Cast(half), factors)).astype(FLOAT32)
        return y if scaled is None else scale_down(y)

    def product(self, op: MatrixProduct, *factors: Tensor) -> Tensor | None:
        if factors[0].dtype not in (FLOAT32, FLOAT64):  # all that we ask of cuBLAS
            return None
        rank = factors[0].ndim
        turn = Transpose((*range(rank - 2), rank - 1, rank - 2))
        a, b = (x.inputs[0] if isinstance(x.op, Reused) else x for x in factors)
        transposed = a.op == turn, b.op == turn

        def call(*stored: Tensor) -> Tensor:
            pairs = zip(map(arranged, stored), transposed, strict=True)
            return LibraryProduct(op, transposed)(*(turn(x) if turns else x for x, turns in pairs))

        # Rounded before they are transposed, so that all three passes share one copy of each.
        return self._in_precision(op, [x.inputs[0] if x.op == turn else x for x in (a, b)], call)

    def convolution(self, op: ConvPass, *factors: Tensor) -> Tensor | None:
        if not 2 <= op.window.rank <= RANK:
            return None

        def call(*rounded: Tensor) -> Tensor:
            settings = self.settings.for_operator(op.precision)
            anchor = LibraryConvolution(op, wants_channels_last(rounded[0].dtype, settings))
            return anchor(*(arranged(x, anchor.order(x.ndim)) for x in rounded))

        return self._in_precision(op, factors, call)
