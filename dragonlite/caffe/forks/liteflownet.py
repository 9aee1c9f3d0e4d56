"""LiteFlowNet (twhui/LiteFlowNet), whose other layers are FlowNet's."""

from __future__ import annotations

from dragonlite import ops
from dragonlite.caffe.catalog.arithmetic import exp
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_channels, require_images
from dragonlite.caffe.forks.flownet.layers import pixel_grid, require_flow
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.sampling import bilinear_at


@layer("Grid", bottoms=1, tops=1, constants=[0])
def grid(ctx: LayerContext, x: Tensor) -> Tensor:
    """Each pixel's column and row."""
    require_images(ctx, x)
    return ops.stack(
        [places.broadcast_to((x.shape[0], *x.shape[2:])) for places in pixel_grid(*x.shape[2:])], 1
    )


@layer("Warp", bottoms=2, tops=1)
def warp(ctx: LayerContext, x: Tensor, places: Tensor) -> Tensor:
    require_images(ctx, x, places)
    require_flow(places, x)
    return bilinear_at(x, places[:, 0], places[:, 1])


@layer("NegSquare", bottoms=1, tops=1)
def neg_square(ctx: LayerContext, x: Tensor) -> Tensor:
    return -(x * x)


@layer("ExpMax", bottoms=1, tops=1)
def exp_max(ctx: LayerContext, x: Tensor) -> Tensor:
    """Exp of each value less the largest in its pixel.

    The fork subtracts that only in the first image; here every image is treated alike.
    """
    require_channels(ctx, x)
    return exp(ctx, x - ops.stop_gradient(x.max(1, keepdims=True)))
