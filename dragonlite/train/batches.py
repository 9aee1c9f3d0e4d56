"""Where the toolkit's batches come from."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import FLOAT32, DType, is_float
from dragonlite.core.memory import Array
from dragonlite.errors import ArgumentError, DTypeError, ShapeError
from dragonlite.graph.seeds import new_generator
from dragonlite.nn.model import Model, parameters_of
from dragonlite.ops.settings import whole_number


class BatchSource(Protocol):
    @property
    def batches(self) -> int:
        """The number of batches in an epoch."""

    def next(self) -> tuple[Any, Any]:
        """The next batch, as (x, y). For a model with several inputs, x is a tuple."""


class Batcher:
    """Batches of the rows of some arrays, epoch after epoch. An epoch's last batch may be short.

    For a model with several inputs, `x` is a tuple of arrays, and so is the x of each batch.
    """

    def __init__(
        self,
        x: ArrayLike | tuple[ArrayLike, ...],
        y: ArrayLike,
        batch_size: int,
        shuffle: bool = False,
    ):
        self._y = as_array(y, None, "y")
        # A tuple with an item for each label is the rows of one input.
        self._several = isinstance(x, tuple) and self._y.shape[:1] != (len(x),)
        self._inputs = [
            as_array(each, None, "x")
            for each in (x if isinstance(x, tuple) and self._several else [x])
        ]
        for each in self._inputs:
            if not each.ndim or each.shape[:1] != self._y.shape[:1] or not len(each):
                raise ShapeError(
                    f"x has shape {each.shape} and y has shape {self._y.shape}",
                    fix="give both the same number of rows, and at least one",
                )
        self._size = whole_number(batch_size, "batch_size", 1)
        self.batches = math.ceil(len(self._y) / self._size)
        self._generator = new_generator() if shuffle else None
        self._order, self._turn = np.arange(len(self._y)), 0

    def next(self) -> tuple[Any, Array]:
        if self._generator and not self._turn:
            self._generator.shuffle(self._order)
        rows = self._order[self._turn * self._size :][: self._size]
        self._turn = (self._turn + 1) % self.batches
        inputs = tuple([x[rows] for x in self._inputs])
        return inputs if self._several else inputs[0], self._y[rows]

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[tuple[Any, Array]]:
        """What is left of the present epoch."""
        return (self.next() for _ in range(self.batches - self._turn))

    def state_dict(self) -> dict[str, Any]:
        shuffling = self._generator and self._generator.bit_generator.state
        return {
            "order": self._order.copy(),
            "turn": self._turn,
            "batch_size": self._size,
            "generator": shuffling,
        }

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        saved = len(values["order"]), values["batch_size"], bool(values["generator"])
        if saved != (own := (len(self._order), self._size, bool(self._generator))):
            message = f"the saved batcher's rows, batch size and shuffle are {saved}, not {own}"
            raise ArgumentError(message, fix="make the batcher as it was made then")
        self._order, self._turn = np.array(values["order"]), values["turn"]
        if self._generator:
            self._generator.bit_generator.state = values["generator"]


def float_type_of(model: Model) -> DType:
    types = [x.storage.dtype for x in parameters_of(model).values() if x.storage]
    return np.result_type(FLOAT32, *set(types))


def fitted(value: object, floats: DType, what: str) -> Array:
    """`value` as an array, with any floats in the model's dtype `floats`.

    NumPy makes float64 by default, which would otherwise spread through a float32 model.
    """
    array = as_array(value, None, what)
    return array.astype(floats, copy=False) if is_float(array.dtype) else array


def next_batch(batcher: BatchSource, floats: DType) -> list[Array]:
    """The arrays of the batcher's next batch: the inputs, and then the labels."""
    require_batcher(batcher)
    return _arrays_of(batcher.next(), floats)


def epoch_of(
    source: BatchSource | Iterable[Any], floats: DType
) -> tuple[Iterator[list[Array]], int | None]:
    """The batches of one epoch, as `next_batch` gives them; and their count, if that is known."""
    if (
        hasattr(source, "next")
        or not isinstance(source, Iterable)
        or isinstance(source, np.ndarray | str)
    ):
        batcher = cast(BatchSource, source)
        require_batcher(batcher)
        count = whole_number(batcher.batches, "batcher.batches", 0)
        return (next_batch(batcher, floats) for _ in range(count)), count
    return (_arrays_of(batch, floats) for batch in source), operator.length_hint(source) or None


def _arrays_of(batch: Any, floats: DType) -> list[Array]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise DTypeError(
            "a batch is not a pair",
            fix="return (x, y), with several inputs as a tuple in x",
        )
    *inputs, labels = batch
    # A DataLoader turns a tuple of inputs into a list, of arrays that are not NumPy's.
    loaded = isinstance(inputs[0], list) and not any(
        isinstance(x, np.ndarray) or not hasattr(x, "__dlpack__") for x in inputs[0]
    )
    if isinstance(inputs[0], tuple) or loaded:
        inputs[:1] = inputs[0]
    return [fitted(value, floats, "a batch") for value in (*inputs, labels)]


def require_batcher(batcher: BatchSource) -> None:
    if not hasattr(batcher, "next") or not hasattr(batcher, "batches"):
        raise DTypeError(
            f"a batcher needs `batches` and `next()`, which {type(batcher).__name__} lacks",
            fix="for arrays, use train.Batcher(x, y, batch_size)",
        )
