"""Finding the true elements of a mask. That runs on the host: their count depends on the data."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dragonlite.core.dtypes import INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import symbol
from dragonlite.graph.host import HostOp
from dragonlite.graph.op import Spec

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


class TruePlaces(HostOp, saved_as="true_places"):
    """The row-major flat indices of a mask's true elements, in order."""

    def infer(self, mask: Tensor) -> Spec:
        return Spec((symbol("the count of true elements"),), INT64)

    def reference(self, mask: Array) -> Array:
        return np.flatnonzero(mask).astype(INT64, copy=False)
