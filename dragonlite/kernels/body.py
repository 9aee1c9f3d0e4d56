"""The body of a kernel: what a fused group computes at one index, inside whichever loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dragonlite.compiler.fusion import Group, takes_registers
from dragonlite.compiler.lowered import Fold
from dragonlite.compiler.plan import Plan
from dragonlite.core.sizes import Dim, product
from dragonlite.errors import DeviceError
from dragonlite.graph.tensor import Tensor
from dragonlite.kernels.elementwise import FORMULAS
from dragonlite.kernels.language import Kernel
from dragonlite.kernels.operand import Operand
from dragonlite.kernels.sources import source_for
from dragonlite.kernels.values import Index, Value, unravel

#: An index into a group's shape, by axis. Axes that are left out are at 0.
Place = dict[int, Index]


@dataclass(frozen=True)
class Span:
    """A nest of loops, outermost first, with an axis and a trip count for each.

    A loop that covers several merged axes has the innermost as its axis, and runs past that axis's
    end.
    """

    axes: list[int]
    sizes: list[Dim]

    @property
    def count(self) -> Dim:
        return product(self.sizes)

    def place(self, flat: Value) -> Place:
        """The index of each loop at iteration `flat` of the whole nest."""
        return dict(zip(self.axes, unravel(flat, self.sizes), strict=True))

    def split_last(self) -> tuple[Span, int, Dim]:
        """The outer loops, and the axis and size of the innermost. With no loops, axis is -1."""
        if not self.axes:
            return self, -1, 1
        return Span(self.axes[:-1], self.sizes[:-1]), self.axes[-1], self.sizes[-1]


class Body:
    """Emits a fused group's loads, arithmetic and stores for one index of its shape.

    The loops around it come from a skeleton (a map or a fold), or from the group's anchor.
    """

    def __init__(self, k: Kernel, plan: Plan, group: Group):
        self.k = k
        self.group = group
        self.shape = group.shape
        self.order = group.loop_order(plan.layout)
        self.layout = plan.layout
        self._plan = plan
        self._operands: dict[Tensor, Operand] = {}

    def operand(self, node: Tensor) -> Operand:
        if node not in self._operands:
            self._operands[node] = Operand(self.k, self._plan, node, self.group.loop)
        return self._operands[node]

    @property
    def streams(self) -> bool:
        """Whether the group's tensors are large enough for `prefetch` to pay."""
        touched = self.group.reads if self.group.folds else self.group.stored
        return any(self.operand(x).streams for x in touched)

    def merged_axes(self, axes: Sequence[int]) -> list[list[int]]:
        """`axes` without those of size 1, in runs that are contiguous in every operand."""
        runs: list[list[int]] = []
        for axis in axes:
            if self.shape[axis] == 1:
                continue
            if not runs or not self._can_merge(runs[-1][-1], axis):
                runs.append([])
            runs[-1].append(axis)
        return runs

    def span(self, axes: Sequence[int]) -> Span:
        """The fewest loops that visit `axes`, outermost first."""
        runs = self.merged_axes(axes)
        return Span(
            [run[-1] for run in runs], [product(self.shape[a] for a in run) for run in runs]
        )

    def _can_merge(self, outer: int, inner: int) -> bool:
        """Whether one loop can cover both axes, since `inner` follows `outer` in all operands."""
        group, layout = self.group, self.layout
        if group.sources and group.anchor is None:
            return False  # a source needs each axis's own index
        users = [node for node in group.nodes if node is not group.anchor]
        touched = [x for node in users for x in node.inputs if x not in group.nodes] + group.stored
        shift = dict.fromkeys(group.folds, 1)  # a fold's result has an axis of shares first
        reduced = {axis for node in group.folds for axis in fold_of(node).reduce.axes}
        return all(
            layout[x].follows(outer + shift.get(x, 0), inner + shift.get(x, 0))
            for x in touched
            if not (x in shift and inner in reduced)
        )

    def index(self, place: Place) -> list[Index]:
        return [place.get(axis, 0) for axis in range(len(self.shape))]

    def evaluate(
        self,
        place: Place,
        anchor_value: Value | None = None,
        loaded: Mapping[Tensor, Value] | None = None,
    ) -> dict[Tensor, Value]:
        """The values at `place` of the group's nodes other than folds, and of the folds' inputs.

        `anchor_value` is the anchor's element there, and `loaded` has operands that the caller has
        read already.
        """
        k, index = self.k, self.index(place)
        values = dict(loaded or {})
        for node in self.group.nodes:
            op = node.op
            assert op is not None
            if takes_registers(node):
                for x in node.inputs:
                    if x not in values:
                        values[x] = self.operand(x)[index]
            if type(op) in FORMULAS:
                values[node] = FORMULAS[type(op)](k, op, *(values[x] for x in node.inputs))
            elif element := source_for(op):
                operands = map(self.operand, node.inputs)
                values[node] = element(k, op, list(map(k.value, index)), *operands)
            elif anchor_value is not None and node is self.group.anchor:
                values[node] = anchor_value
            elif not isinstance(op, Fold):
                raise DeviceError(
                    f"{type(op).__name__} has no kernel",
                    origin=node.origin,
                    fix="run it on the 'reference' device",
                )
            if node in values and node in self.group.stored:
                # Users in this kernel must see the value that those in others will load.
                values[node] = values[node].rounded_to(node.dtype)
        return values

    def prefetch(self, place: Place, ahead: int = 0) -> None:
        """Prefetch what the group reads and writes at `place`, or so many elements further on."""
        users = [node for node in self.group.nodes if takes_registers(node)]
        touched = {x: None for node in users for x in node.inputs if x not in self.group.nodes}
        index = [self.k.first_lane(self.k.value(i)) for i in self.index(place)]
        for x in [*touched, *(() if self.group.folds else self.group.stored)]:
            if self.layout[x].base in self._plan.buffers and not self.layout[x].repeats:
                there = self.operand(x).pointer + self.operand(x).offset(index) + ahead
                there.prefetch(to_write=x not in touched)

    def run(self, place: Place, anchor_value: Value | None = None) -> None:
        """Compute and store the group at `place`.

        Every load comes before the first store, so an output may overwrite an input.
        """
        values, index = self.evaluate(place, anchor_value), self.index(place)
        for node in self.group.stored:
            self.operand(node)[index] = values[node]


def fold_of(node: Tensor) -> Fold:
    assert isinstance(node.op, Fold)
    return node.op
