"""An LRU cache that an object can own. `lru_cache` on a method would make a reference cycle."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")


class Recent(dict[_K, _V]):
    """The values of the last `limit` keys that were asked for."""

    def __init__(self, limit: int):
        self._limit = limit

    def find(self, key: _K, make: Callable[..., _V], *arguments: Any) -> _V:
        """The value for `key`, which is `make(*arguments)` unless it is known."""
        if (value := self.pop(key, None)) is None:
            value = make(*arguments)
            if len(self) >= self._limit:
                self.pop(next(iter(self)), None)
        self[key] = value
        return value
