"""FlowNet's layers, as OpenCV runs them. Resample is with the other resizing layers."""

from __future__ import annotations

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.forks.checks import require_images
from dragonlite.caffe.forks.flownet.layers import accumulated, correlated, largest_size, warped
from dragonlite.caffe.forks.opencv.importer import Imported, own_layer
from dragonlite.core.sizes import constant_shape
from dragonlite.graph.tensor import Tensor


@own_layer("Correlation", bottoms=2)
def _correlation(ctx: LayerContext, layer: Imported, a: Tensor, b: Tensor) -> Tensor:
    require_images(ctx, a, b)
    sizes = {"pad": 0, "kernel_size": 0, "max_displacement": 0, "stride_1": 1, "stride_2": 1}
    pad, kernel, reach, stride, step = (layer.extras.get(*setting) for setting in sizes.items())
    return correlated(a, b, pad, kernel, reach, stride, step)


@own_layer("FlowWarp", bottoms=2)
def _flow_warp(ctx: LayerContext, layer: Imported, image: Tensor, flow: Tensor) -> Tensor:
    require_images(ctx, image, flow)
    return warped(image, flow)


@own_layer("Accum", bottoms=(1, None))
def _accum(ctx: LayerContext, layer: Imported, *xs: Tensor) -> Tensor:
    """The bottoms' channels, resized to the largest bottom, to a stated size or to the last's."""
    require_images(ctx, *xs)
    extras = layer.extras
    stated = extras.get("top_height", 0), extras.get("top_width", 0)
    if extras.get("have_reference", False) and xs[1:]:
        xs, size = xs[:-1], xs[-1].shape[2:]
    else:
        size = largest_size(xs)
        if "stated" not in layer.decided:
            grows = all(a > b for a, b in zip(stated, constant_shape(size), strict=True))
            # OpenCV rounds down to size_divisible_by, and so always keeps the largest size.
            layer.decided["stated"] = not extras.get("size_divisible_by", 0) and grows
        size = stated if layer.decided["stated"] else size
    return accumulated(xs, size)


@own_layer("DataAugmentation", bottoms=1)
def _data_augmentation(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    """OpenCV's DataAugmentation, which only subtracts the batch's own mean.

    It ignores the stored means.
    """
    require_images(ctx, x)
    for shape in layer.stored:
        ctx.add_blob(shape)
    layer.extras.get("recompute_mean", 1)  # marks it as read, so that there is no warning
    per_pixel = layer.extras.get("mean_per_pixel", False)
    return x - x.mean(0 if per_pixel else (0, 2, 3), keepdims=True)
