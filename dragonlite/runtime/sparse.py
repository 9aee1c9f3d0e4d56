"""Values that are zero but for a few rows, as an embedding's gradient is.

A pass stores only the rows, and the whole is made if someone reads it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.core.storage import Storage

#: Writes the sum of some rows, given as indices and values, to a storage.
Scatter = Callable[[Storage, Storage, Storage], None]


class Rows(NamedTuple):
    #: The rows' numbers, which are distinct and rising.
    indices: Array
    values: Array


def _write_distinct(indices: Storage, values: Storage, target: Storage) -> None:
    whole = np.zeros(target.shape, target.dtype)
    whole[indices.read()] = values.read()
    target.write(whole)


class SparseRows:
    """What is `pending` on a storage whose value is the sum of `values`, at the rows `indices`."""

    def __init__(
        self, target: Storage, indices: Storage, values: Storage, scatter: Scatter = _write_distinct
    ):
        self._target, self._shape = weakref.ref(target), target.shape
        self._indices, self._values, self._scatter = indices, values, scatter

    def __call__(self) -> None:
        if (target := self._target()) is None:
            return
        shape = target.shape
        try:
            target.resize(self._shape)
            self._scatter(self._indices, self._values, target)
        except BaseException:  # Ctrl-C must not leave a stale value that looks fresh
            target.pending = self
            raise
        finally:
            target.resize(shape)

    def leave(self) -> None:
        """Make this the target's pending value. If user code has a view, write it at once."""
        if target := self._target():
            target.memory.note_change()
            target.pending = self
            if target.memory.lent:
                self()

    @property
    def is_few(self) -> bool:
        return are_few(self._indices.shape[0], self._shape[0])

    def summed(self) -> Rows:
        """The rows, with repeated ones added up. As in the kernel, a bad index is clamped."""
        indices, values = (
            self._indices.read().ravel().clip(0, self._shape[0] - 1),
            self._values.read(),
        )
        order = np.argsort(indices, kind="stable")
        starts = np.flatnonzero(np.diff(indices[order], prepend=-1))
        if len(starts) == len(order):
            return Rows(indices[order], values[order])
        return Rows(indices[order[starts]], np.add.reduceat(values[order], starts))


def are_few(count: int, rows: int) -> bool:
    """Whether picking so many rows of a table is faster than a pass over it all."""
    return 16 * count <= rows
