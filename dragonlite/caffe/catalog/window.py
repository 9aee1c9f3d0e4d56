"""The settings that convolution and pooling spell alike."""

from __future__ import annotations

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.errors import blaming
from dragonlite.graph.primitives.window import per_axis
from dragonlite.proto import Message

_DEFAULTS = {"stride": 1, "pad": 0, "dilation": 1}


def window_setting(ctx: LayerContext, block: str, name: str, rank: int) -> tuple[int, ...]:
    """A size for each spatial axis, from `name` or from its _h and _w fields."""
    p: Message = getattr(ctx.proto, block)
    stem, field = name.removesuffix("_size"), name
    pair = [f"{stem}_{axis}" for axis in "hw" if hasattr(p, f"{stem}_{axis}")]
    values = getattr(p, name)
    if isinstance(values, int):
        values = [values] if p.HasField(name) else []
    if given := [half for half in pair if p.HasField(half)]:
        field = given[0]
        if values or rank != 2:
            message = f"{' and '.join(pair)} are for 2-d layers that do not set {name}"
            raise ctx.error(message, f"{block}.{field}", f"keep only {name}")
        values = [getattr(p, half) for half in pair]
    if not values and rank and name not in _DEFAULTS:
        raise ctx.error(f"it has no {name}", block, f"set {name}, or {' and '.join(pair)}")
    with blaming(ctx.origin(f"{block}.{field}")):
        return per_axis(list(values) or _DEFAULTS.get(name, 1), rank, name, int(name != "pad"))
