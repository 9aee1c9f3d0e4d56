"""A layer as OpenCV shows it: a name, a type and weights."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.quantization import Grid
from dragonlite.core.storage import Storage
from dragonlite.dnn.opencv import public
from dragonlite.errors import DTypeError


def as_mat(array: Array) -> Array:
    """A copy of `array` with two axes or more, as all of OpenCV's arrays have."""
    return array.copy() if array.ndim > 1 else array.reshape(-1, 1).copy()


class Layer:
    def __init__(
        self,
        name: str,
        type: str,
        weights: Iterable[Array],
        changed: set[Layer],
        inputs: Sequence[str] | None = None,
    ):
        """Only the net's input layer has `inputs`, which are the names of the net's inputs."""
        self.name = name
        self.type = type
        self.weights = list(weights)
        #: `weights` as an engine holds them, once one has. Replicas share this list.
        self.storages: list[Storage] = []
        #: Where the net learns which layers have new weights.
        self._changed = changed
        self._inputs = inputs
        #: From an int8 file: for each bottom, the grid that the layer reads it on, if any.
        self.grids: tuple[Grid | None, ...] = ()

    def outputNameToIndex(self, outputName: str) -> int:
        """The index of the net's input with this name, or -1, on the input layer.

        Any other layer gives 0.
        """
        if self._inputs is None:
            return 0
        return self._inputs.index(outputName) if outputName in self._inputs else -1

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of the weights. Assign a list to replace them."""
        return tuple(map(as_mat, self.weights))

    @blobs.setter
    @public
    def blobs(self, arrays: Iterable[ArrayLike]) -> None:
        if not isinstance(arrays, list | tuple):
            message = f"the blobs of layer {self.name!r} cannot be a {type(arrays).__name__}"
            raise DTypeError(message, fix="give a list of arrays, even of one")
        what = f"a blob of layer {self.name!r}"
        self.weights = [np.array(as_array(array, FLOAT32, what)) for array in arrays]
        self.storages = []
        self._changed.add(self)

    def twin(self, changed: set[Layer]) -> Layer:
        """The same layer for a replica of the net."""
        twin = copy.copy(self)
        twin._changed = changed
        return twin

    def __repr__(self) -> str:
        return f"Layer({self.name!r}, type={self.type!r})"
