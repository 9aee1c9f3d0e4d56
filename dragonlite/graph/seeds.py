"""The one seed behind fillers, data augmentation and the graph's random streams.

NumPy's global generator is never touched.
"""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from dragonlite.base.turns import Turn
from dragonlite.core.storage import Storage
from dragonlite.graph.scopes import setting


class _State:
    def __init__(self) -> None:
        self.streams: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self.reset(None)

    def reset(self, seed: int | None) -> None:
        self.entropy = int.from_bytes(os.urandom(16)) if seed is None else seed
        self.draws = 0
        self.stream_count = 0
        #: From a checkpoint: the states of streams, by their numbers.
        self.resumed: dict[int, list[int]] = {}

    def start(self, stream: Storage) -> None:
        number = self.streams[stream]
        first = np.random.SeedSequence(self.entropy, spawn_key=(number,)).generate_state(
            2, np.uint32
        )
        stream.write(np.array(self.resumed.pop(number, first), np.uint32))


_state, _turn = _State(), Turn()
_parent: ContextVar[np.random.Generator | None] = ContextVar("parent", default=None)


def set_random_seed(seed: int) -> None:
    """Make every later draw repeatable, on every back end alike."""
    _state.reset(operator.index(seed) % 2**64)
    for stream in list(_state.streams):
        _state.start(stream)


def random_state() -> dict[str, Any]:
    """The state that all later draws depend on. Streams are numbered in order of creation."""
    streams = _state.resumed | {
        number: x.read().tolist() for x, number in list(_state.streams.items())
    }
    return {"entropy": _state.entropy, "draws": _state.draws, "streams": sorted(streams.items())}


def set_random_state(saved: Mapping[str, Any]) -> None:
    """Restore what `random_state` gave. A stream that does not exist yet is restored once made."""
    _state.entropy, _state.draws, _state.resumed = (
        saved["entropy"],
        saved["draws"],
        dict(saved["streams"]),
    )
    for stream in list(_state.streams):
        _state.start(stream)


class Reserved(NamedTuple):
    """The seeds of some generators, set aside for draws that come later, or never."""

    entropy: int
    first: int

    def parent(self) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self.entropy).advance(self.first))

    def redeemed(self) -> AbstractContextManager[object]:
        """In the block, `new_generator` gives what it would have when these were reserved."""
        return setting(_parent, self.parent())


def reserve(generators: int) -> Reserved:
    """Set aside the seeds of the next `generators` calls of `new_generator`."""
    with _turn.lock:
        _state.draws += generators
        return Reserved(_state.entropy, _state.draws - generators)


def new_generator() -> np.random.Generator:
    """An independent generator for host-side draws."""
    return np.random.default_rng((_parent.get() or reserve(1).parent()).integers(2**63))


@contextmanager
def drawing_from(stream: Storage) -> Iterator[None]:
    """Make the block's host-side draws depend on `stream` alone, and then advance it."""
    state = stream.read().copy()
    with setting(_parent, np.random.default_rng(state)):
        yield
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
