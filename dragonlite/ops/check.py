"""Conditions on values, such as labels in range."""

from __future__ import annotations

from dataclasses import dataclass

from dragonlite.errors import BadIndexError, Origin
from dragonlite.graph.elementwise import Elementwise
from dragonlite.graph.memory import Array
from dragonlite.graph.op import Gradients
from dragonlite.graph.sizes import Dim, Sizes
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import equal, where

NO_FAULT = float("-inf")


@dataclass(frozen=True)
class CheckedLabels(Elementwise):
    """Passes labels on. Whatever runs the graph also computes `fault`, and raises `error`."""

    classes: Dim
    ignored: int | None

    def reference(self, labels: Array) -> Array:
        return labels

    def grad(self, dy: Tensor, y: Tensor, labels: Tensor) -> Gradients:
        return [None]

    def fault(self, labels: Tensor) -> Tensor:
        """The largest bad label, or NO_FAULT. NaN counts as infinity."""
        good = (labels > -1) & (labels < self.classes)
        if self.ignored is not None:
            good = good | equal(labels, self.ignored)
        value = labels.astype("float32")
        return where(good, NO_FAULT, where(value > NO_FAULT, value, float("inf"))).max()

    def error(self, label: float, sizes: Sizes, origin: Origin | None) -> BadIndexError:
        classes = sizes(self.classes)
        found = (
            "a label is not a finite number"
            if label == float("inf")
            else f"label {label:g} is out of range"
        )
        return BadIndexError(
            f"{found}: there are {classes} classes, numbered 0 to {classes - 1}",
            origin=origin,
            fix="number the labels from 0, give the scores more outputs, or set ignore_label",
        )
