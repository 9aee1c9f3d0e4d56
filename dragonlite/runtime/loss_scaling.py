"""How an update adjusts the loss scale of float16 training, on the device."""

from __future__ import annotations

from dragonlite.backends.base import LossScale
from dragonlite.core.dtypes import INT64
from dragonlite.core.storage import Storage
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import minimum, where

INITIAL, LARGEST = 2.0**16, 2.0**24
#: After so many steps in a row with finite gradients, the scale doubles.
GROWTH_INTERVAL = 2000


class DynamicLossScale(LossScale):
    """A scale that halves whenever a gradient overflows, and slowly grows again."""

    def __init__(self) -> None:
        super().__init__(INITIAL)
        self._good_steps = Storage((), INT64)

    def adjusted(self, finite: Tensor, frozen: Tensor) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """Whether the gradients are bad at any scale, and the scale's next state.

        `finite` says whether they are finite at this one. While `frozen` holds, the state stays.
        """
        scale, good = (Tensor.leaf((), x.dtype, x) for x in (self.factor, self._good_steps))
        is_hopeless, grows = ~finite & (scale <= 1), good + 1 >= GROWTH_INTERVAL
        raised = where(grows, minimum(scale * 2, LARGEST), scale)
        state = {
            scale: where(finite, raised, where(is_hopeless, INITIAL, scale / 2)),
            good: where(finite & ~grows, good + 1, 0),
        }
        return is_hopeless, {x: where(frozen, x, new) for x, new in state.items()}
