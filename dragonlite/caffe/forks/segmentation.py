"""The resizing layers of PSPNet, SegNet and MobileNet-YOLO."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import given, require_images, require_positive
from dragonlite.core.sizes import Shape, product
from dragonlite.graph.checks import CheckedIndices
from dragonlite.graph.primitives.gather import ScatterAdd
from dragonlite.graph.primitives.views import Slice
from dragonlite.graph.requirements import require_at_least, require_same_shape
from dragonlite.graph.tensor import Tensor


@layer("Interp", bottoms=(1, 2), tops=1, constants=[1])
def interp(ctx: LayerContext, x: Tensor, like: Tensor | None = None) -> Tensor:
    block, p = "interp_param", ctx.proto.interp_param
    require_images(ctx, x)
    for name in ("pad_beg", "pad_end"):
        if getattr(p, name) > 0:
            raise ctx.error(f"{name} is positive", f"{block}.{name}", "it can only crop: use -n")
    cropped = tuple(size + p.pad_beg + p.pad_end for size in x.shape[2:])
    for length in cropped:
        message = "pad_beg and pad_end leave nothing of shape {}"
        require_at_least(length, 1, message, x.shape, fix="crop less, or use a larger input")

    factors, sized = given(ctx, block, "zoom_factor", "shrink_factor"), p.height and p.width
    if like is not None:
        require_images(ctx, like)
        size = like.shape[2:]
    elif len(factors) == 1 or (factors and not sized):  # PSPNet's order of precedence
        require_positive(ctx, block, *factors)
        size = tuple((length - 1) // p.shrink_factor * p.zoom_factor + 1 for length in cropped)
    elif sized:
        require_positive(ctx, block, "height", "width")
        size = p.height, p.width
    else:
        fix = "set zoom_factor, shrink_factor, or both height and width"
        raise ctx.error("it has no size for its top", block, fix)
    x = Slice((0, 0, -p.pad_beg, -p.pad_beg), x.shape[:2] + cropped)(x)
    return ops.resize_bilinear(x, size, align_corners=True)


def _upsampled_size(ctx: LayerContext, x: Tensor, default_scale: int) -> Shape:
    block, p = "upsample_param", ctx.proto.upsample_param
    if given(ctx, block, "upsample_h", "upsample_w"):
        require_positive(ctx, block, "upsample_h", "upsample_w")
        return p.upsample_h, p.upsample_w
    require_positive(ctx, block, "scale")
    scales = [p.scale if p.HasField("scale") else default_scale] * 2
    if given(ctx, block, "scale_h", "scale_w"):
        if p.HasField("scale"):
            message = "it has scale as well as scale_h or scale_w"
            raise ctx.error(message, f"{block}.scale", "keep scale, or the other two")
        require_positive(ctx, block, "scale_h", "scale_w")
        scales = [p.scale_h, p.scale_w]
    return x.shape[2] * scales[0] - int(p.pad_out_h), x.shape[3] * scales[1] - int(p.pad_out_w)


@layer("Upsample", bottoms=(1, 2), tops=1, constants=[1], discontinuous=True)
def upsample(ctx: LayerContext, x: Tensor, mask: Tensor | None = None) -> Tensor:
    """`x` enlarged: by repeating pixels or, given max pooling's mask, by unpooling."""
    require_images(ctx, x)
    if mask is None:
        return ops.resize_nearest(x, _upsampled_size(ctx, x, 1))
    return unpooled(x, mask, _upsampled_size(ctx, x, 2))


def unpooled(x: Tensor, mask: Tensor, size: Shape) -> Tensor:
    """Images of this `size`, with each value of `x` at the pixel that max pooling's mask names."""
    message, fix = "its bottoms have shapes {} and {}", "give the mask of the matching pooling"
    require_same_shape(x.shape, mask.shape, message, x.shape, mask.shape, fix=fix)
    fix = "set upsample_h and upsample_w to the size of the pooling layer's bottom"
    check = CheckedIndices(product(size), None, "mask index", "pixels in the top", fix)
    values = ops.flatten(x, 2)
    # Where windows overlap, two can name one pixel. SegNet then keeps the later value.
    scatter = ScatterAdd(2, product(size), overwrite=True)
    return scatter(values, check.whole_numbers(mask.reshape(values.shape))).reshape(
        x.shape[:2] + size
    )
