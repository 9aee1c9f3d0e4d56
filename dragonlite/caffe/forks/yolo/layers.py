"""The layers that every port of Darknet has."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_images, require_positive
from dragonlite.caffe.forks.segnet import upsampled_size
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor


def reorganized(x: Tensor, stride: int, reverse: bool = False) -> Tensor:
    """`x` with pixels traded for channels, or the reverse, in Darknet's own peculiar order."""
    batch, channels, height, width = x.shape
    rows, square = channels * height // stride**2, stride**2
    fix = "make stride divide the height and the width, and its square the channels"
    for size, unit in [
        (channels, square),
        *([] if reverse else [(height, stride), (width, stride)]),
    ]:
        require_equal(
            size // unit * unit,
            size,
            f"a stride of {stride} does not fit shape {{}}",
            x.shape,
            fix=fix,
        )
    if reverse:
        blocks = x.reshape((batch, stride, stride, rows, width)).transpose((0, 3, 1, 4, 2))
        return blocks.reshape((batch, channels // square, height * stride, width * stride))
    blocks = x.reshape((batch, rows, stride, width, stride)).transpose((0, 2, 4, 1, 3))
    return blocks.reshape((batch, channels * square, height // stride, width // stride))


@layer("Reorg", bottoms=1, tops=1)
def reorg(ctx: LayerContext, x: Tensor) -> Tensor:
    require_images(ctx, x)
    require_positive(ctx, "reorg_param", "stride")
    return reorganized(x, ctx.proto.reorg_param.stride, ctx.proto.reorg_param.reverse)


@layer("Upsample", bottoms=1, tops=1, discontinuous=True)
def upsample(ctx: LayerContext, x: Tensor) -> Tensor:
    require_images(ctx, x)
    return ops.resize_nearest(x, upsampled_size(ctx, x, 1))
