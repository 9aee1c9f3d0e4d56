"""Operators that exist only inside the compiler: layouts, copies, split reductions and loops."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from dragonlite.core.dtypes import DType
from dragonlite.core.sizes import Dim, Shape, ceil_div, linear_in, replaced
from dragonlite.graph.op import Op, Spec
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import Elementwise
from dragonlite.graph.primitives.reduce import Reduce
from dragonlite.graph.primitives.views import Pad, ViewOp
from dragonlite.graph.tensor import Tensor

#: Axes from the one with the largest stride to the one with the smallest.
Order = tuple[int, ...]


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


@dataclass(frozen=True)
class Arrange(Elementwise):
    """The input in memory, densely, in `order`. It costs nothing if the input is so already."""

    order: Order


class InMemory(Elementwise):
    """The input in memory, with any strides. Only `Full` and `Arange` are not there already."""


class Reused(Elementwise):
    """The input, with a hint that it is read so often that repacking it first would pay."""


class Rescale(Elementwise):
    """A gradient times the loss scale, or times its inverse.

    It is not a `Multiply`, so that narrowing never stores its unscaled side in float16.
    """


def arranged(x: Tensor, order: Order | None = None) -> Tensor:
    """`x` laid out in `order`; row-major by default."""
    return Arrange(tuple(range(x.ndim)) if order is None else order)(x)


@dataclass(frozen=True)
class Copy(Elementwise):
    """A store to a place of its own: an output, or a part of a concatenation."""

    place: object = field(default_factory=object)


@dataclass(frozen=True)
class WordOp(Op):
    """An operator whose result is words of `dtype`. Each holds `element`s from along `axis`."""

    element: DType
    dtype: DType
    axis: int

    @property
    def depth(self) -> int:
        return self.dtype.itemsize // self.element.itemsize


@dataclass(frozen=True)
class Words(WordOp, ViewOp):
    """The input as `element`s, whose neighbours along `axis` share a word. Zeros fill the last.

    It costs nothing if the input lies in memory so already.
    """

    def infer(self, x: Tensor) -> Spec:
        count = ceil_div(x.shape[self.axis], self.depth)
        return Spec(replaced(x.shape, self.axis, count), self.dtype)


@dataclass(frozen=True)
class Interleave(WordOp):
    """Words of `element`s that a kernel gathers from its input, as `padding` would extend that.

    Along `axis` there are `count` words, and term j of word i comes from `i * step + j * gap`.
    """

    padding: Pad
    count: Dim
    step: int
    gap: int

    def infer(self, x: Tensor) -> Spec:
        return Spec(replaced(self.padding.shape, self.axis, self.count), self.dtype)


@dataclass(frozen=True)
class Fold(Op):
    """A reduction in `parts` shares, which lie along a new first axis."""

    reduce: Reduce
    parts: Dim

    def infer(self, x: Tensor) -> Spec:
        return Spec((self.parts, *self.reduce.infer(x).shape), x.dtype)


@dataclass(frozen=True)
class Gathers(Op):
    """A `Gather` along each of `axes` at once. The input is followed by an index for each."""

    axes: tuple[int, ...]

    def infer(self, x: Tensor, *indices: Tensor) -> Spec:
        counts = {axis: index.shape[axis] for axis, index in zip(self.axes, indices, strict=True)}
        return Spec(tuple(counts.get(axis, dim) for axis, dim in enumerate(x.shape)), x.dtype)


class Anchor(Op):
    """An operator that brings its own loops. Elementwise users become its epilogue."""

    #: Whether it is a product or a convolution that can store its float32 result in 16 bits.
    narrows_result: ClassVar[bool] = False

    def order(self, ndim: int) -> Order | None:
        """How its result lies in memory. None means as its first input does."""
        return tuple(range(ndim))


@dataclass(frozen=True, eq=False)
class Loop:
    """An opened scan. Its `index` is a symbol below `count`, and occurs only in offsets."""

    index: Dim
    count: Dim
    #: How many steps ahead of `index` its groups work.
    lead: int = 0

    def led(self, offset: Dim) -> Dim:
        """`offset`, as it will be `lead` steps later."""
        return offset + linear_in(offset, self.index)[1] * self.lead if self.lead else offset


@dataclass(frozen=True)
class Tape(ViewOp):
    """Row-major memory with a slot along its first axis for each step of a loop."""

    shape: Shape
    dtype: DType
    place: object = field(default_factory=object)


@dataclass(frozen=True, kw_only=True)
class Write(Copy):
    """A store to one slot of a tape: in each step of `loop`, or once before it if that is None."""

    tape: Tape
    slot: Dim
    loop: Loop | None = None


@dataclass(frozen=True, kw_only=True)
class ConcatOnTape(Concat):
    """A concatenation and its `Write` in one: the parts are stored straight into the slot."""

    tape: Tape
    slot: Dim


@dataclass(frozen=True)
class Read(ViewOp):
    """One slot of a tape. Its input is the `Write` of the tape's initial value."""

    loop: Loop
    tape: Tape
    slot: Dim

    def infer(self, start: Tensor) -> Spec:
        return Spec(self.tape.shape[1:], self.tape.dtype)


@dataclass(frozen=True)
class Filled(ViewOp):
    """A whole tape. Its inputs are all the writes of its loop."""

    loop: Loop
    tape: Tape

    def infer(self, *writes: Tensor) -> Spec:
        return Spec(self.tape.shape, self.tape.dtype)


@dataclass(frozen=True)
class AtStep(ViewOp):
    """One slot along the input's first axis."""

    loop: Loop
    slot: Dim

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape[1:], x.dtype)
