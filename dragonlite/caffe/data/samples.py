"""The source of the forks' data layers, which make their batches one sample at a time."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dragonlite.backends.cpu.run.threads import thread_count
from dragonlite.base.limits import require_memory
from dragonlite.caffe.data.entries import Entries
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.source import Batch, naming
from dragonlite.errors import ShapeError
from dragonlite.graph.seeds import new_generator
from dragonlite.proto import Message

#: An array for each top.
Sample: TypeAlias = Sequence[NDArray[Any]]


def stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    """One top of a batch: the samples' `arrays` for that top, stacked."""
    if len(shapes := dict.fromkeys(x.shape for x in arrays)) > 1:
        message = f"one batch has samples of shapes {' and '.join(map(str, list(shapes)[:2]))}"
        raise ShapeError(message, fix="resize or crop them to one size, or set batch_size to 1")
    return np.stack(arrays, dtype=np.float32)


class SampleSource:
    """Batches of the samples that a subclass makes of its entries, in several threads.

    Each sample has a generator of its own, so a batch depends on nothing but its place.
    """

    def __init__(self, layer: Message, entries: Entries, batch_size: int, rand_skip: int = 0):
        """Make one sample to learn the shapes, so a subclass must call this last."""
        self._entries, self._batch_size, self._rand_skip = entries, batch_size, rand_skip
        self._top_count = len(layer.top)
        self.place = Place.first(new_generator())
        try:
            (first,) = self._samples(self.place, 1)
            nbytes = 4 * batch_size * sum(x.size for x in first)
            require_memory(nbytes, f"a batch of {batch_size}", "lower batch_size")
            tops = self.joined([first] * batch_size)[: self._top_count]
        except BaseException:
            entries.close()
            raise
        self.shapes: list[tuple[int, ...]] = [top.shape for top in tops]

    def sample(self, entry: Any, rng: np.random.Generator, place: Place) -> Sample:
        raise NotImplementedError

    def joined(self, samples: Sequence[Sample]) -> Batch:
        return [stacked(arrays) for arrays in zip(*samples, strict=True)]

    def next_batch(self) -> Batch:
        place, self.place = self.place, self.place.following()
        return self.joined(self._samples(place, self._batch_size))[: self._top_count]

    def close(self) -> None:
        self._entries.close()

    def _samples(self, place: Place, count: int) -> list[Sample]:
        def made(located: tuple[str, Any], rng: np.random.Generator) -> Sample:
            with naming(located[0]):
                return self.sample(located[1], rng, place)

        start = place.first_sample(self._batch_size, self._rand_skip)
        work = self._entries.read(place, start, count), place.draws().spawn(count)
        # The kernels have the other threads.
        if (threads := min(count, thread_count() // 2)) < 2:
            return list(map(made, *work))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(made, *work))
