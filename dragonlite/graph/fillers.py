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
Filler = Callable[[_Shape], Array]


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


def _normal(shape: _Shape, mean: float = 0, std: float = 1, sparse: int = -1) -> Array:
    """Normal values. With `sparse`, only about that many of each input's weights are not 0."""
    if std < 0:
        raise GraphError(f"a normal filler's std is {std}", fix="give a std of 0 or more")
    values = np.asarray(mean + std * new_generator().standard_normal(shape, np.float32))
    return values if sparse < 0 else values * (_uniform(shape) < sparse / max((*shape, 1)[0], 1))


def _truncated_normal(shape: _Shape, mean: float = 0, std: float = 1) -> Array:
    values = _normal(shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = _normal((int(outside.sum()),))
    return np.asarray(mean + std * values)


def fan(shape: _Shape, mode: str | int) -> float:
    """The fan-in, the fan-out or their average. As in Caffe, axis 0 is outputs and 1 inputs."""
    count = max(math.prod(shape), 1)
    fan_in, fan_out = (count / max(dim, 1) for dim in (*shape, 1, 1)[:2])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "average": (fan_in + fan_out) / 2}
    # Caffe's VarianceNorm has the same names in capitals, and numbers them in this order.
    mode = dict(enumerate(fans)).get(mode) or str(mode).lower()  # type: ignore[arg-type]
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


def _positive_unitball(shape: _Shape) -> Array:
    values = _uniform(shape)
    return np.asarray(values / values.sum(tuple(range(1, len(shape))), keepdims=True))


def _bilinear(shape: _Shape) -> Array:
    if len(shape) != 4 or shape[2] != shape[3]:
        message = f"a bilinear filler needs square 2-d filters, not shape {shape}"
        raise ShapeError(message, fix="use one kernel size, or another filler")
    factor = math.ceil(shape[3] / 2)
    tent = 1 - np.abs(np.arange(shape[3]) - (shape[3] - 1) / 2) / factor
    return np.broadcast_to(np.outer(tent, tent), shape)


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
    "positive_unitball": _positive_unitball,
    "bilinear": _bilinear,
}
#: Caffe's and Dragon's names for options.
_SYNONYMS = {"min": "low", "max": "high", "variance_norm": "mode", "mu": "mean", "sigma": "std"}


def filler(kind: str, **options: Any) -> Filler:
    """The filler that `kind` names, with its options checked."""
    function = _FILLERS.get(str(kind).lower())
    if function is None:
        fix = did_you_mean(str(kind), _FILLERS) or f"use one of {', '.join(_FILLERS)}"
        raise GraphError(f"unknown filler {kind!r}", fix=fix)
    known = list(inspect.signature(function).parameters)[1:]
    if unknown := [name for name in options if _SYNONYMS.get(name, name) not in known]:
        fix = f"it takes {', '.join(known) or 'none'}"
        raise GraphError(f"filler {kind!r} has no option {unknown[0]!r}", fix=fix)
    settings = {_SYNONYMS.get(name, name): value for name, value in options.items()}

    def values(shape: _Shape) -> Array:
        copies = 1 if function is _constant else 2  # the draw, and the variable that takes it
        nbytes = 4 * copies * math.prod(shape)
        require_memory(nbytes, f"values of shape {shape}", "use smaller sizes")
        return function(shape, **settings)

    return values


def fill(kind: str, shape: _Shape, **options: Any) -> Array:
    return filler(kind, **options)(shape)
