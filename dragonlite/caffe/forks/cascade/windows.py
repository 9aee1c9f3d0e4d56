"""Cascade R-CNN's lists of images with their objects."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dragonlite.base.files import read_lines
from dragonlite.caffe.data.entries import Listed
from dragonlite.caffe.data.image_list import under, whole_number
from dragonlite.caffe.data.place import Place
from dragonlite.core.memory import Array
from dragonlite.errors import FormatError

_FORM = "`# index`, a path, channels, height and width, the objects, and the regions to ignore"


class Listing(NamedTuple):
    path: str
    is_tall: bool
    #: Rows of (left, top, right, bottom, class, ignored, difficult).
    objects: Array
    #: The boxes of regions that are neither object nor background.
    unknown: Array


def read_windows(path: str, root: str) -> list[tuple[str, Listing]]:
    lines = enumerate(read_lines(path, "window file"), start=1)
    words = deque((number, word) for number, line in lines for word in line.split())
    line, found = 1, []

    def take() -> str:
        nonlocal line
        line, word = words.popleft()
        return word

    def table(width: int) -> Array:
        if (count := whole_number(take())) < 0:
            raise ValueError(count)
        return np.array([float(take()) for _ in range(count * width)], np.float32).reshape(
            -1, width
        )

    try:
        while words:
            if (mark := take()) != "#":
                raise ValueError(mark)
            start, _, name = line, whole_number(take()), take()
            _, height, width = (whole_number(take()) for _ in range(3))
            objects = table(7)[:, [3, 4, 5, 6, 0, 1, 2]]
            found.append(
                (f"{path}:{start}", Listing(under(root, name), height >= width, objects, table(4)))
            )
    except (IndexError, ValueError):
        raise FormatError(
            f"{path}:{line}: the entry cannot be read", fix=f"write {_FORM}"
        ) from None
    if not found:
        raise FormatError(f"{path!r} lists no images", fix=f"write {_FORM}")
    return found


class ByOrientation(Listed):
    """Gives each batch only tall images or only wide ones. A few repeat to fill batches."""

    def __init__(self, entries: Sequence[tuple[str, Listing]], batch_size: int):
        groups = [[x for x in entries if x[1].is_tall == tall] for tall in (True, False)]
        groups = [(group * batch_size)[: len(group) + -len(group) % batch_size] for group in groups]
        super().__init__([*groups[0], *groups[1]], shuffle=True)
        self._tall, self._batch_size = len(groups[0]), batch_size

    def order(self, place: Place, epoch: int) -> NDArray[np.int64]:
        mixed = super().order(place, epoch)
        batches = mixed[(mixed >= self._tall).argsort(kind="stable")].reshape(-1, self._batch_size)
        return batches[place.order(len(batches), True, epoch, 1)].ravel()
