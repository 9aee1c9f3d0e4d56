"""The one seed behind fillers, data augmentation and the graph's random streams.

NumPy's global generator is never touched.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from dragonlite.core.storage import Storage


class _State:
    def __init__(self) -> None:
        self.streams: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self.reset(None)

    def reset(self, seed: int | None) -> None:
        self.entropy = np.random.SeedSequence(seed).entropy
        self.generator = np.random.default_rng(self.entropy)
        self.stream_count = 0

    def start(self, stream: Storage) -> None:
        sequence = np.random.SeedSequence(self.entropy, spawn_key=(self.streams[stream],))
        stream.write(sequence.generate_state(2, np.uint32))


_state = _State()
_parent: ContextVar[np.random.Generator | None] = ContextVar("parent", default=None)


def set_random_seed(seed: int) -> None:
    """Make every later draw repeatable, on every back end alike."""
    _state.reset(operator.index(seed) % 2**64)
    for stream in list(_state.streams):
        _state.start(stream)


def new_generator() -> np.random.Generator:
    """An independent generator for host-side draws."""
    return np.random.default_rng((_parent.get() or _state.generator).integers(2**63))


@contextmanager
def drawing_from(stream: Storage) -> Iterator[None]:
    """Make the block's host-side draws depend on `stream` alone, and then advance it."""
    state = stream.read().copy()
    token = _parent.set(np.random.default_rng(state))
    try:
        yield
    finally:
        _parent.reset(token)
    stream.write(state + np.array([0, 1], np.uint32))


def new_stream() -> Storage:
    """The state of a counter-based random stream: a key and a counter."""
    stream = Storage((2,), np.uint32)
    count_as_stream(stream)
    _state.start(stream)
    return stream


def count_as_stream(stream: Storage) -> None:
    """Register `stream` as a random stream, so that `set_random_seed` restarts it."""
    # Streams that are alive keep their numbers, so reseeding restarts them where a rerun would.
    _state.streams[stream] = _state.stream_count
    _state.stream_count += 1


def is_stream(storage: Storage) -> bool:
    return storage in _state.streams
