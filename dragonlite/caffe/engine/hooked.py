"""Fires the hooks of a net and of its layers. They see copies, which nothing overwrites."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dragonlite.backends.base import Backend
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.layer import Layer
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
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
    """What `forward_pre` hooks return is written into `bottoms`."""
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


class HookedLayer:
    """The layer gets copies of its bottoms, so that a hook replaces them for it alone."""

    def __init__(self, layer: Layer):
        self._layer = layer
        self._bottoms = list(layer.bottoms)
        if _has(layer.public._hooks, "forward_pre"):
            for index, blob in enumerate(layer.bottoms):
                if blob not in layer.tops:
                    self._bottoms[index] = copy.copy(blob)  # with the same diff
                    self._bottoms[index].data_storage = Storage()

    @contextmanager
    def _on_own_bottoms(self) -> Iterator[None]:
        shared, self._layer.bottoms = self._layer.bottoms, self._bottoms
        try:
            yield
        finally:
            self._layer.bottoms = shared

    def forward(self, backend: Backend) -> None:
        layer = self._layer
        for own, shared in zip(self._bottoms, layer.bottoms, strict=True):
            if own is not shared:
                own.data_storage.write(shared.data_storage.read())
        with self._on_own_bottoms(), around_forward(layer.public._hooks, self._bottoms, layer.tops):
            layer.forward(backend)

    def backward(self, backend: Backend) -> None:
        layer = self._layer
        with (
            self._on_own_bottoms(),
            around_backward(layer.public._hooks, self._bottoms, layer.tops),
        ):
            layer.backward(backend)
