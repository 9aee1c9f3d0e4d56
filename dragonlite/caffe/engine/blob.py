"""`Blob`: a float32 array and its gradient."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.base.limits import LARGE_BYTES, require_memory
from dragonlite.base.turns import WatchedTurn
from dragonlite.caffe.formats.stored_blob import MAX_AXES
from dragonlite.core.arrays import as_array
from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage
from dragonlite.errors import DTypeError, NetError, ShapeError

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor

_MAX_COUNT = 2**40  # a larger blob is a typo, on any machine


class Blob:
    """A float32 array and its gradient.

    `data` and `diff` are live views: they show later passes, and writing to them takes effect.
    """

    def __init__(self, name: str = "", looks: set[Storage] | None = None):
        self.name = name
        self.data_storage = Storage((0,))
        self._diff = Storage((0,))
        self.find_tensor: Callable[[], Tensor] | None = None
        #: Shared with the net, which keeps the storages that are added here in its later plans.
        self._looks = set() if looks is None else looks
        #: The net's lock, in a blob that a user holds. The engine's own blobs need none.
        self.turn: WatchedTurn | None = None

    @property
    def tensor(self) -> Tensor:
        """The blob in a scripted graph. The two have one value: a write to either shows in both.

        A blob that a layer computes is that expression, of the net's inputs and weights.
        """
        if self.find_tensor is None:
            raise NetError(f"blob {self.name!r} belongs to no net, so it has no tensor")
        return self.find_tensor()

    @property
    def diff_storage(self) -> Storage:
        self._diff.resize(self.data_storage.shape)
        return self._diff

    @property
    def data(self) -> Array:
        return self._view(self.data_storage)

    @data.setter
    def data(self, value: ArrayLike) -> None:
        self._assign(self.data, value)

    @property
    def diff(self) -> Array:
        return self._view(self.diff_storage)

    @diff.setter
    def diff(self, value: ArrayLike) -> None:
        self._assign(self.diff, value)

    def _view(self, storage: Storage) -> Array:
        self._looks.add(storage)
        return self.turn.run(storage.view) if storage.pending and self.turn else storage.view()

    def _assign(self, view: Array, value: ArrayLike) -> None:
        array = as_array(value, view.dtype, f"the value for blob {self.name!r}")
        if array.shape not in (view.shape, ()):
            raise ShapeError(
                f"blob {self.name!r} has shape {view.shape}, not {array.shape}",
                fix="reshape the blob first; or broadcast, with blob.data[...] = array",
            )
        np.copyto(view, array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data_storage.shape

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *dims: int) -> None:
        """Change the shape. The contents stay unless the blob grows beyond any size it has had."""
        try:
            shape = tuple(map(operator.index, dims))
        except TypeError:
            raise DTypeError(
                f"blob {self.name!r} cannot take the shape {dims}",
                fix="give whole numbers, one by one: blob.reshape(*array.shape)",
            ) from None
        count = math.prod(shape)
        extent = count or math.prod(filter(None, shape))  # NumPy refuses huge sizes beside a zero
        if len(shape) > MAX_AXES or min(shape, default=0) < 0 or extent > _MAX_COUNT:
            raise ShapeError(
                f"blob {self.name!r} cannot take the shape {shape}",
                fix=f"use at most {MAX_AXES} sizes, none negative, that fit in memory",
            )
        if 4 * count >= LARGE_BYTES and shape != self.shape:
            what = f"blob {self.name!r} of shape {shape}" if self.name else f"shape {shape}"
            require_memory(4 * count, what, "use smaller sizes", more=False)
        if self.turn:
            self.turn.run(self.data_storage.resize, shape)
        else:
            self.data_storage.resize(shape)

    def _legacy_size(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise ShapeError(f"blob {self.name!r} has more than 4 axes", fix="use blob.shape")
        return (*self.shape, 1, 1, 1, 1)[axis]

    @property
    def num(self) -> int:
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        return self._legacy_size(3)

    def __repr__(self) -> str:
        return f"Blob({self.name!r}, shape={self.shape})"


class ReshapedBlob(Blob):
    """Another blob's elements in another shape, as `share_mode: PERMISSIVE` gives a layer."""

    def __init__(self, owner: Blob, shape: tuple[int, ...]):
        super().__init__(owner.name)
        self._owner = owner
        self._shape = shape
        self.find_tensor = lambda: owner.tensor.reshape(shape)

    def _view(self, storage: Storage) -> Array:
        owner = self._owner
        return (owner.data if storage is self.data_storage else owner.diff).reshape(self._shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape
