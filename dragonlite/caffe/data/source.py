"""What every source of batches offers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dragonlite.caffe.data.place import Place
from dragonlite.errors import Error, NetError
from dragonlite.proto import Message

Batch: TypeAlias = list[NDArray[np.float32]]


class BatchSource(Protocol):
    """An endless stream of batches. Its errors name files and records; callers add the layer."""

    shapes: list[tuple[int, ...]]
    """The shape of each top in the first batch. Later ones differ only if the records do."""

    place: Place
    """Which batch comes next. It may be set to any other."""

    def next_batch(self) -> Batch:
        """The batch at `place`: a new C-contiguous array for each top, for the caller to keep.

        After an interrupt at any line, the next call gives the batch at `place`, which is either
        the interrupted one or the one after it.
        """

    def close(self) -> None:
        """Release files and threads. Closing again does nothing."""


def require_settings(layer: Message, block: str, *names: str) -> None:
    """Raise unless each of these fields of the layer's `block` is neither zero nor empty."""
    for name in names:
        if not getattr(getattr(layer, block), name):
            wanted = "a path" if name == "source" or name.endswith("path") else "a positive number"
            raise NetError(f"{block} needs a {name}", fix=f"set {name} to {wanted} in {block}")


@contextmanager
def naming(location: str) -> Iterator[None]:
    """Open the message of any `Error` in the block with the record or the line that caused it."""
    try:
        yield
    except Error as error:
        error.message = f"{location}: {error.message}"
        error.args = (error.message,)
        raise


def closed_error() -> NetError:
    return NetError("the data source is closed", fix="build the net again to read more batches")
