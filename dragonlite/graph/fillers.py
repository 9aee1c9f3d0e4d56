"""First values for variables."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dragonlite.errors import GraphError, did_you_mean
from dragonlite.graph.memory import Array
from dragonlite.graph.seeds import new_generator

_Shape = tuple[int, ...]


def _constant(shape: _Shape, value: float = 0) -> Array:
    return np.broadcast_to(np.asarray(value), shape)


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


def _fan(shape: _Shape, mode: str) -> float:
    """Caffe's convention: axis 0 counts outputs and axis 1 inputs."""
    count = max(math.prod(shape), 1)
    fan_in, fan_out = (count / max(dim, 1) for dim in (*shape, 1, 1)[:2])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "average": (fan_in + fan_out) / 2}
    if mode not in fans:
        raise GraphError(f"unknown fan mode {mode!r}", fix=f"use one of {', '.join(fans)}")
    return fans[mode]


def _glorot_uniform(shape: _Shape, scale: float = 3, mode: str = "fan_in") -> Array:
    limit = math.sqrt(scale / _fan(shape, mode))
    return _uniform(shape, -limit, limit)


def _glorot_normal(shape: _Shape, scale: float = 2, mode: str = "fan_in") -> Array:
    return _normal(shape, 0, math.sqrt(scale / _fan(shape, mode)))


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
}


def fill(kind: str, shape: _Shape, **options: Any) -> Array:
    filler = _FILLERS.get(kind.lower())
    if filler is None:
        fix = did_you_mean(kind, _FILLERS) or f"use one of {', '.join(_FILLERS)}"
        raise GraphError(f"unknown filler {kind!r}", fix=fix)
    known = list(inspect.signature(filler).parameters)[1:]
    if unknown := sorted(options.keys() - known):
        raise GraphError(
            f"filler {kind!r} has no option {unknown[0]!r}", fix=f"it takes {', '.join(known)}"
        )
    return filler(shape, **options)
