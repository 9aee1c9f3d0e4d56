"""Counter-based random numbers: a hash of the stream's state and the element's position."""

from __future__ import annotations

import numpy as np

from dragonlite.core.dtypes import FLOAT32, UINT32, DType
from dragonlite.core.memory import Array
from dragonlite.errors import DTypeError
from dragonlite.graph.primitives.elementwise import Elementwise

#: The shifts and multipliers of a 32-bit mixer in which every bit depends on every other.
MIX_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
#: Random bits in a result: as many as a float32 below 1 can hold.
RANDOM_BITS = 24


def _mix(x: Array) -> Array:
    for shift, multiplier in MIX_ROUNDS:
        x = (x ^ (x >> np.uint32(shift))) * np.uint32(multiplier)
    return x


class RandomUniform(Elementwise, saved_as="random_uniform"):
    """A number in [0, 1) from a key, a counter and a position, all uint32."""

    def result_dtype(self, dtype: DType) -> DType:
        if dtype != UINT32:
            raise DTypeError(f"random numbers are made from uint32, not {dtype}")
        return FLOAT32

    def reference(self, key: Array, counter: Array, position: Array) -> Array:
        bits = _mix(_mix(position + key) ^ _mix(counter))
        return np.asarray((bits >> np.uint32(32 - RANDOM_BITS)) * 2.0**-RANDOM_BITS, FLOAT32)
