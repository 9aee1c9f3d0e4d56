"""Fills in the blobs that a fused pass dropped, when someone first looks at one."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from dragonlite.backends.base import Backend
from dragonlite.caffe.engine.layer_mode import GraphLayer, Stores
from dragonlite.core.storage import Storage
from dragonlite.graph.tensor import Tensor


class Replay:
    """The `pending` promise of every storage in `dropped`, until a later pass writes to it.

    `snapshots` hold the `leaves`, all that the pass read: inputs, weights, statistics and random
    counters.
    """

    def __init__(
        self,
        layers: Sequence[GraphLayer],
        backend: Backend,
        leaves: Sequence[Tensor],
        snapshots: list[Storage],
        changed: Container[Tensor],
        dropped: Sequence[Storage],
        diffs: Container[Storage],
    ):
        self._layers = layers
        self._backend = backend
        self._leaves, self.snapshots = leaves, snapshots
        self._changed = changed
        self._dropped = dropped
        self._diffs = diffs

    def __call__(self) -> None:
        owed = {storage: storage.shape for storage in self._dropped if storage.pending is self}
        snapshots = dict(zip(self._leaves, self.snapshots, strict=True))
        stores = _Redirected(snapshots, self._changed, owed)
        for storage in owed:
            storage.pending = None
        try:
            for layer in self._layers:
                layer.forward(self._backend, stores)
            if any(storage in self._diffs for storage in owed):
                for layer in reversed(self._layers):
                    layer.backward(self._backend, stores)
        except BaseException:  # Ctrl-C must not leave stale values that look fresh
            for storage in owed:
                storage.pending = self
            raise
        finally:
            for storage, shape in owed.items():  # the net may have been reshaped since
                storage.resize(shape)


class _Redirected(Stores):
    """Reads come from the snapshots. Only what is owed is written; the rest goes to scratch."""

    def __init__(
        self,
        snapshots: Mapping[Tensor, Storage],
        changed: Container[Tensor],
        owed: Container[Storage],
    ):
        self._owed = owed
        self._stand_ins = {
            leaf.storage: Storage.of(old.read()) if leaf in changed else old
            for leaf, old in snapshots.items()
        }
        self._unwanted: dict[Tensor, Storage] = {}

    def __call__(self, storage: Storage) -> Storage:
        if storage in self._owed:
            return storage
        if storage not in self._stand_ins:
            self._stand_ins[storage] = Storage(storage.shape, storage.dtype)
        return self._stand_ins[storage]

    def saved(self, layer: GraphLayer) -> dict[Tensor, Storage]:
        return layer.saved if layer.saved_marker in self._owed else self._unwanted
