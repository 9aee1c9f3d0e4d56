"""The GPU's loops around a fused group: which thread takes which elements."""

from __future__ import annotations

from collections.abc import Callable

from dragonlite.kernels.body import Body, Place
from dragonlite.kernels.language import Processor
from dragonlite.kernels.values import Value

#: For the shared kernels that bring their own loops, and give a thread one element at a time.
SCALAR = Processor(lanes=1, grain=64, shares=1024, has_math=True)


def emit_map(body: Body, anchor_at: Callable[[Body, Place], Value]) -> None:
    span = body.span(body.order)
    (flat,) = body.k.split_tasks(span.count)
    place = span.place(body.k.value(flat))
    body.run(place, anchor_at(body, place))
