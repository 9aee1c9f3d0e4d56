"""Turns each group of a plan into a kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dragonlite.compiler.fusion import Group
from dragonlite.compiler.lowered import Anchor
from dragonlite.compiler.plan import Plan
from dragonlite.kernels.body import Body
from dragonlite.kernels.language import Kernel, Processor
from dragonlite.kernels.skeletons import emit_fold, emit_map
from dragonlite.kernels.transposing import Crossing, emit_crossing


class Tiled(Anchor):
    """An anchor whose kernel is written in the kernel language, with loops of its own."""

    if TYPE_CHECKING:

        @property
        def emit(self) -> Callable[..., None]:
            """`emit(body, *operands)`: compute each element once, and hand it to `body.run`."""


@dataclass
class Statistics:
    #: Kernels traced by this process. A new input size must not add to it.
    traced: int = 0


statistics = Statistics()


def trace(plan: Plan, group: Group, processor: Processor) -> Kernel:
    """The kernel of one group: its anchor's loops, or those of a fold, a transpose or a map."""
    statistics.traced += 1
    body = Body(Kernel(processor), plan, group)
    if (anchor := group.anchor) is not None:
        assert isinstance(anchor.op, Tiled)
        anchor.op.emit(body, *map(body.operand, anchor.inputs))
    elif group.folds:
        emit_fold(body)
    elif crossing := Crossing.of(body):
        emit_crossing(body, crossing)
    else:
        emit_map(body)
    return body.k
