"""Checks on bottoms and settings that several families make."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.core.sizes import Dim, product
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor


def require_images(ctx: LayerContext, *xs: Tensor) -> None:
    for x in xs:
        if x.ndim != 4:
            message = f"it needs (batch, channels, height, width), but a bottom has shape {x.shape}"
            raise ctx.error(message, "bottom", "reshape that bottom to 4 axes")


def require_channels(ctx: LayerContext, x: Tensor) -> None:
    if x.ndim < 2:
        message = f"it needs a bottom with a batch and channels, but that has shape {x.shape}"
        raise ctx.error(message, "bottom", "reshape the bottom to 2 or more axes")


def require_positive(ctx: LayerContext, block: str, *names: str) -> None:
    """Raise unless every value of these fields of `block` is positive and finite."""
    for name in names:
        given = getattr(getattr(ctx.proto, block), name)
        for value in [given] if isinstance(given, int | float) else given:
            if not 0 < value < math.inf:
                raise ctx.error(f"{name} is {value:g}", f"{block}.{name}", "set it above 0")


def given(ctx: LayerContext, block: str, *names: str) -> list[str]:
    """The names, among these singular fields of `block`, that the prototxt sets."""
    return [name for name in names if getattr(ctx.proto, block).HasField(name)]


def require_shape(x: Tensor, shape: Sequence[Dim], what: str, fix: str) -> Tensor:
    """`x` in this shape, whose count it must have. `what` names it, as "the labels"."""
    message = f"{what} have shape {{}}, which does not fit {{}}"
    require_equal(x.size, product(shape), message, x.shape, tuple(shape), fix=fix)
    return x.reshape(shape)


def require_choice(ctx: LayerContext, block: str, name: str, *choices: object) -> None:
    if (value := getattr(getattr(ctx.proto, block), name)) not in choices:
        fix = f"use {' or '.join(map(repr, choices))}"
        raise ctx.error(f"{name} is {value!r}, which is not supported", f"{block}.{name}", fix)


def require_rows(shape: Sequence[Dim], width: int, what: str) -> None:
    """Raise unless the last axis of `shape` has `width` numbers. `what` names the blob."""
    message = f"the {what} have shape {{}}"
    fix = f"give rows of {width} numbers, as SSD's layers do"
    require_equal(shape[-1] if shape else 0, width, message, tuple(shape), fix=fix)
