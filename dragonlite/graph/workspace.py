"""A namespace of tensors."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from dragonlite.errors import UnknownNameError, did_you_mean
from dragonlite.graph.scopes import setting

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor


class Workspace:
    """Holds named tensors, and so their values. `workspace[name]` finds one."""

    def __init__(self, name: str = ""):
        self.name = name
        self._tensors: dict[str, Tensor] = {}
        self._last_number: dict[str, int] = {}

    def as_default(self) -> AbstractContextManager[Workspace]:
        """Declare tensors in this workspace, in this thread, until the block ends."""
        return setting(_default, self)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise UnknownNameError(
                f"the workspace has no tensor named {name!r}",
                fix=did_you_mean(name, self._tensors)
                or "declare it first, or enter its workspace with as_default()",
            )
        return self._tensors[name]

    def names(self) -> list[str]:
        return list(self._tensors)

    def add(self, tensor: Tensor, base: str, suffix: str = "") -> str:
        """Register `tensor` under the first free name of base, base_1, base_2, and so on."""
        name = base + suffix
        while name in self._tensors:
            number = self._last_number[base] = self._last_number.get(base, 0) + 1
            name = f"{base}_{number}{suffix}"
        self._tensors[name] = tensor
        return name


_default: ContextVar[Workspace] = ContextVar("workspace", default=Workspace())  # noqa: B039


def get_default_workspace() -> Workspace:
    return _default.get()
