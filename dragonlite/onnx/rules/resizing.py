"""ONNX's operators that resample images. Ours are exported as the gathers that they are made of."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dragonlite import ops
from dragonlite.core.dtypes import BOOL, FLOAT64, INT64, is_float
from dragonlite.core.sizes import Dim
from dragonlite.graph.op import normalize_axis
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.reader import Node, reads
from dragonlite.ops.activation import floating
from dragonlite.ops.array import along, arange, full
from dragonlite.ops.sampling import cubic_share
from dragonlite.ops.settings import one_of

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": ops.floor,
    "ceil": ops.ceil,
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
}


class _Axis(NamedTuple):
    """How a Resize changes one axis, from the length `old` to `new`."""

    old: Dim
    new: Dim
    #: The stated scale, or None if that is exactly `new / old`.
    scale: float | None
    #: The part of the axis that is kept, for tf_crop_and_resize.
    region: tuple[float, float] = (0, 1)

    def places(self, mode: str) -> Tensor:
        """Where each new pixel lies among the old."""
        i = arange(self.new).astype(FLOAT64)
        old, new = full(self.old, (), FLOAT64), full(self.new, (), FLOAT64)
        exact = new if self.scale is None else old * self.scale
        centred, (start, end) = (i + 0.5) * old / exact - 0.5, self.region
        forms = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + old / 2 * (1 - new / exact),
            "pytorch_half_pixel": ops.where(new > 1, centred, 0),
            "tf_half_pixel_for_nn": centred + 0.5,
            "asymmetric": i * old / exact,
            "align_corners": ops.where(new > 1, i * (old - 1) / (new - 1), 0),
            "tf_crop_and_resize": (old - 1)
            * ops.where(new > 1, start + i * (end - start) / (exact - 1), (start + end) / 2),
        }
        return forms[one_of(mode, "coordinate transformation", tuple(forms))]


def _by_scale(old: Dim, scale: float, region: tuple[float, float]) -> _Axis:
    ratio = Fraction(scale)
    if isinstance(old, int):
        new: Dim = math.floor(np.float32(old) * np.float32(scale))
    else:
        ratio = ratio.limit_denominator(2**12)
        new = old * ratio.numerator // ratio.denominator
    return _Axis(
        old, new, None if new * ratio.denominator == old * ratio.numerator else scale, region
    )


def _changed_axes(
    n: Node,
    x: Tensor,
    axes: Sequence[int],
    roi: Tensor | None,
    scales: Any,
    sizes: Tensor | None,
    aspect_policy: str,
) -> dict[int, _Axis]:
    """What a Resize does to each axis of `x` that it does not leave alone."""
    chosen = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    old = [x.shape[axis] for axis in chosen]
    corners = [0] * len(old) + [1] * len(old) if roi is None else n.numbers(roi)
    regions = list(zip(corners[: len(old)], corners[len(old) :], strict=True))
    if sizes is None:
        changes = list(map(_by_scale, old, n.numbers(scales), regions))
    elif aspect_policy == "stretch":
        changes = list(map(_Axis, old, n.dims(sizes), itertools.repeat(None), regions))
    else:
        known = list(map(n.fixed_size, old))
        ratios = map(operator.truediv, n.numbers(sizes), known)
        ratio = min(ratios) if aspect_policy == "not_larger" else max(ratios)
        changes = [
            _Axis(dim, int(dim * ratio + 0.5), ratio, region)
            for dim, region in zip(known, regions, strict=True)
        ]
    return {
        axis: change
        for axis, change in zip(chosen, changes, strict=True)
        if change != _Axis(change.old, change.old, None)
    }


def _by_ops(
    x: Tensor, changes: dict[int, _Axis], mode: str, transformation: str, nearest_mode: str
) -> Tensor | None:
    """`x` resized by `resize_nearest` or `resize_bilinear`, or None if neither has these modes."""
    by_sizes = all(change.scale is None and change.new != 1 for change in changes.values())
    if not (changes and min(changes) >= 2 and by_sizes):
        return None
    size = [changes[axis].new if axis in changes else x.shape[axis] for axis in range(2, x.ndim)]
    if (mode, transformation, nearest_mode) == ("nearest", "asymmetric", "floor"):
        return ops.resize_nearest(x, size)
    usual = transformation in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    if mode == "linear" and is_float(x.dtype) and usual:
        return ops.resize_bilinear(
            x, size, None, transformation == "align_corners", transformation != "asymmetric"
        )
    return None


def _blended(
    x: Tensor,
    axis: int,
    places: Tensor,
    cubic_slope: float | None,
    squeeze: float,
    exclude_outside: int,
) -> Tensor:
    """`x` interpolated at `places` along an axis: by a cubic filter, or with no slope a linear one.

    A `squeeze` below 1 widens the filter, which is ONNX's antialiasing.
    """
    reach = math.ceil((1 if cubic_slope is None else 2) / squeeze)
    taps = ops.floor(places)[:, None] + arange(1 - reach, reach + 1)
    distance = abs(taps - places[:, None]) * squeeze
    shares = ops.relu(1 - distance) if cubic_slope is None else cubic_share(distance, cubic_slope)
    if exclude_outside:
        shares = ops.where((taps >= 0) & (taps < x.shape[axis]), shares, 0)
    shares = (shares / shares.sum(1, keepdims=True)).astype(x.dtype)
    shares = shares[(..., *[None] * (x.ndim - 1 - axis))]
    return (take_unchecked(x, taps.astype(INT64), axis) * shares).sum(axis + 1)


@reads("Resize", "Upsample")
def _read_resize(
    n: Node,
    x: Tensor,
    *inputs: Tensor | None,
    scales: Any = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    given = [None if y is None or y.size == 0 else y for y in (*inputs, None, None, None)]
    roi, sizes, transformation = None, None, coordinate_transformation_mode
    if n.version < 11:
        scales, transformation, nearest_mode = scales or given[0], "asymmetric", "floor"
    else:
        roi, scales, sizes = given[:3]
    crops = transformation == "tf_crop_and_resize"
    changes = _changed_axes(
        n, x, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy
    )
    if not antialias and (y := _by_ops(x, changes, mode, transformation, nearest_mode)) is not None:
        return y

    outside = full(False, (), BOOL)
    for axis, change in changes.items():
        places = change.places(transformation)
        outside = outside | along((places < 0) | (places > change.old - 1), axis, x.ndim)
        if one_of(mode, "mode", ("nearest", "linear", "cubic")) == "nearest":
            rounded = _ROUNDINGS[one_of(nearest_mode, "nearest_mode", tuple(_ROUNDINGS))](places)
            x = take_unchecked(x, rounded.astype(INT64), axis)
            continue
        squeeze = 1.0
        if antialias:
            squeeze = min(change.scale or n.number(full(change.new, (), FLOAT64) / change.old), 1)
        cubic_slope = cubic_coeff_a if mode == "cubic" else None
        x = _blended(floating(x), axis, places, cubic_slope, squeeze, exclude_outside)
    return ops.where(outside, extrapolation_value, x) if crops else x


@reads("GridSample")
def _read_grid_sample(
    n: Node,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return ops.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
