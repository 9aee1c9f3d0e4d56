"""Colorful image colorization (richzhang/colorization): colour spaces, and soft targets."""

from __future__ import annotations

import numpy as np

from dragonlite import ops
from dragonlite.caffe.catalog.loss import shaped_like
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_channels
from dragonlite.caffe.forks.gradients import with_gradient
from dragonlite.core.memory import Array
from dragonlite.core.sizes import product, replaced
from dragonlite.graph.requirements import require_equal
from dragonlite.graph.tensor import Tensor

_RGB_TO_XYZ = np.array(
    [
        [0.4124564, 0.3575761, 0.1804375],
        [0.2126729, 0.7151522, 0.0721750],
        [0.0193339, 0.1191920, 0.9503041],
    ]
)
# The fork's white, whose first number has two digits of D65's swapped.
_WHITE = np.array([0.95074, 1.0, 1.08883])
_F_TO_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
_LAB_SHIFT = np.array([[16], [0], [0]], np.float32)
# Each conversion is a step along this chain.
_CHAIN = ("Gray", "RGB", "XYZ", "Lab")


def _mixed(matrix: Array, x: Tensor) -> Tensor:
    """`matrix` applied to the channels of `x`, which has the shape (images, channels, pixels)."""
    return (Tensor.of(matrix.astype(np.float32)[..., None]) * x[:, None]).sum(2)


def _power_above(x: Tensor, knee: float, power: float) -> Tensor:
    """`x ** power` above `knee`. Below it, the value and the gradient stay finite."""
    return ops.pow(ops.maximum(x, knee), power)


def _step(x: Tensor, start: str, end: str) -> Tensor:
    match start, end:
        case "Gray", "RGB":
            return ops.tile(x, (1, 3, 1))
        case "RGB", "Gray":
            return _mixed(_RGB_TO_XYZ[1:2], x)
        case "RGB", "XYZ":
            curved = _power_above((x / 255 + 0.055) / 1.055, 0.09, 2.4)
            return _mixed(_RGB_TO_XYZ, ops.where(x / 255 <= 0.04045, x / 255 / 12.92, curved))
        case "XYZ", "RGB":
            x = _mixed(np.linalg.inv(_RGB_TO_XYZ), x)
            return (
                ops.where(
                    x <= 0.0031308, x * 12.92, 1.055 * _power_above(x, 0.003, 1 / 2.4) - 0.055
                )
                * 255
            )
        case "XYZ", "Lab":
            x = _mixed(np.diag(1 / _WHITE), x)
            x = ops.where(x > 0.008867, _power_above(x, 0.008, 1 / 3), (903.3 * x + 16) / 116)
            return _mixed(_F_TO_LAB, x) - Tensor.of(_LAB_SHIFT)
    x = _mixed(np.linalg.inv(_F_TO_LAB), x + Tensor.of(_LAB_SHIFT))
    return _mixed(np.diag(_WHITE), ops.where(x > 0.206896, x * x * x, (116 * x - 16) / 903.3))


@layer("ColorConv", bottoms=1, tops=1)
def color_conv(ctx: LayerContext, x: Tensor) -> Tensor:
    require_channels(ctx, x)
    p = ctx.proto.color_conv_param
    start, end = (p.ColorSpace.Name(space) for space in (p.input, p.output))
    channels, fix = 1 if start == "Gray" else 3, "check the bottom, or color_conv_param's input"
    require_equal(x.shape[1], channels, f"a bottom of shape {{}} is not {start}", x.shape, fix=fix)
    y = x.reshape((x.shape[0], channels, product(x.shape[2:])))
    y = y[:, ::-1] if start == "BGR" else y
    first, last = (_CHAIN.index(name.replace("BGR", "RGB")) for name in (start, end))
    way = 1 if last > first else -1
    for here in range(first, last, way):
        y = _step(y, _CHAIN[here], _CHAIN[here + way])
    return (y[:, ::-1] if end == "BGR" else y).reshape(replaced(x.shape, 1, y.shape[1]))


@layer("SoftmaxCrossEntropyLoss", bottoms=2, tops=1, loss=True, constants=[1], softmax=True)
def softmax_cross_entropy_loss(ctx: LayerContext, scores: Tensor, truth: Tensor) -> Tensor:
    """The KL divergence of the softmax from soft targets.

    As in the fork, the gradient assumes that the targets add up to 1.
    """
    targets = shaped_like(scores, truth)
    logs = ops.log_softmax(scores, ctx.proto.softmax_param.axis)
    losses = ops.where(targets > 0, targets * (ops.log(targets) - logs), 0)
    count = scores.shape[0]
    return with_gradient(losses.sum() / count, scores, (ops.exp(logs) - targets) / count)
