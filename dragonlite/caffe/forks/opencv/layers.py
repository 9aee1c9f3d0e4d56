"""The activations and the resizing layers that OpenCV reads in a prototxt, and Caffe lacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.forks.checks import require_images
from dragonlite.caffe.forks.opencv.importer import Imported, own_layer
from dragonlite.caffe.forks.opencv.settings import Extras
from dragonlite.caffe.forks.segnet import unpooled
from dragonlite.caffe.forks.yolo.layers import reorganized
from dragonlite.core.memory import Array
from dragonlite.graph.op import Spec
from dragonlite.graph.tensor import Tensor

_SELU_ALPHA, _SELU_GAMMA = 1.6732632, 1.050701


def _shrink(x: Tensor, extras: Extras) -> Tensor:
    moved = x - ops.sign(x) * extras.get("bias", 0.0)
    return ops.where(ops.abs(x) > extras.get("lambd", 0.5), moved, 0)


def _celu(x: Tensor, extras: Extras) -> Tensor:
    alpha = extras.get("alpha", 1.0)
    return ops.elu(x / alpha) * alpha


_ACTIVATIONS: dict[str, Callable[[Tensor, Extras], Tensor]] = {
    "Mish": lambda x, _: x * ops.tanh(ops.softplus(x)),
    "HardSwish": lambda x, _: x * ops.clip(x / 6 + 0.5, 0, 1),
    "HardSigmoid": lambda x, p: ops.clip(x * p.get("alpha", 0.2) + p.get("beta", 0.5), 0, 1),
    "Gelu": lambda x, _: ops.gelu(x),
    "GeluApproximation": lambda x, _: ops.gelu(x, "tanh"),
    "Erf": lambda x, _: ops.erf(x),
    "Round": lambda x, _: ops.round(x),
    "Selu": lambda x, p: ops.elu(x, p.get("alpha", _SELU_ALPHA)) * p.get("gamma", _SELU_GAMMA),
    "Celu": _celu,
    "ThresholdedRelu": lambda x, p: ops.where(x > p.get("alpha", 1.0), x, 0),
    "Shrink": _shrink,
    "Softplus": lambda x, _: ops.softplus(x),
    "Softsign": lambda x, _: x / (1 + ops.abs(x)),
    "Reciprocal": lambda x, _: 1 / x,
    "Sqrt": lambda x, _: ops.sqrt(x),
    "Sign": lambda x, _: ops.sign(x),
    "Ceil": lambda x, _: ops.ceil(x),
    "Floor": lambda x, _: ops.floor(x),
    "Not": lambda x, _: ops.floor(1 - x),
    "Sin": lambda x, _: ops.sin(x),
    "Cos": lambda x, _: ops.cos(x),
}


# These have no primitive, and are too rare in Caffe's nets to deserve one.
_ON_THE_HOST: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(np, name.lower()) for name in ("Tan", "Sinh", "Cosh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
}


@dataclass(frozen=True)
class _HostActivation(LayerOp):
    function: Callable[[Array], Array]

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        return shapes

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        return [Spec(x.shape, x.dtype) for x in inputs]

    def reference(self, *inputs: Array) -> Any:
        with np.errstate(all="ignore"):
            return [self.function(x) for x in inputs]


def _activation(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    return _ACTIVATIONS[ctx.proto.type](x, layer.extras)


def _host_activation(ctx: LayerContext, layer: Imported) -> LayerOp:
    return _HostActivation(_ON_THE_HOST[ctx.proto.type])


for _name in _ACTIVATIONS:
    own_layer(_name, bottoms=1)(_activation)
for _name in _ON_THE_HOST:
    own_layer(_name, bottoms=1, kind="operator")(_host_activation)


def _resized(
    ctx: LayerContext, extras: Extras, xs: Sequence[Tensor], method: str, zoom: float
) -> Tensor:
    require_images(ctx, *xs)
    zooms = [extras.get(f"zoom_factor_{axis}", zoom) for axis in "yx"]
    size: Any = xs[1].shape[2:] if xs[1:] else (extras.get("height", 0), extras.get("width", 0))
    target: dict[str, Any] = {"scale": zooms} if min(zooms) > 0 and not xs[1:] else {"size": size}
    corners = extras.get("align_corners", False)
    if method == "nearest" and "half_pixel_centers" not in extras:
        return ops.resize_nearest(xs[0], align_corners=corners, **target)
    if method not in ("bilinear", "opencv_linear"):
        fix = "use nearest without half_pixel_centers, or a linear one"
        raise ctx.error(f"it cannot interpolate by {method!r}", fix=fix)
    centres = extras.get("half_pixel_centers", False) or method == "opencv_linear"
    return ops.resize_bilinear(
        xs[0], align_corners=corners and not centres, half_pixel=centres, **target
    )


@own_layer("Resize", bottoms=(1, 2))
def _resize(ctx: LayerContext, layer: Imported, *xs: Tensor) -> Tensor:
    extras = layer.extras
    return _resized(
        ctx, extras, xs, extras.get("interpolation", ""), extras.get("zoom_factor", 0.0)
    )


@own_layer("Resample", bottoms=(1, 2))
def _resample(ctx: LayerContext, layer: Imported, *xs: Tensor) -> Tensor:
    """FlowNet's resizing layer. As in OpenCV, it never smooths, whatever `antialias` says."""
    extras = layer.extras
    extras.get("antialias", False)  # marks it as read, so that there is no warning
    method, factor = extras.get("type", "linear").lower(), extras.get("factor", 0.0)
    return _resized(ctx, extras, xs, "bilinear" if method == "linear" else method, factor)


@own_layer("MaxUnpool", bottoms=(2, 3))
def _max_unpool(
    ctx: LayerContext, layer: Imported, x: Tensor, mask: Tensor, like: Tensor | None = None
) -> Tensor:
    require_images(ctx, x, mask)
    size = []
    for pooled, axis in zip(x.shape[2:], "hw", strict=True):
        kernel, stride, pad = (
            layer.extras.get(f"pool_{name}_{axis}", 0) for name in ("k", "stride", "pad")
        )
        size.append((pooled - 1) * stride + kernel - 2 * pad)
    return unpooled(x, mask, tuple(size) if like is None else like.shape[2:])


@own_layer("Reorg", bottoms=1)
def _reorg(ctx: LayerContext, layer: Imported, x: Tensor) -> Tensor:
    require_images(ctx, x)
    if (stride := layer.extras.get("reorg_stride", layer.extras.get("stride", 2))) < 1:
        raise ctx.error(f"its stride is {stride}", fix="make it 1 or more")
    return reorganized(x, stride, layer.extras.get("reverse", False))


@own_layer("Const", bottoms=0)
def _const(ctx: LayerContext, layer: Imported) -> Tensor:
    return ctx.add_blob(layer.stored[0] if layer.stored else ())
