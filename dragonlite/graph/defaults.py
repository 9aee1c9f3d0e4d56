"""Which workspace new tensors join. It is apart from `Workspace`, which itself declares tensors."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dragonlite.graph.workspace import Workspace


class Defaults:
    #: Shared by all threads. Importing `workspace` makes the first.
    outermost: Workspace
    #: That of this thread's innermost `as_default` block.
    entered: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


def get_default_workspace() -> Workspace:
    """That of this thread's innermost `as_default` block, or else the one that threads share."""
    return Defaults.entered.get() or Defaults.outermost
