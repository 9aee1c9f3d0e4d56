"""FlowNet's augmentation of two images and the flow between them. It is compiled with the net."""

from __future__ import annotations

import numpy as np

from dragonlite import ops
from dragonlite.caffe.data.interpolation import resampled
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import (
    require_choice,
    require_images,
    require_positive,
    require_shape,
)
from dragonlite.caffe.forks.flownet.coefficients import NAMES, Draws, place_in_crop, source_of
from dragonlite.caffe.forks.flownet.colors import along_eigenvectors, recolored, with_effects
from dragonlite.caffe.forks.flownet.layers import pixel_grid, require_flow
from dragonlite.caffe.forks.gradients import passes_so_far
from dragonlite.core.dtypes import FLOAT32, INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, full
from dragonlite.ops.sampling import bilinear_at

_BLOCK = "augmentation_param"


def _table(coefficients: Tensor, images: Dim) -> Tensor:
    return require_shape(
        coefficients, (images, len(NAMES)), "the coefficients", "take them from DataAugmentation"
    )


def _as_top(table: Tensor) -> Tensor:
    return table.reshape((*table.shape, 1, 1))


def _augmented(ctx: LayerContext, x: Tensor, table: Tensor, draws: Draws) -> Tensor:
    p, (height, width) = ctx.proto.augmentation_param, x.shape[2:]
    crop = p.crop_height, p.crop_width
    for side, room in zip(crop, (height, width), strict=True):
        require_at_least(
            room, side, f"a crop of {crop} does not fit shape {{}}", x.shape, fix="crop less"
        )
    columns, rows = source_of(table[:, None, None], *pixel_grid(*crop), crop, x.shape[2:])
    y = bilinear_at(
        x,
        *(
            ops.clip(z, 0, full(side, (), FLOAT32) - 1.05)
            for z, side in ((columns, width), (rows, height))
        ),
    )
    if len(p.chromatic_eigvec) not in (0, 9):
        raise ctx.error(
            "chromatic_eigvec is incomplete", f"{_BLOCK}.chromatic_eigvec", "give 9 numbers"
        )
    if p.chromatic_eigvec:
        require_equal(
            x.shape[1],
            3,
            "colours need 3 channels, not shape {}",
            x.shape,
            fix="remove chromatic_eigvec",
        )
        y = along_eigenvectors(
            y, x, table, np.array(p.chromatic_eigvec, np.float32).reshape(3, 3), p.max_multiplier
        )
    elif others := [
        f.name for f, _ in p.ListFields() if f.name.startswith(("lmult", "sat", "col_", "ladd"))
    ]:
        raise ctx.error(
            f"{others[0]} needs chromatic_eigvec", f"{_BLOCK}.{others[0]}", "give its 9 numbers"
        )
    if ctx.first_sizes(x.shape[1:2]) == [3]:
        y = recolored(y, table, p.max_multiplier)
    return with_effects(y, table, draws.normal(y.shape), p.max_multiplier)


def _fitted_means(stored: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
    """The stored weights with the mean image resized, since nets are trained on crops."""
    if len(stored) == len(shapes) == 3 and stored[1].ndim == 4 and stored[1].size:
        return [stored[0], resampled(stored[1][0], shapes[1][2], shapes[1][3])[None], stored[2]]
    return stored[: len(shapes)]


@layer("DataAugmentation", (1, 2), (1, 2), constants=[0, 1], adapts_weights=_fitted_means)
def data_augmentation(
    ctx: LayerContext, x: Tensor, coefficients: Tensor | None = None
) -> list[Tensor]:
    """A random crop of each image less the mean, and the coefficients that made it.

    A second bottom gives the coefficients, in place of random ones.
    """
    require_images(ctx, x)
    p, counter = ctx.proto.augmentation_param, ctx.add_blob((1, 1, 1, 1), gradient=False)
    ctx.update(counter, passes := counter + 1)
    table = (
        full(0, (x.shape[0], len(NAMES)), FLOAT32)
        if coefficients is None
        else _table(coefficients, x.shape[0])
    )
    if p.crop_height and p.crop_width:
        draws = Draws(ctx, passes.reshape(()))
        if coefficients is None:
            table = draws.coefficients(table, (p.crop_height, p.crop_width), x.shape[2:])
        x = _augmented(ctx, x, table, draws)
    if p.recompute_mean:
        image, color = (
            ctx.add_blob((1, x.shape[1], *sides), gradient=False) for sides in (x.shape[2:], (1, 1))
        )
        learns = passes <= p.recompute_mean
        latest = image + (x.mean(0, keepdims=True) - image) / passes
        means = (
            ops.where(learns, latest, image),
            ops.where(learns, latest.mean((2, 3), keepdims=True), color),
        )
        ctx.update(image, means[0])
        ctx.update(color, means[1])
        x = x - means[not p.mean_per_pixel]
    elif len(p.mean) == 3 and not p.mean_per_pixel:
        x = x - along(Tensor.of(np.array(p.mean, np.float32)), 1, 4)
    return [x, _as_top(table)][: ctx.top_count]


@layer("GenerateAugmentationParameters", (0, 3), 1, constants=range(3))
def generate_parameters(ctx: LayerContext, *bottoms: Tensor) -> Tensor:
    """Coefficients for a second image, from those of the first, that image, and its crop."""
    p = ctx.proto.augmentation_param
    require_choice(ctx, _BLOCK, "mode", "add", "replace", "regenerate")
    require_images(ctx, *bottoms)
    images = bottoms[0].shape[0] if bottoms else p.num
    size = p.bottomheight, p.bottomwidth
    crop = p.crop_height, p.crop_width
    from_image = len(bottoms) == 1 and max(ctx.first_sizes(bottoms[0].shape[2:])) > 1
    if len(bottoms) == 3:
        size, crop = _sides(bottoms[1]), _sides(bottoms[2])
    elif from_image:
        size = _sides(bottoms[0])
    afresh = p.mode == "regenerate" or from_image or not bottoms
    table = full(0, (images, len(NAMES)), FLOAT32) if afresh else _table(bottoms[0], images)
    return _as_top(
        Draws(ctx, passes_so_far(ctx) + 1).coefficients(table, crop, size, p.mode == "add")
    )


@layer("FlowAugmentation", bottoms=3, tops=1, constants=range(3))
def flow_augmentation(ctx: LayerContext, flow: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The flow between two images' crops, from that between the images and their coefficients."""
    require_images(ctx, flow)
    require_flow(flow, flow)
    require_positive(ctx, _BLOCK, "crop_height", "crop_width")
    p, (images, _, height, width) = ctx.proto.augmentation_param, flow.shape
    first, second = (_table(table, images)[:, None, None] for table in (first, second))
    crop, (x, y) = (p.crop_height, p.crop_width), pixel_grid(p.crop_height, p.crop_width)
    columns, rows = source_of(first, x, y, crop, (height, width))
    nearest = ops.clip((rows + 0.5).astype(INT64), 0, height - 1) * width + ops.clip(
        (columns + 0.5).astype(INT64), 0, width - 1
    )
    moves = Gather(2)(ops.flatten(flow, 2), nearest.reshape((images, 1, -1))).reshape(
        (images, 2, *crop)
    )
    columns, rows = place_in_crop(
        second, columns + moves[:, 0], rows + moves[:, 1], crop, (height, width)
    )
    return ops.stack([columns - x, rows - y], 1)


def _sides(images: Tensor) -> tuple[Dim, Dim]:
    return images.shape[2], images.shape[3]
