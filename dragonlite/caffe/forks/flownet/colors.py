"""FlowNet's changes of colour, by a table of coefficients for each image."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite import ops
from dragonlite.caffe.forks.flownet.coefficients import (
    CHROMATIC,
    EFFECTS,
    EIGEN,
    NAMES,
    coefficient,
)
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.array import along, arange

# A length below this is left as it is.
_SMALL = 1e-2


def _of(table: Tensor, *names: str) -> Tensor:
    """The named coefficients as (images, names, 1, 1), which broadcasts against images."""
    return ops.stack([coefficient(table, name) for name in names], 1)[..., None, None]


def _any_of(table: Tensor, names: Sequence[str]) -> Tensor:
    """Whether any image has a coefficient other than 0 among these consecutive `names`."""
    return ops.abs(table[:, NAMES.index(names[0]) : NAMES.index(names[-1]) + 1]).max() > 0


def _length(x: Tensor) -> Tensor:
    return ops.sqrt((x * x).sum(1, keepdims=True))


def _mixed(matrix: Array, x: Tensor) -> Tensor:
    return (Tensor.of(matrix[..., None, None]) * x[:, None]).sum(2)


def along_eigenvectors(
    x: Tensor, source: Tensor, table: Tensor, vectors: Array, most: float
) -> Tensor:
    """`x` with its brightness and saturation changed, in the space of the `source`'s colours."""
    mean = source.mean((0, 2, 3), keepdims=True)
    reach = ops.abs(_mixed(vectors, source)).max((0, 2, 3), keepdims=True)
    wide, longest = reach > _SMALL, _length(reach)
    unit = ops.where(wide, reach, 1)

    def changed(values: Tensor, kind: str, numbers: str, signed: bool = True) -> Tensor:
        power, shift, factor = (
            _of(table, *(kind.format(step, n) for n in numbers)) for step in ("pow", "add", "mult")
        )
        moved = ops.sign(values) * ops.pow(ops.abs(values), power) + shift
        return (moved if signed else ops.relu(moved)) * factor

    y = _mixed(vectors, x - mean) / unit
    y = ops.where(wide, changed(y, "{}_nomean{}", "012"), y) + _mixed(vectors, mean) / unit
    light = ops.where(wide[:, :1], changed(y[:, :1], "{}_withmean{}", "0"), y[:, :1])
    saturation, angle = _length(y[:, 1:]), _of(table, "col_angle")
    gain = ops.where(
        saturation > _SMALL, changed(saturation, "{}_withmean{}", "1", False) / saturation, 1
    )
    cos, sin, u, v = ops.cos(angle), ops.sin(angle), y[:, 1:2], y[:, 2:]
    y = ops.concat([light, cos * u - sin * v, sin * u + cos * v], 1) * unit
    wanted = changed(_length(y) / longest, "lmult_{}{:.0}", "0", False) * longest
    y = ops.concat([y[:, :1], y[:, 1:] * gain], 1)
    y = ops.where(
        (longest > _SMALL) & (_length(y) > _SMALL), ops.minimum(y / _length(y) * wanted, reach), y
    )
    return ops.where(_any_of(table, EIGEN), ops.clip(_mixed(vectors.T.copy(), y), 0, most), x)


def recolored(x: Tensor, table: Tensor, most: float) -> Tensor:
    """`x` with its colour balance, gamma, brightness and contrast changed."""
    y = x * _of(table, *CHROMATIC[3:])
    y = ops.clip(y * x.sum(1, keepdims=True) / (y.sum(1, keepdims=True) + 0.01), 0, 1)
    y = 0.5 + (ops.pow(y, _of(table, "gamma")) + _of(table, "brightness") - 0.5) * _of(
        table, "contrast"
    )
    return ops.where(_any_of(table, CHROMATIC), ops.clip(y, 0, most), x)


def with_effects(x: Tensor, table: Tensor, noise: Tensor, most: float) -> Tensor:
    """`x` with a shadow over one side, and then `noise` of the table's strength."""
    (height, width), angle = x.shape[2:], _of(table, "shadow_angle")
    across, down = (
        along((arange(side) - side // 2).astype(FLOAT32), axis, 4)
        for side, axis in ((width, 3), (height, 2))
    )
    shaded = across * ops.cos(angle) + down * ops.sin(angle) > _of(table, "shadow_distance")
    y = ops.clip(ops.where(shaded, x - _of(table, "shadow_strength"), x), 0, most)
    return ops.where(_any_of(table, EFFECTS), y + noise * ops.relu(_of(table, "noise")), x)
