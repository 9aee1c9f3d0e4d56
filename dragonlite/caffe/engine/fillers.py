"""Caffe's `FillerParameter`."""

from __future__ import annotations

import math

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.errors import NetError, did_you_mean
from dragonlite.graph.fillers import fill
from dragonlite.proto import Message

_TYPES = ("constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear")
_FAN_MODES = ("fan_in", "fan_out", "average")  # by the number of the VarianceNorm


def filled(filler: Message, shape: tuple[int, ...]) -> Array:
    if filler.sparse != -1 and (filler.type != "gaussian" or filler.sparse < 0):
        raise NetError(
            f"a {filler.type} filler cannot have sparse: {filler.sparse}",
            fix="only a gaussian filler can be sparse, with a count of 0 or more",
        )
    match filler.type:
        case "constant":
            return fill("constant", shape, value=filler.value)
        case "uniform":
            return fill("uniform", shape, low=filler.min, high=filler.max)
        case "gaussian":
            values = fill("normal", shape, mean=filler.mean, std=filler.std)
            if filler.sparse >= 0:
                values = values * (fill("uniform", shape) < filler.sparse / (*shape, 1)[0])
            return values
        case "xavier" | "msra":
            return fill(filler.type, shape, mode=_FAN_MODES[filler.variance_norm])
        case "positive_unitball":
            values = fill("uniform", shape)
            return np.asarray(values / values.sum(tuple(range(1, len(shape))), keepdims=True))
        case "bilinear":
            return _bilinear(shape)
    fix = did_you_mean(filler.type, _TYPES) or f"use one of {', '.join(_TYPES)}"
    raise NetError(f"unknown filler type {filler.type!r}", fix=fix)


def _bilinear(shape: tuple[int, ...]) -> Array:
    if len(shape) != 4 or shape[2] != shape[3]:
        message = f"a bilinear filler needs square 2-d filters, not shape {shape}"
        raise NetError(message, fix="give the layer one kernel_size, or use another filler")
    factor = math.ceil(shape[3] / 2)
    tent = 1 - np.abs(np.arange(shape[3]) - (shape[3] - 1) / 2) / factor
    return np.broadcast_to(np.outer(tent, tent), shape)
