"""FlowNet's random coefficients of augmentation, which layers hand to each other as 42 numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import Shape
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import arange, full
from dragonlite.ops.random import substream, uniform


def _numbered(*stems: str) -> list[str]:
    return [f"{stem}{number}" for stem in stems for number in range(3)]


SPATIAL = ["mirror", "dx", "dy", "angle", "zoom_x", "zoom_y"]
CHROMATIC = ["gamma", "brightness", "contrast", *_numbered("color")]
EIGEN = [
    *_numbered(
        "pow_nomean", "add_nomean", "mult_nomean", "pow_withmean", "add_withmean", "mult_withmean"
    ),
    *("lmult_pow", "lmult_add", "lmult_mult", "col_angle"),
]
EFFECTS = [
    "fog_amount",
    "fog_size",
    "blur_angle",
    "blur_size",
    "shadow_angle",
    "shadow_distance",
    "shadow_strength",
    "noise",
]
#: In the order of a blob's channels. Factors and powers are there as logarithms, so all add up.
NAMES = [*SPATIAL, *CHROMATIC, *EIGEN, *EFFECTS]

# The coefficients that each of the block's generators sets. Those in one string share a draw.
_GENERATORS = {
    "mirror": ["mirror"],
    "translate": ["dx", "dy"],
    "translate_x": ["dx"],
    "translate_y": ["dy"],
    "rotate": ["angle"],
    "zoom": ["zoom_x zoom_y"],
    **{name: [name] for name in (*CHROMATIC[:3], *EIGEN[-4:-1], *EFFECTS[4:])},
    "color": _numbered("color"),
    **{f"ladd_{kind}": [f"{kind}_nomean0"] for kind in ("pow", "add", "mult")},
    **{f"col_{kind}": _numbered(f"{kind}_nomean")[1:] for kind in ("pow", "add", "mult")},
    **{f"sat_{kind}": [f"{kind}_withmean1 {kind}_withmean2"] for kind in ("pow", "add", "mult")},
    "col_rotate": ["col_angle"],
}
_DISTRIBUTIONS = ("uniform", "gaussian", "bernoulli", "uniform_bernoulli", "gaussian_bernoulli")
# So many transforms are drawn for an image. It takes the first whose crop stays inside it.
_TRIES = 50


def _is_factor(name: str) -> bool:
    return name.startswith(
        ("zoom", "gamma", "contrast", "color", "pow", "mult", "lmult_pow", "lmult_mult")
    )


def coefficient(table: Tensor, name: str) -> Tensor:
    """One coefficient from a table whose last axis has them, or only the spatial ones."""
    values = table[..., NAMES.index(name)]
    return ops.exp(values) if _is_factor(name) else values


def source_of(
    table: Tensor, x: Tensor, y: Tensor, crop: Shape, size: Shape
) -> tuple[Tensor, Tensor]:
    """Where in an image of this `size` the pixel (x, y) of its augmented `crop` comes from."""
    mirror, dx, dy, angle, zoom_x, zoom_y = (coefficient(table, name) for name in SPATIAL)
    (height, width), (whole_height, whole_width) = (
        [full(x, (), FLOAT32) for x in sides] for sides in (crop, size)
    )
    x, y = ops.where(ops.equal(mirror, 0), x - width / 2, width / 2 - x), y - height / 2
    cos, sin = ops.cos(angle), ops.sin(angle)
    x, y = cos * x - sin * y + dx * width, sin * x + cos * y + dy * height
    return x / zoom_x + whole_width / 2, y / zoom_y + whole_height / 2


def place_in_crop(
    table: Tensor, x: Tensor, y: Tensor, crop: Shape, size: Shape
) -> tuple[Tensor, Tensor]:
    """The inverse of `source_of`."""
    mirror, dx, dy, angle, zoom_x, zoom_y = (coefficient(table, name) for name in SPATIAL)
    (height, width), (whole_height, whole_width) = (
        [full(x, (), FLOAT32) for x in sides] for sides in (crop, size)
    )
    x = (x - whole_width / 2) * zoom_x - dx * width
    y = (y - whole_height / 2) * zoom_y - dy * height
    cos, sin = ops.cos(angle), ops.sin(angle)
    x, y = cos * x + sin * y, cos * y - sin * x
    return ops.where(ops.equal(mirror, 0), x + width / 2, width / 2 - x), y + height / 2


class Draws:
    """The random numbers of one pass of one layer."""

    def __init__(self, ctx: LayerContext, passes: Tensor):
        self._ctx = ctx
        self._p = ctx.proto.augmentation_param
        schedule = ctx.proto.coeff_schedule_param
        self._stream, self._count = ctx.random_stream(), itertools.count()
        # This rises from 0 towards 1, and is 0.5 after `half_life` passes.
        progress = 2 * ops.sigmoid(passes * (math.log(3) / schedule.half_life)) - 1
        self._discount = (
            schedule.initial_coeff + (schedule.final_coeff - schedule.initial_coeff) * progress
        )

    def uniform(self, shape: Shape) -> Tensor:
        return uniform(substream(self._stream, next(self._count)), shape)

    def normal(self, shape: Shape) -> Tensor:
        return ops.sqrt(-2 * ops.log(1 - self.uniform(shape))) * ops.cos(
            2 * math.pi * self.uniform(shape)
        )

    def _generated(self, field: str, shape: Shape) -> Tensor:
        p = getattr(self._p, field)
        if p.rand_type not in _DISTRIBUTIONS:
            fix = f"use one of {', '.join(_DISTRIBUTIONS)}"
            raise self._ctx.error(
                f"rand_type is {p.rand_type!r}", f"augmentation_param.{field}.rand_type", fix
            )
        happens = self.uniform(shape) < (p.prob if p.rand_type.endswith("bernoulli") else 2)
        if p.rand_type == "bernoulli":
            return ops.where(happens, float(p.multiplier), 0.0)
        unit = (
            self.normal(shape)
            if p.rand_type.startswith("gaussian")
            else 2 * self.uniform(shape) - 1
        )
        value = ops.where(
            happens, p.mean + unit * p.spread * (self._discount if p.apply_schedule else 1), 0
        )
        value = ops.exp(value) if p.exp else value
        value = (ops.floor(value + 0.5) if p.discretize else value) * p.multiplier
        return ops.where(happens, value, 1) if field in ("zoom", "squeeze") else value

    def _table(self, names: Sequence[str], shape: Shape) -> dict[str, Tensor]:
        """Random values, in a blob's form, for those of `names` that have a generator."""
        found: dict[str, Tensor] = {}
        for field, draws in _GENERATORS.items():
            for shared in (
                x.split() for x in draws if self._p.HasField(field) and x.split()[0] in names
            ):
                value = self._generated(field, shape)
                found |= dict.fromkeys(shared, ops.log(value) if _is_factor(shared[0]) else value)
        if "zoom_x" in names and self._p.HasField("squeeze"):
            squeeze = ops.log(self._generated("squeeze", shape))
            found |= {
                "zoom_x": squeeze + found.get("zoom_x", 0),
                "zoom_y": found.get("zoom_y", 0) - squeeze,
            }
        return found

    def coefficients(self, given: Tensor, crop: Shape, size: Shape, adds: bool = True) -> Tensor:
        """A table of (images, 42), whose random coefficients add to the `given` or replace them."""
        if not (self._ctx.training or self._p.augment_during_test):
            return given
        images, spatial = given.shape[0], given[:, : len(SPATIAL)]
        if drawn := self._table(SPATIAL, (images, _TRIES)):
            spatial = spatial if adds else spatial * 0
            tries = (
                ops.stack(
                    [drawn.get(name, full(0, (images, _TRIES), FLOAT32)) for name in SPATIAL], 2
                )
                + spatial[:, None]
            )
            corner = arange(4).reshape((4, 1, 1))
            x = ops.where((corner > 0) & (corner < 3), full(crop[1] - 1, (), FLOAT32), 0)
            x, y = source_of(
                tries, x, ops.where(corner > 1, full(crop[0] - 1, (), FLOAT32), 0), crop, size
            )
            inside = (
                (x >= 0)
                & (y >= 0)
                & (x < full(size[1] - 1, (), FLOAT32))
                & (y < full(size[0] - 1, (), FLOAT32))
            )
            good = (inside.astype(FLOAT32).sum(0) > 3).astype(FLOAT32)
            first = Gather(1)(tries, ops.argmax(good, 1, keepdims=True)[..., None])[:, 0]
            spatial = ops.where(good.max(1, keepdims=True) > 0, first, spatial)
        drawn = self._table(NAMES[len(SPATIAL) :], (images,))
        others = [
            drawn[name] + given[:, n] * float(adds) if name in drawn else given[:, n]
            for n, name in list(enumerate(NAMES))[len(SPATIAL) :]
        ]
        return ops.concat([spatial, ops.stack(others, 1)], 1)
