"""Where the toolkit's batches come from."""

from __future__ import annotations

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32, DType, is_float
from dragonlite.core.memory import Array
from dragonlite.errors import DTypeError, ShapeError
from dragonlite.graph.seeds import new_generator
from dragonlite.nn.model import Model, parameters_of
from dragonlite.ops.settings import whole_number


class BatchSource(Protocol):
    @property
    def batches(self) -> int:
        """How many make an epoch."""

    def next(self) -> tuple[Any, Any]:
        """(x, y). For a model with several inputs, x is a tuple."""


class Batcher:
    """Batches of the rows of two arrays, round and round. An epoch's last batch may be short."""

    def __init__(self, x: ArrayLike, y: ArrayLike, batch_size: int, shuffle: bool = False):
        self._x, self._y = as_array(x, None, "x"), as_array(y, None, "y")
        if not self._x.ndim or self._x.shape[:1] != self._y.shape[:1] or not len(self._x):
            raise ShapeError(
                f"x has shape {self._x.shape} and y has shape {self._y.shape}",
                fix="give both the same number of rows, and at least one",
            )
        self._size = whole_number(batch_size, "batch_size", 1)
        self.batches = math.ceil(len(self._x) / self._size)
        self._generator = new_generator() if shuffle else None
        self._order, self._turn = np.arange(len(self._x)), 0

    def next(self) -> tuple[Array, Array]:
        if self._generator and not self._turn:
            self._generator.shuffle(self._order)
        rows = self._order[self._turn * self._size :][: self._size]
        self._turn = (self._turn + 1) % self.batches
        return self._x[rows], self._y[rows]


def float_type_of(model: Model) -> DType:
    types = [x.storage.dtype for x in parameters_of(model).values() if x.storage]
    return np.result_type(FLOAT32, *set(types))


def fitted(value: object, floats: DType, what: str) -> Array:
    """NumPy makes float64 by default, which would otherwise spread through a float32 model."""
    array = as_array(value, None, what)
    return array.astype(floats, copy=False) if is_float(array.dtype) else array


def next_batch(batcher: BatchSource, floats: DType) -> list[Array]:
    """The inputs, and then the labels."""
    require_batcher(batcher)
    batch = batcher.next()
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise DTypeError(
            "the batcher's next() did not give a pair",
            fix="return (x, y), with several inputs as a tuple in x",
        )
    inputs = batch[0] if isinstance(batch[0], tuple) else [batch[0]]
    return [fitted(value, floats, "a batch") for value in (*inputs, batch[1])]


def require_batcher(batcher: BatchSource) -> None:
    if not hasattr(batcher, "next") or not hasattr(batcher, "batches"):
        raise DTypeError(
            f"a batcher needs `batches` and `next()`, which {type(batcher).__name__} lacks",
            fix="for arrays, use train.Batcher(x, y, batch_size)",
        )
