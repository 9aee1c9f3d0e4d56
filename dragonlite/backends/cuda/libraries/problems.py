"""What a library is asked to compute, with every size known."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from dragonlite.backends.cuda.gpu import Pointer
from dragonlite.core.dtypes import DType

Ints: TypeAlias = tuple[int, ...]
Pass: TypeAlias = Literal["forward", "data_grad", "filter_grad"]

#: What cudaMalloc gives, and so the most that a library can ask for.
LIBRARY_ALIGNMENT = 256


@dataclass(frozen=True)
class Product:
    """`batch` times (rows, depth) @ (depth, columns). Each matrix is dense."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    depth: int
    #: For each factor, whether it is stored column by column.
    transposed: tuple[bool, bool]

    @property
    def counts(self) -> Ints:
        """The elements of each operand, and last of the result."""
        rows, columns, depth = self.rows, self.columns, self.depth
        return tuple(self.batch * n for n in (rows * depth, depth * columns, rows * columns))

    @property
    def terms(self) -> int:
        """The most products that are summed for one element."""
        return self.depth

    @property
    def family(self) -> Hashable:
        """What it shares with the same product at other sizes."""
        return self.dtype, self.transposed, self.batch == 1

    def __str__(self) -> str:
        stack = (self.batch,) * (self.batch != 1)
        left, right = (*stack, self.rows, self.depth), (*stack, self.depth, self.columns)
        return f"the {self.dtype} product of shapes {left} and {right}"


@dataclass(frozen=True)
class Convolution:
    """One pass of y = conv(x, w). All three tensors are dense, and have the same layout."""

    dtype: DType
    kind: Pass
    x: Ints
    w: Ints
    y: Ints
    stride: Ints
    pad: Ints
    dilation: Ints
    #: Every operand's address is a multiple of this.
    alignment: int = 16
    #: Whether a bias is a third operand, and the result is relu(y + bias).
    bias_relu: bool = False
    #: If not, the tensors are row-major.
    channels_last: bool = True

    @property
    def family(self) -> Hashable:
        """What it shares with the same convolution of other batches and images."""
        return replace(self, x=self.x[1:2], y=self.y[1:2])

    @property
    def multiplications(self) -> int:
        return math.prod(self.y) * math.prod(self.w[1:])

    @property
    def groups(self) -> int:
        return self.x[1] // self.w[1]

    @property
    def roles(self) -> str:
        """Which of x, w, y and the bias each operand is, and last the result."""
        forward = "xwby" if self.bias_relu else "xwy"
        return {"forward": forward, "data_grad": "ywx", "filter_grad": "xyw"}[self.kind]

    def shape(self, role: str) -> Ints:
        bias = (1, self.y[1], *(1 for _ in self.stride))
        return {"x": self.x, "w": self.w, "y": self.y, "b": bias}[role]

    @property
    def counts(self) -> Ints:
        return tuple(math.prod(self.shape(role)) for role in self.roles)

    @property
    def terms(self) -> int:
        if self.kind == "filter_grad":
            return self.y[0] * math.prod(self.y[2:])
        channels = self.w[1] if self.kind == "forward" else self.w[0] // self.groups
        return channels * math.prod(self.w[2:])

    def __str__(self) -> str:
        what = {"forward": "", "data_grad": "data gradient of the "}
        return (
            f"the {what.get(self.kind, 'filter gradient of the ')}{self.dtype} convolution of "
            f"{self.x} with {self.w} (stride {self.stride}, pad {self.pad}, "
            f"dilation {self.dilation})"
        )


@dataclass(frozen=True)
class PlainAttention:
    """softmax(q @ k.T) @ v, with no mask and no scale. Each tensor is dense and row-major."""

    dtype: DType
    batch: int
    heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    #: Every operand's address is a multiple of this.
    alignment: int = 16

    #: The operands, and last the result.
    roles = "qkvo"
    #: An element of the result is a mean, and so as large as a single term.
    terms = 1

    @property
    def family(self) -> Hashable:
        return self.dtype, self.width, self.value_width

    @property
    def multiplications(self) -> int:
        return self.batch * self.heads * self.queries * self.keys * (self.width + self.value_width)

    def shape(self, role: str) -> Ints:
        length = self.queries if role in "qo" else self.keys
        return self.batch, self.heads, length, self.width if role in "qk" else self.value_width

    @property
    def counts(self) -> Ints:
        return tuple(math.prod(self.shape(role)) for role in self.roles)

    def __str__(self) -> str:
        return f"the {self.dtype} attention of {self.shape('q')} to {self.shape('v')}"


Problem: TypeAlias = Product | Convolution | PlainAttention
CudnnProblem: TypeAlias = Convolution | PlainAttention


def has_bias(problem: Problem) -> bool:
    return isinstance(problem, Convolution) and problem.bias_relu


class Engine(NamedTuple):
    """How one of cuDNN's plans was made, which can make it again for other sizes."""

    number: int
    #: The kind and the value of each setting, such as the size of its tiles.
    knobs: list[tuple[int, int]]


class Routine(NamedTuple):
    """One way to solve a problem."""

    #: Who does the work: "cuDNN", "cuBLAS", "im2col" or "plain".
    name: str
    #: Queues the work, given the operands followed by the result, and the workspace.
    run: Callable[[Sequence[Pointer], Pointer], None]
    workspace_bytes: int = 0
    engine: Engine | None = None
