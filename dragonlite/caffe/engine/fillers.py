"""Caffe's `FillerParameter`."""

from __future__ import annotations

from dragonlite.core.memory import Array
from dragonlite.errors import NetError, ShapeError, did_you_mean
from dragonlite.graph.fillers import fill
from dragonlite.proto import Message

#: The fields that each type of filler reads.
_TYPES = {
    "constant": ("value",),
    "uniform": ("min", "max"),
    "gaussian": ("mean", "std", "sparse"),
    "xavier": ("variance_norm",),
    "msra": ("variance_norm",),
    "positive_unitball": (),
    "bilinear": (),
}


def filled(filler: Message, shape: tuple[int, ...]) -> Array:
    if filler.sparse != -1 and (filler.type != "gaussian" or filler.sparse < 0):
        raise NetError(
            f"a {filler.type} filler cannot have sparse: {filler.sparse}",
            fix="only a gaussian filler can be sparse, with a count of 0 or more",
        )
    if filler.type not in _TYPES:
        fix = did_you_mean(filler.type, _TYPES) or f"use one of {', '.join(_TYPES)}"
        raise NetError(f"unknown filler type {filler.type!r}", fix=fix)
    try:
        return fill(filler.type, shape, **{x: getattr(filler, x) for x in _TYPES[filler.type]})
    except ShapeError as error:
        if isinstance(error, RuntimeError):
            raise
        raise NetError(error.message, fix=error.fix) from None  # Caffe's is a RuntimeError
