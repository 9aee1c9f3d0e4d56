"""Where each element lies. The graph stays NCHW; only strides say that channels come last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dragonlite.compiler.lowered import (
    Anchor,
    Arrange,
    AtStep,
    ConcatOnTape,
    Copy,
    Filled,
    Fold,
    InMemory,
    Interleave,
    Order,
    Read,
    Reused,
    Tape,
    Words,
    Write,
    arranged,
)
from dragonlite.compiler.rewrite import Rule, rewrite
from dragonlite.core.sizes import Dim, Shape, magnitude, replaced, row_major_strides
from dragonlite.graph.op import Spec
from dragonlite.graph.primitives.concat import Concat
from dragonlite.graph.primitives.elementwise import Cast, Elementwise
from dragonlite.graph.primitives.pooling import PoolPass
from dragonlite.graph.primitives.views import (
    Arange,
    Broadcast,
    Full,
    Pad,
    Reshape,
    Slice,
    Transpose,
)
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class View:
    """Where a tensor lies: element `index` is at `offset + index . strides` in `base`'s memory."""

    base: Tensor
    shape: Shape
    strides: Shape
    offset: Dim = 0
    #: Whether it shows every element of `base`, once.
    whole: bool = True
    #: If `base` is a tape, the one slot of it that this shows.
    slot: Dim | None = None

    @classmethod
    def dense(cls, node: Tensor, order: Order | None = None) -> View:
        order = tuple(range(node.ndim)) if order is None else order
        strides = row_major_strides(tuple(node.shape[axis] for axis in order))
        return cls(node, node.shape, tuple(strides[order.index(axis)] for axis in range(node.ndim)))

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.base.op, Full | Arange)

    @property
    def long_axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.shape) if dim != 1]

    @property
    def order(self) -> Order:
        """The axes by falling stride. Those of size 1 could go anywhere, and go first."""
        ranked = sorted(self.long_axes, key=lambda axis: -magnitude(self.strides[axis]))
        return (*(axis for axis in range(len(self.shape)) if axis not in ranked), *ranked)

    @property
    def repeats(self) -> bool:
        """Whether the view is broadcast along some axis."""
        return any(self.strides[axis] == 0 for axis in self.long_axes)

    @property
    def inner_axis(self) -> int | None:
        """The axis whose elements lie side by side, if there is one."""
        return next((axis for axis in self.long_axes if self.strides[axis] == 1), None)

    def lies_across(self, axis: int) -> bool:
        """Whether a vector along `axis` is scattered, though one along another axis is not."""
        return self.in_memory and self.strides[axis] != 0 and self.inner_axis not in (None, axis)

    def of(self, base: Tensor) -> View:
        return replace(self, base=base)

    def follows(self, outer: int, inner: int) -> bool:
        """Whether one index can run over both axes."""
        return self.strides[outer] == self.strides[inner] * self.shape[inner]

    def is_dense(self, order: Sequence[int]) -> bool:
        axes = [axis for axis in order if self.shape[axis] != 1]
        return (not axes or self.strides[axes[-1]] == 1) and all(map(self.follows, axes, axes[1:]))

    def sliced(self, starts: Shape, shape: Shape) -> View:
        skipped = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        return replace(self, shape=shape, offset=self.offset + skipped, whole=False)

    def at(self, slot: Dim) -> View:
        """The view of one index along the first axis, without that axis."""
        offset = self.offset + slot * self.strides[0]
        return View(self.base, self.shape[1:], self.strides[1:], offset, whole=False)

    def in_words(self, axis: int, depth: int) -> View | None:
        """This view with `depth` neighbours along `axis` as one element, if they divide evenly."""
        others = (self.strides[other] for other in self.long_axes if other != axis)
        if any(dim % depth != 0 for dim in (self.shape[axis], self.offset, *others)):
            return None
        shape = replaced(self.shape, axis, self.shape[axis] // depth)
        strides = replaced(tuple(stride // depth for stride in self.strides), axis, 1)
        return replace(self, shape=shape, strides=strides, offset=self.offset // depth)

    def reshaped(self, shape: Shape) -> View | None:
        """This view with another shape, or None if no strides give that without a copy."""
        if self.is_dense(range(len(self.shape))):
            return replace(self, shape=shape, strides=row_major_strides(shape))
        old = self.long_axes
        strides: list[Dim] = [0] * len(shape)
        # From the innermost axis out, deal each run of old axes to the new ones that it covers.
        supply: Dim = 1
        dealt: Dim = 1
        unit: Dim = 0
        previous = 0
        for axis in reversed([axis for axis, dim in enumerate(shape) if dim != 1]):
            fresh = supply == dealt
            if fresh:
                supply = dealt = 1
            while magnitude(supply) < magnitude(dealt * shape[axis]):
                if not old or not (fresh or self.follows(old[-1], previous)):
                    return None
                previous = old.pop()
                unit = self.strides[previous] if fresh else unit
                supply, fresh = supply * self.shape[previous], False
            strides[axis] = unit * dealt
            dealt = dealt * shape[axis]
        return (
            None if old or supply != dealt else replace(self, shape=shape, strides=tuple(strides))
        )


class Layout(dict[Tensor, View]):
    """The view of every node. Leaves are row-major."""

    def __init__(self) -> None:
        self._tapes: dict[Tape, View] = {}

    def _tape(self, tape: Tape) -> View:
        if tape not in self._tapes:
            self._tapes[tape] = View.dense(Tensor.node(tape, (), Spec(tape.shape, tape.dtype)))
        return self._tapes[tape]

    def __missing__(self, leaf: Tensor) -> View:
        assert leaf.op is None
        return self.setdefault(leaf, View.dense(leaf))

    def apply(self, roots: Sequence[Tensor]) -> list[Tensor]:
        """`roots` with the copies that their layouts need, and without those they do not."""
        rules = [
            Rule(Arrange, self._skip_arrange),
            Rule(InMemory, lambda op, x: x if self[x].in_memory else arranged(x)),
            Rule(Reused, lambda op, x: x),
            Rule(Reshape, self._arrange_for_reshape),
            Rule(Concat, self._copy_parts),
            Rule(Words, self._gather_words),
        ]
        return rewrite(roots, rules, {}, on_kept=self._place)

    def _skip_arrange(self, op: Arrange, x: Tensor) -> Tensor | None:
        return x if self[x].in_memory and self[x].is_dense(op.order) else None

    def _arrange_for_reshape(self, op: Reshape, x: Tensor) -> Tensor | None:
        return None if self[x].reshaped(op.shape) else op(arranged(x))

    def _copy_parts(self, op: Concat, *parts: Tensor) -> Tensor | None:
        return None if isinstance(parts[0].op, Copy) else op(*(Copy()(part) for part in parts))

    def _gather_words(self, op: Words, x: Tensor) -> Tensor | None:
        view, count = self[x], op.infer(x).shape[op.axis]
        padding = Pad((0,) * x.ndim, replaced(x.shape, op.axis, count * op.depth))
        if view.in_memory and view.inner_axis == op.axis and not view.repeats:
            if padding.shape != x.shape:
                return op(padding(x))
            if x.dtype != op.element:
                return op(Cast(op.element)(x))
            if view.in_words(op.axis, op.depth):
                return None
        return Interleave(op.element, op.dtype, op.axis, padding, count, op.depth, 1)(x)

    def _place(self, node: Tensor) -> None:
        view = self[node] = self._view(node)
        if isinstance(node.op, Concat):
            for start, part in zip(node.op.starts(node.inputs), node.inputs, strict=True):
                starts = replaced((0,) * node.ndim, node.op.axis, start)
                self[part] = view.sliced(starts, part.shape)

    def _view(self, node: Tensor) -> View:
        views = [self[x] for x in node.inputs]
        match node.op:
            case Full():
                return View(node, node.shape, (0,) * node.ndim)
            case Reshape(shape):
                reshaped = views[0].reshaped(shape)
                assert reshaped
                return reshaped
            case Words() as words:
                in_words = views[0].in_words(words.axis, words.depth)
                assert in_words
                return in_words
            case Transpose(axes):
                strides = tuple(views[0].strides[axis] for axis in axes)
                return replace(views[0], shape=node.shape, strides=strides)
            case Broadcast(shape):
                old = zip(views[0].shape, views[0].strides, strict=True)
                strides = tuple(0 if dim == 1 else stride for dim, stride in old)
                return replace(views[0], shape=shape, strides=strides, whole=False)
            case Slice(starts, shape):
                return views[0].sliced(starts, shape)
            case AtStep(slot=slot):
                return views[0].at(slot)
            case Read() | Write() | ConcatOnTape() as taped:
                return replace(self._tape(taped.tape).at(taped.slot), slot=taped.slot)
            case Filled(tape=tape):
                return self._tape(tape)
            case Arrange(order):
                return View.dense(node, order)
            case Anchor() as anchor:
                return View.dense(node, anchor.order(node.ndim) or preferred_order(views[:1]))
            case Fold():
                return View.dense(node, (0, *(axis + 1 for axis in preferred_order(views))))
            case Elementwise() | Concat() | PoolPass():
                return View.dense(node, preferred_order(views))
        return View.dense(node, preferred_order(views[:1]) if views and node.ndim > 2 else None)


def preferred_order(views: Sequence[View]) -> Order:
    """The axis order for a result of these operands.

    It is that of the first one that is neither broadcast nor row-major, since a kernel asked for
    that layout. Otherwise it is row-major.
    """
    for view in views:
        ranked = [axis for axis in view.order if view.shape[axis] != 1]
        if ranked != sorted(ranked) and all(view.strides[axis] != 0 for axis in ranked):
            return view.order
    return tuple(range(len(views[0].shape)))
