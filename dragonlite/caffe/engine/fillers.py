"""Caffe's `FillerParameter`, and the first values of a layer's parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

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
    """A parameter's first values, as a type of filler and its options."""

    filler: str
    options: dict[str, Any]

    @classmethod
    def of(cls, filler: Message) -> Start:
        if filler.sparse != -1 and (filler.type != "gaussian" or filler.sparse < 0):
            raise NetError(
                f"a {filler.type} filler cannot have sparse: {filler.sparse}",
                fix="only a gaussian filler can be sparse, with a count of 0 or more",
            )
        if filler.type not in _TYPES:
            fix = did_you_mean(filler.type, _TYPES) or f"use one of {', '.join(_TYPES)}"
            raise NetError(f"unknown filler type {filler.type!r}", fix=fix)
        if filler.type == "msra" and filler.alpha:  # in happynear's fork, for a leaky ReLU
            options = {"variance_norm": filler.variance_norm, "scale": 2 / (1 + filler.alpha**2)}
            return cls(filler.type, options)
        return cls(filler.type, {name: getattr(filler, name) for name in _TYPES[filler.type]})

    @property
    def _generators(self) -> int:
        """How many random generators the filler draws from."""
        if self.filler in ("constant", "bilinear"):
            return 0
        return 1 if self.options.get("sparse", -1) < 0 else 2

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise any error that filling `shape` would, without drawing the values."""
        self._drawn(() if self._generators else shape, Reserved(0, 0))

    def deferred(self, shape: tuple[int, ...]) -> Callable[[], Array]:
        """A function that draws the values later, from seeds that are reserved now.

        It is never called if a weights file supplies the parameter.
        """
        return functools.partial(self._drawn, shape, reserve(self._generators))

    def _drawn(self, shape: tuple[int, ...], seeds: Reserved) -> Array:
        with seeds.redeemed() if self._generators else nullcontext():
            return self.values(shape)

    def values(self, shape: tuple[int, ...]) -> Array:
        from dragonlite.graph.fillers import fill

        try:
            return fill(self.filler, shape, **self.options)
        except ShapeError as error:
            if isinstance(error, RuntimeError) or self.filler == "constant":
                raise
            raise NetError(error.message, fix=error.fix) from None  # pycaffe raises RuntimeError
