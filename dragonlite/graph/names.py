"""A workspace's table of names."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor
from collections.abc import MutableMapping


class Names(MutableMapping[str, "Tensor"]):
    """Tensors by name, in the order they were added.

    A loosened tensor is held weakly, so it is listed only while something else keeps it alive.
    """

    def __init__(self) -> None:
        self._held: dict[str, Tensor | weakref.ref[Tensor]] = {}

    def __getitem__(self, name: str) -> Tensor:
        held = self._held[name]
        if (tensor := held() if isinstance(held, weakref.ref) else held) is None:
            raise KeyError(name)
        return tensor

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self._held[name] = tensor

    def __delitem__(self, name: str) -> None:
        del self._held[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.alive())

    def __len__(self) -> int:
        return len(self.alive())

    def alive(self) -> dict[str, Tensor]:
        return {name: x for name in list(self._held) if (x := self.get(name)) is not None}

    def was_given(self, name: str) -> bool:
        """Whether a tensor has this name, or had it until it was garbage-collected.

        Names are not reused, so that they do not depend on when the collector runs.
        """
        return name in self._held

    def loosen(self, name: str) -> None:
        """Hold the tensor of this name by a weak reference from now on."""
        self._held[name] = weakref.ref(self[name])

    def is_loose(self, name: str) -> bool:
        return isinstance(self._held.get(name), weakref.ref)
