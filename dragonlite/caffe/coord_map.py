"""Where a position in one top of a `NetSpec` lies in another, and the Crop that aligns them.

A map is `(axis, scale, shift)`: position `x` goes to `scale * x + shift`, on the axes that follow
`axis`. A map that moves nothing has no axis.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.net_spec import Function, Top
from dragonlite.errors import NetError

CoordMap: TypeAlias = tuple[int | None, Any, Any]

_IDENTITY: CoordMap = (None, 1, 0)

#: The types that leave positions alone. Scripts append their own.
PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "Clip", "ELU", "PReLU", "ReLU", "Sigmoid", "Swish", "TanH", "Threshold"),
    *("Bias", "Eltwise", "Exp", "Log", "Power", "Scale"),
    *("BatchNorm", "LRN", "MVN", "Dropout", "Split"),
    *("BN", "GN", "GroupNorm", "Normalize", "ReLU6", "SELU", "ShuffleChannel"),
]


class UndefinedMapException(NetError):
    """A layer's outputs have no position in its input."""


class AxisMismatchException(NetError):
    """Two maps have different spatial axes."""


class _CropError(NetError, AssertionError):
    """Also an AssertionError, since pycaffe checks a crop with `assert`."""


def conv_params(fn: Function) -> tuple[int, NDArray[Any], NDArray[Any], NDArray[Any]]:
    """A windowed layer's channel axis, stride, window size after dilation, and padding."""
    fields = _fields(fn, "pooling_param" if fn.type_name == "Pooling" else "convolution_param")

    def sizes(name: str, default: int | None) -> NDArray[Any]:
        stem = name.removesuffix("_size")
        if f"{stem}_h" in fields or f"{stem}_w" in fields:
            return np.array([fields.get(f"{stem}_{side}", default or 0) for side in "hw"])
        if default is None and name not in fields:
            raise _undefined(fn, f"a {fn.type_name} layer with no {name}")
        return np.atleast_1d(fields.get(name, default))

    window = sizes("dilation", 1) * (sizes("kernel_size", None) - 1) + 1
    return fields.get("axis", 1), sizes("stride", 1), window, sizes("pad", 0)


def crop_params(fn: Function) -> tuple[int, NDArray[Any]]:
    """A Crop layer's first cropped axis, and its offsets."""
    fields = _fields(fn, "crop_param")
    return fields.get("axis", 2), np.atleast_1d(fields.get("offset", 0))


def _fields(fn: Function, message: str) -> Mapping[str, Any]:
    return {**fn.params, **fn.params.get(message, {})}


def _undefined(fn: Function, what: str) -> UndefinedMapException:
    return UndefinedMapException(
        f"{what} has no map of positions",
        fix=f"if it moves nothing, append {fn.type_name!r} to coord_map.PASS_THROUGH_LAYERS",
    )


def coord_map(fn: Function) -> CoordMap:
    """The map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return _IDENTITY
    if fn.type_name == "Crop":
        first_axis, offset = crop_params(fn)
        return first_axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise _undefined(fn, f"a {fn.type_name} layer")
    axis, stride, window, pad = conv_params(fn)
    # Window number x is centred on stride * x + centre.
    centre = (window - 1) / 2 - pad
    to_centre = (axis, stride, centre)
    return to_centre if fn.type_name == "Deconvolution" else inverse(to_centre)


def compose(base_map: CoordMap, next_map: CoordMap) -> CoordMap:
    """The map that applies `next_map` and then `base_map`."""
    (outer_axis, scale, shift), (inner_axis, inner_scale, inner_shift) = base_map, next_map
    axes = {outer_axis, inner_axis} - {None}
    if len(axes) > 1:
        raise AxisMismatchException(
            f"one layer has its channels on axis {outer_axis}, and another on axis {inner_axis}",
            fix="give them the same `axis`; a Crop's is one more than a convolution's",
        )
    return next(iter(axes), None), scale * inner_scale, scale * inner_shift + shift


def inverse(coord_map: CoordMap) -> CoordMap:
    axis, scale, shift = coord_map
    return axis, 1 / scale, -shift / scale


def _maps_into(top: Top) -> dict[Top, CoordMap]:
    """The map to `top` from each top that it spatially depends on, nearest first."""
    maps = {top: _IDENTITY}
    queue = deque([top])
    while queue:
        later = queue.popleft()
        try:
            step = coord_map(later.fn)
        except UndefinedMapException:
            continue
        # A Crop takes only a shape from its second bottom.
        for earlier in later.fn.inputs[: 1 if later.fn.type_name == "Crop" else None]:
            if earlier not in maps:
                maps[earlier] = compose(maps[later], step)
                queue.append(earlier)
    return maps


def coord_map_from_to(top_from: Top, top_to: Top) -> CoordMap:
    """The map between two tops, by way of a top that both depend on."""
    sources = _maps_into(top_from)
    for shared, onward in _maps_into(top_to).items():
        if shared in sources:
            return compose(onward, inverse(sources[shared]))
    raise NetError(
        "the two tops do not come from one blob through layers that keep positions",
        fix="join them by convolution, pooling, Crop or coord_map.PASS_THROUGH_LAYERS only",
    )


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts `top_from` down to the part that lies over `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offset = -np.atleast_1d(shift)
    whole = np.rint(offset).astype(int)
    # Strides such as 3 have no exact reciprocal.
    if not np.allclose(scale, 1, rtol=1e-9):
        raise _CropError(
            f"the tops differ in scale by {scale}", fix="upsample by the product of the strides"
        )
    if not np.allclose(offset, whole, rtol=0, atol=1e-6):
        raise _CropError(
            f"the crop would start between pixels, at {offset}",
            fix="change a kernel size by one",
        )
    if whole.min() < 0:
        raise _CropError(
            f"the crop would start outside the blob, at {whole}",
            fix="pad an earlier convolution more",
        )
    fields = {"axis": 2 if axis is None else axis + 1, "offset": whole.tolist()}
    return Function("Crop", (top_from, top_to), {"crop_param": fields}).tops[0]
