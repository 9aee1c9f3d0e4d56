"""Caffe's `FillerParameter`, and the first values of a layer's parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.core.memory import Array
from dragonlite.errors import NetError, ShapeError, did_you_mean
from dragonlite.graph.seeds import Reserved, reserve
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


class Start(NamedTuple):
    """A parameter's first values: those of a `filler`, or else `value`."""

    filler: Message | None
    value: ArrayLike = 0

    @property
    def _generators(self) -> int:
        if self.filler is None or self.filler.type in ("constant", "bilinear"):
            return 0
        return 1 if self.filler.sparse < 0 else 2

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise what making the values would, without the work."""
        self._values(() if self._generators else shape, Reserved(0, 0))

    def deferred(self, shape: tuple[int, ...]) -> Callable[[], Array]:
        """Gives the values that would be drawn now. Weights from a file may make them needless."""
        seeds = reserve(self._generators)
        return lambda: self._values(shape, seeds)

    def _values(self, shape: tuple[int, ...], seeds: Reserved) -> Array:
        if self._generators:
            with seeds.redeemed():
                return filled(self.filler, shape)
        if self.filler is not None:
            return filled(self.filler, shape)
        try:
            return np.broadcast_to(self.value, shape)
        except ValueError:
            message = f"a value of shape {np.shape(self.value)} cannot fill shape {shape}"
            raise ShapeError(message) from None


def filled(filler: Message, shape: tuple[int, ...]) -> Array:
    from dragonlite.graph.fillers import fill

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
