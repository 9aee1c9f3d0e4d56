"""SSD's prior boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import given, require_images, require_positive
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.graph.primitives.views import narrow
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, full
from dragonlite.proto import Message

_PRIOR = "prior_box_param"


def _pair(ctx: LayerContext, both: str, stem: str) -> tuple[float, float] | None:
    """A width and a height: from the field `both`, or from `<stem>_w` and `<stem>_h`."""
    p, names = ctx.proto.prior_box_param, (f"{stem}_w", f"{stem}_h")
    if not given(ctx, _PRIOR, *names):
        names = (both, both)
        if not p.HasField(both):
            return None
    elif p.HasField(both):
        message = f"it has {both} as well as {stem}_h or {stem}_w"
        raise ctx.error(message, f"{_PRIOR}.{both}", f"keep {both}, or the other two")
    require_positive(ctx, _PRIOR, *names)
    return getattr(p, names[0]), getattr(p, names[1])


def box_sizes(ctx: LayerContext, cut: bool) -> list[tuple[float, float]]:
    """The width and height of each box of a cell. `cut` truncates the stated sizes, as SSD does."""
    p = ctx.proto.prior_box_param
    if not p.min_size:
        raise ctx.error("it has no min_size", _PRIOR, "set min_size, in pixels")
    require_positive(ctx, _PRIOR, "min_size", "aspect_ratio", "variance")
    if p.max_size and not (
        len(p.max_size) == len(p.min_size)
        and all(low < high < math.inf for low, high in zip(p.min_size, p.max_size, strict=True))
    ):
        message = f"max_size {list(p.max_size)} does not go with min_size {list(p.min_size)}"
        raise ctx.error(message, f"{_PRIOR}.max_size", "give a larger one for each, or none")
    ratios = [1.0]
    for ratio in p.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if p.flip else [ratio]
    sizes: list[tuple[float, float]] = []
    least, most = ([int(x) if cut else x for x in sides] for sides in (p.min_size, p.max_size))
    for index, side in enumerate(least):
        sizes.append((side, side))
        if p.max_size:
            middle = math.sqrt(side * most[index])
            sizes.append((middle, middle))
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def _cell_table(p: Message, sizes: Sequence[tuple[float, float]], shifts: ArrayLike) -> Array:
    """Three arrays over a cell's numbers: a mask of the xs, one of the ys, and what to add."""
    table = np.zeros((3, 2, len(sizes), 4), np.float32)
    table[0, 0, :, 0::2] = table[1, 0, :, 1::2] = 1
    table[2, 0] = np.tile(sizes, 2) * [-0.5, -0.5, 0.5, 0.5] + np.tile(shifts, 2)
    table[2, 1] = list(p.variance) or 0.1
    return table.reshape(3, 2, 1, 1, -1)


@layer("PriorBox", bottoms=2, tops=1, constants=[0, 1])
def prior_box(ctx: LayerContext, features: Tensor, image: Tensor) -> Tensor:
    offset = ctx.proto.prior_box_param.offset
    return priors(ctx, features, image, box_sizes(ctx, cut=True), (offset, offset))


def priors(
    ctx: LayerContext,
    features: Tensor,
    image: Tensor,
    sizes: Sequence[tuple[float, float]],
    offset: tuple[float, float],
    shifts: ArrayLike = (0, 0),
) -> Tensor:
    """Boxes of these `sizes` at an `offset` in each cell of `features`, and then their variances.

    `shifts` moves each box further, in pixels. Only the bottoms' sizes are read.
    """
    p = ctx.proto.prior_box_param
    if len(p.variance) not in (0, 1, 4):
        raise ctx.error(f"it has {len(p.variance)} variances", f"{_PRIOR}.variance", "give 1 or 4")
    fixed, steps = _pair(ctx, "img_size", "img"), _pair(ctx, "step", "step")
    require_images(ctx, features, *([] if fixed else [image]))
    rows, columns = features.shape[2:]
    width, height = (full(size, (), FLOAT32) for size in fixed or image.shape[:1:-1])
    step_x, step_y = steps or (width / columns, height / rows)
    x = along((arange(columns).astype(FLOAT32) + offset[0]) * step_x, 2, 4)
    y = along((arange(rows).astype(FLOAT32) + offset[1]) * step_y, 1, 4)

    table = ctx.constant(lambda: _cell_table(p, sizes, shifts))
    is_x, is_y, added = (narrow(table, 0, i, 1).reshape(table.shape[1:]) for i in range(3))
    is_box = is_x + is_y > 0
    boxes = (x * is_x + y * is_y + added) / (width * is_x + height * is_y + (1 - is_x - is_y))
    if p.clip:
        boxes = ops.where(is_box, ops.clip(boxes, 0, 1), boxes)
    return boxes.reshape((1, 2, rows * columns * len(sizes) * 4))


def interleaved(parts: Sequence[Tensor]) -> Tensor:
    """Several sets of priors as one: the first box of each set, then the second, and so on."""
    if len(parts) == 1:
        return parts[0]
    return ops.concat([part.reshape((1, 2, -1, 4)) for part in parts], 3).reshape((1, 2, -1))


def stated_sizes(ctx: LayerContext) -> list[tuple[float, float]]:
    """The boxes that `width` and `height` give one by one."""
    p = ctx.proto.prior_box_param
    if len(p.width) != len(p.height):
        message = f"it has {len(p.width)} width and {len(p.height)} height"
        raise ctx.error(message, _PRIOR, "give as many of one as of the other")
    return list(zip(p.width, p.height, strict=True))
