"""Pickles that refer to live objects by their position in a list, in place of copying them.

They are only for the user's own cache. A model's files never hold a pickle.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any


def dumps(value: object, members: Sequence[object]) -> bytes:
    """`value` as a pickle, in which each of `members` is only its position in that list."""
    numbers = {id(member): number for number, member in enumerate(members)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: object) -> int | None:
            return numbers.get(id(thing))

    Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def loads(content: bytes, members: Sequence[object]) -> Any:
    """The value that `dumps` wrote, with these `members` in place of those that it was given."""
    return _Unpickler(content, members).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, members: Sequence[object]):
        super().__init__(io.BytesIO(content))
        self._members = members

    def persistent_load(self, number: int) -> object:
        return self._members[number]
