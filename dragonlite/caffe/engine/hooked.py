"""Fires the hooks of a net and of its layers. They see copies, which nothing overwrites."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.core.memory import Array
from dragonlite.core.storage import Checkpoint, Storage
from dragonlite.nn.hooked import Hooks, fire


def _data(blobs: Sequence[Blob]) -> list[Array]:
    return [blob.data_storage.read().copy() for blob in blobs]


def _diffs(blobs: Sequence[Blob]) -> list[Array]:
    return [blob.diff_storage.read().copy() for blob in blobs]


def _has(hooks: Hooks, *moments: str) -> bool:
    return any(hook.moment in moments for hook in hooks)


def _differs(storage: Storage, array: Array) -> bool:
    return not np.array_equal(storage.read(), array, equal_nan=True)


def _store(storages: Sequence[Storage], arrays: Sequence[Array]) -> None:
    for storage, array in zip(storages, arrays, strict=True):
        if _differs(storage, array):
            storage.write(array)


@contextmanager
def around_forward(hooks: Hooks, bottoms: Sequence[Blob], tops: Sequence[Blob]) -> Iterator[None]:
    """Fire the forward hooks round the block. Their results replace `bottoms` and `tops`."""
    if _has(hooks, "forward_pre"):
        _store([b.data_storage for b in bottoms], fire(hooks, "forward_pre", _data(bottoms), ()))
    inputs = _data(bottoms) if _has(hooks, "forward") else []
    yield
    if _has(hooks, "forward"):
        _store([top.data_storage for top in tops], fire(hooks, "forward", inputs, _data(tops)))


@contextmanager
def around_backward(hooks: Hooks, bottoms: Sequence[Blob], tops: Sequence[Blob]) -> Iterator[None]:
    top_diffs = _diffs(tops) if _has(hooks, "backward") else []
    yield
    if _has(hooks, "backward"):
        diffs = fire(hooks, "backward", _diffs(bottoms), top_diffs)
        _store([bottom.diff_storage for bottom in bottoms], diffs)


class LayerHooks:
    """The hooks of one layer. A bottom that they replace is replaced for that layer alone."""

    def __init__(self, layer: NetLayer):
        self._hooks, self._bottoms, self._tops = layer.public._hooks, layer.bottoms, layer.tops
        apart = [bottom.data_storage for bottom in layer.bottoms if bottom not in layer.tops]
        self._replaceable = apart if _has(self._hooks, "forward_pre") else []
        #: The replacements of the last forward pass, which its backward pass reads too.
        self._replaced: dict[Storage, Array] = {}

    @contextmanager
    def around_forward(self) -> Iterator[None]:
        before = Checkpoint(self._replaceable)
        try:
            with around_forward(self._hooks, self._bottoms, self._tops):
                changed = (x for x, old in before.snapshots.items() if not x.holds(old))
                self._replaced = {storage: storage.read().copy() for storage in changed}
                yield
        finally:
            before.restore()

    @contextmanager
    def around_backward(self) -> Iterator[None]:
        before = Checkpoint(self._replaced)
        try:
            for storage, value in self._replaced.items():
                storage.write(value)
            with around_backward(self._hooks, self._bottoms, self._tops):
                yield
        finally:
            before.restore()
