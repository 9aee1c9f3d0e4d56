"""FlowNet's layers, as OpenCV runs them. Resample is with the other resizing layers."""

from __future__ import annotations

import functools

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.forks.checks import require_images
from dragonlite.core.sizes import constant_shape, larger
from dragonlite.dnn.importer import Imported, own_layer
from dragonlite.graph.primitives.gather import Gather, take_unchecked
from dragonlite.graph.primitives.views import Slice, narrow
from dragonlite.graph.requirements import require_at_least, require_same_shape
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange, full


@own_layer("Correlation", bottoms=2)
def _correlation(ctx: LayerContext, layer: Imported, a: Tensor, b: Tensor) -> Tensor:
    """For each displacement, a channel with the mean product of a patch of `a` and one of `b`."""
    require_images(ctx, a, b)
    require_same_shape(a.shape, b.shape, "its bottoms have shapes {} and {}", a.shape, b.shape)
    extras = layer.extras
    pad, kernel, reach = (
        extras.get(name, 0) for name in ("pad", "kernel_size", "max_displacement")
    )
    stride, step = extras.get("stride_1", 1), extras.get("stride_2", 1)
    if kernel % 2 == 0 or min(kernel, stride, step, reach + 1, pad + 1) < 1:
        fix = "give an odd kernel_size, strides from 1, and a pad and max_displacement from 0"
        raise ctx.error("its sizes are out of range", fix=fix)
    a, b = (ops.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) for x in (a, b))
    inner = [size - 2 * reach for size in a.shape[2:]]
    for size in inner:
        require_at_least(size, kernel, "no patch fits in shape {}", a.shape, fix="raise pad")
    shape = (*a.shape[:2], *inner)
    centre = Slice((0, 0, reach, reach), shape)(a)
    starts = range(reach % step, 2 * reach + 1, step)
    # Gathering the columns for all displacements at once keeps the graph small.
    columns = along(arange(len(starts)) * step + starts[0], 0, 2) + arange(inner[1])
    rows = []
    for top in starts:
        moved = take_unchecked(narrow(b, 2, top, inner[0]), columns, 3)
        rows.append((moved * ops.expand_dims(centre, 3)).mean(1).transpose((0, 2, 1, 3)))
    return ops.avg_pool(ops.concat(rows, 1), kernel, stride, ceil_mode=False)


@own_layer("FlowWarp", bottoms=2)
def _flow_warp(ctx: LayerContext, layer: Imported, image: Tensor, flow: Tensor) -> Tensor:
    """Each pixel is read, bilinearly, from where the flow points. Outside the image it is 0."""
    require_images(ctx, image, flow)
    batch, _, height, width = image.shape
    wanted = batch, 2, height, width
    require_same_shape(flow.shape, wanted, "the flow has shape {}, not {}", flow.shape, wanted)
    inside, neighbours = [], []
    for channel, axis in ((1, 2), (0, 3)):
        size = image.shape[axis]
        place = narrow(flow, 1, channel, 1) + along(arange(size).astype(flow.dtype), axis, 4)
        inside.append((place >= 0) & (place < full(size, (), flow.dtype)))
        place = ops.where(inside[-1], place, 0)
        before, share = place.astype("int64"), place - ops.floor(place)
        neighbours.append([(before, 1 - share), (ops.minimum(before + 1, size - 1), share)])
    pixels, flat = [], ops.flatten(image, 2)
    for row, row_share in neighbours[0]:
        for column, column_share in neighbours[1]:
            index = ops.flatten(row * width + column, 2)
            pixels.append(Gather(2)(flat, index).reshape(image.shape) * row_share * column_share)
    return ops.where(inside[0] & inside[1], sum(pixels[1:], pixels[0]), 0)


@own_layer("Accum", bottoms=(1, None))
def _accum(ctx: LayerContext, layer: Imported, *xs: Tensor) -> Tensor:
    """The bottoms' channels, resized to the largest bottom, to a stated size or to the last's."""
    require_images(ctx, *xs)
    extras = layer.extras
    stated = extras.get("top_height", 0), extras.get("top_width", 0)
    if extras.get("have_reference", False) and xs[1:]:
        xs, size = xs[:-1], xs[-1].shape[2:]
    else:
        size = tuple(functools.reduce(larger, (x.shape[axis] for x in xs)) for axis in (2, 3))
        if "stated" not in layer.decided:
            grows = all(a > b for a, b in zip(stated, constant_shape(size), strict=True))
            # OpenCV rounds down to size_divisible_by, and so always keeps the largest size.
            layer.decided["stated"] = not extras.get("size_divisible_by", 0) and grows
        size = stated if layer.decided["stated"] else size
    return ops.concat([ops.resize_bilinear(x, size, align_corners=True) for x in xs], 1)


@own_layer("DataAugmentation", bottoms=1)
def _data_augmentation(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    """All that OpenCV does is to subtract the batch's own mean. It ignores the stored ones."""
    require_images(ctx, x)
    for shape in layer.stored:
        ctx.add_blob(shape)
    layer.extras.get("recompute_mean", 1)
    per_pixel = layer.extras.get("mean_per_pixel", False)
    return x - x.mean(0 if per_pixel else (0, 2, 3), keepdims=True)
