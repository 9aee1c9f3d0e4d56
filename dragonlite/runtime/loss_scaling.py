"""How an update adjusts the loss scale of float16 training, on the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from dragonlite.backends.base import LossScale
from dragonlite.core.dtypes import BOOL, FLOAT32, INT64
from dragonlite.core.storage import Storage
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import maximum, minimum, where

INITIAL, LARGEST = 2.0**10, 2.0**24
#: After so many steps in a row with finite gradients, the scale doubles.
GROWTH_INTERVAL = 2000
# Until the first overflow, the scale leaps while no scaled gradient reaches this size. So a run
# finds its scale from below, and need not skip its first steps. float16 ends at 2 ** 16.
_FAR_BELOW, _LEAP = 2.0**8, 16


class Adjustment(NamedTuple):
    """The part of an update's graph that judges the gradients and moves the loss scale."""

    #: Whether the gradients are finite.
    finite: Tensor
    #: Whether they are not, and no lower scale can mend that.
    fails: Tensor
    #: The next value of each leaf that holds the scale's state.
    state: dict[Tensor, Tensor]


class DynamicLossScale(LossScale):
    """A scale that halves whenever a gradient overflows, and grows while none does."""

    def __init__(self) -> None:
        super().__init__(INITIAL)
        self._good_steps, self._has_overflowed = Storage((), INT64), Storage((), BOOL)

    def adjusted(self, gradients: Sequence[Tensor], frozen: Tensor) -> Adjustment:
        """The graph of the next scale, from a step's `gradients`. While `frozen`, it stays."""
        storages = self.factor, self._good_steps, self._has_overflowed
        scale, good, has_overflowed = (Tensor.leaf((), x.dtype, x) for x in storages)
        largest = functools.reduce(maximum, (abs(x).max().astype(FLOAT32) for x in gradients))
        finite = largest < math.inf
        is_hopeless, doubles = ~finite & (scale <= 1), good + 1 >= GROWTH_INTERVAL
        leaps = ~has_overflowed & (largest * scale < _FAR_BELOW)
        raised = minimum(where(leaps, scale * _LEAP, where(doubles, scale * 2, scale)), LARGEST)
        state = {
            scale: where(finite, raised, where(is_hopeless, INITIAL, scale / 2)),
            good: where(finite & ~doubles, good + 1, 0),
            has_overflowed: has_overflowed | ~finite,
        }
        return Adjustment(finite, is_hopeless, {x: where(frozen, x, y) for x, y in state.items()})
