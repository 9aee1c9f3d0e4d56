"""Fillers, which give variables their initial values."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dragonlite.base.limits import require_memory
from dragonlite.core.memory import Array
from dragonlite.errors import GraphError, ShapeError, did_you_mean
from dragonlite.graph.seeds import new_generator

_Shape = tuple[int, ...]


def _constant(shape: _Shape, value: float = 0) -> Array:
    values = np.asarray(value)
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ShapeError(f"a value of shape {values.shape} cannot fill shape {shape}") from None


def _uniform(shape: _Shape, low: float = 0, high: float = 1) -> Array:
    if low > high:
        raise GraphError(f"a uniform filler's range is empty: {low} to {high}", fix="swap them")
    return np.asarray(low + (high - low) * new_generator().random(shape, np.float32))


def _normal(shape: _Shape, mean: float = 0, std: float = 1) -> Array:
    if std < 0:
        raise GraphError(f"a normal filler's std is {std}", fix="give a std of 0 or more")
    return np.asarray(mean + std * new_generator().standard_normal(shape, np.float32))


def _truncated_normal(shape: _Shape, mean: float = 0, std: float = 1) -> Array:
    values = _normal(shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = _normal((int(outside.sum()),))
    return np.asarray(mean + std * values)


def fan(shape: _Shape, mode: str) -> float:
    """The fan-in, the fan-out or their average. As in Caffe, axis 0 is outputs and 1 inputs."""
    count = max(math.prod(shape), 1)
    fan_in, fan_out = (count / max(dim, 1) for dim in (*shape, 1, 1)[:2])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "average": (fan_in + fan_out) / 2}
    if mode not in fans:
        raise GraphError(f"unknown fan mode {mode!r}", fix=f"use one of {', '.join(fans)}")
    return fans[mode]


def _glorot_uniform(shape: _Shape, scale: float = 3, mode: str = "fan_in") -> Array:
    limit = math.sqrt(scale / fan(shape, mode))
    return _uniform(shape, -limit, limit)


def _glorot_normal(shape: _Shape, scale: float = 2, mode: str = "fan_in") -> Array:
    return _normal(shape, 0, math.sqrt(scale / fan(shape, mode)))


def _orthogonal(shape: _Shape, gain: float = 1) -> Array:
    """A matrix of (shape[0], the rest) with orthonormal rows, or columns if those are fewer."""
    rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
    q, r = np.linalg.qr(_normal((max(rows, columns), min(rows, columns))).astype(float))
    q *= np.where(np.diag(r) < 0, -gain, gain)  # without this the draw is not uniform
    return (q if rows >= columns else q.T).reshape(shape)


_FILLERS: dict[str, Callable[..., Array]] = {
    "constant": _constant,
    "uniform": _uniform,
    "normal": _normal,
    "gaussian": _normal,
    "truncated_normal": _truncated_normal,
    "glorot_uniform": _glorot_uniform,
    "xavier": _glorot_uniform,
    "glorot_normal": _glorot_normal,
    "msra": _glorot_normal,
    "orthogonal": _orthogonal,
}


def fill(kind: str, shape: _Shape, **options: Any) -> Array:
    """Values of `shape` from the filler that `kind` names."""
    filler = _FILLERS.get(kind.lower())
    if filler is None:
        fix = did_you_mean(kind, _FILLERS) or f"use one of {', '.join(_FILLERS)}"
        raise GraphError(f"unknown filler {kind!r}", fix=fix)
    known = list(inspect.signature(filler).parameters)[1:]
    if unknown := sorted(options.keys() - known):
        raise GraphError(
            f"filler {kind!r} has no option {unknown[0]!r}", fix=f"it takes {', '.join(known)}"
        )
    copies = 1 if filler is _constant else 2  # the draw, and the variable that takes it
    require_memory(4 * copies * math.prod(shape), f"values of shape {shape}", "use smaller sizes")
    return filler(shape, **options)
