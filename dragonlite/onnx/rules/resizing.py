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
    old: Dim
    new: Dim
    #: None if it is `new` over `old`.
    scale: float | None
    #: The part of the axis that is kept, for tf_crop_and_resize.
    region: tuple[float, float] = (0, 1)

    def places(self, mode: str) -> Tensor:
        """Where each new pixel lies among the old."""
        i, old, new = (
            arange(self.new).astype(FLOAT64),
            *(full(dim, (), FLOAT64) for dim in self[:2]),
        )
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


def _blended(
    x: Tensor,
    axis: int,
    places: Tensor,
    weight: Callable[[Tensor], Tensor],
    reach: int,
    exclude_outside: int,
) -> Tensor:
    taps = ops.floor(places)[:, None] + arange(1 - reach, reach + 1)
    shares = weight(abs(taps - places[:, None]))
    shares = (
        ops.where((taps >= 0) & (taps < x.shape[axis]), shares, 0) if exclude_outside else shares
    )
    shares = (shares / shares.sum(1, keepdims=True)).astype(x.dtype)[
        (..., *[None] * (x.ndim - 1 - axis))
    ]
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
    given, transformation = (
        [None if y is None or y.size == 0 else y for y in (*inputs, None, None, None)],
        coordinate_transformation_mode,
    )
    if n.version < 11:
        given, transformation, nearest_mode = (
            [None, scales or given[0], None],
            "asymmetric",
            "floor",
        )
    roi, scales, sizes = given[:3]
    chosen = [normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    old, crops = [x.shape[axis] for axis in chosen], transformation == "tf_crop_and_resize"
    corners = n.numbers(roi) if crops and roi is not None else [0] * len(old) + [1] * len(old)
    regions = list(zip(corners[: len(old)], corners[len(old) :], strict=True))
    if sizes is None:
        plans = list(map(_by_scale, old, n.numbers(scales), regions))
    elif keep_aspect_ratio_policy == "stretch":
        plans = list(map(_Axis, old, n.dims(sizes), itertools.repeat(None), regions))
    else:
        known = [n.number(full(dim, (), INT64)) for dim in old]
        ratio = (min if keep_aspect_ratio_policy == "not_larger" else max)(
            map(operator.truediv, n.numbers(sizes), known)
        )
        plans = [
            _Axis(dim, int(dim * ratio + 0.5), ratio, region)
            for dim, region in zip(known, regions, strict=True)
        ]
    changes = {
        axis: plan
        for axis, plan in zip(chosen, plans, strict=True)
        if plan != _Axis(plan.old, plan.old, None)
    }

    if (
        changes
        and min(changes) >= 2
        and not antialias
        and all(plan.scale is None and plan.new != 1 for plan in changes.values())
    ):
        size = [
            changes[axis].new if axis in changes else x.shape[axis] for axis in range(2, x.ndim)
        ]
        if (mode, transformation, nearest_mode) == ("nearest", "asymmetric", "floor"):
            return ops.resize_nearest(x, size)
        if (
            mode == "linear"
            and is_float(x.dtype)
            and transformation
            in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        ):
            return ops.resize_bilinear(
                x, size, None, transformation == "align_corners", transformation != "asymmetric"
            )

    outside = full(False, (), BOOL)
    for axis, plan in changes.items():
        places = plan.places(transformation)
        outside = outside | along((places < 0) | (places > plan.old - 1), axis, x.ndim)
        if one_of(mode, "mode", ("nearest", "linear", "cubic")) == "nearest":
            x = take_unchecked(
                x,
                _ROUNDINGS[one_of(nearest_mode, "nearest_mode", tuple(_ROUNDINGS))](places).astype(
                    INT64
                ),
                axis,
            )
            continue
        squeeze = (
            min(plan.scale or n.number(full(plan.new, (), FLOAT64) / plan.old), 1)
            if antialias
            else 1
        )

        def weight(distance: Tensor, squeeze: float = squeeze) -> Tensor:
            distance = distance * squeeze
            return (
                ops.relu(1 - distance)
                if mode == "linear"
                else ops.where(distance < 2, cubic_share(distance, cubic_coeff_a), 0)
            )

        x = _blended(
            floating(x),
            axis,
            places,
            weight,
            math.ceil((1 if mode == "linear" else 2) / squeeze),
            exclude_outside,
        )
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
