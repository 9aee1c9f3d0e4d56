"""Where a source stands in its endless stream of batches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The purposes of random numbers. Each has a generator of its own, so they are independent.
_BATCH, _ORDER, _SKIP = range(3)


class Place(NamedTuple):
    """A position in a stream of batches.

    A batch depends only on its number and the key, and not on the batches before it. So a snapshot
    needs only these two numbers, and ranks share a stream by taking turns.
    """

    #: The seed of all shuffling and augmentation.
    key: int = 0
    #: The number of the next batch.
    batch: int = 0
    #: How many ranks take turns.
    stride: int = 1

    @classmethod
    def first(cls, rng: np.random.Generator) -> Place:
        return cls(int(rng.integers(2**63)))

    def following(self) -> Place:
        """The place of this rank's next batch."""
        return Place(self.key, self.batch + self.stride, self.stride)

    def draws(self) -> np.random.Generator:
        """The generator for this batch's own random choices, such as crops and mirrors."""
        return self._generator(_BATCH, self.batch)

    def order(self, count: int, shuffle: bool, *which: int) -> NDArray[np.int64]:
        """The order of `count` things, in the pass and the file that `which` numbers."""
        return self._generator(_ORDER, *which).permutation(count) if shuffle else np.arange(count)

    def first_sample(self, batch_size: int, rand_skip: int = 0) -> int:
        """How many samples come before this batch, over all passes."""
        skipped = int(self._generator(_SKIP).integers(rand_skip)) if rand_skip else 0
        return skipped + self.batch * batch_size

    def _generator(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.key, spawn_key=purpose))
