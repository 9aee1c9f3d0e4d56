"""The default workspace, which new tensors join. `Tensor` cannot import `Workspace`, its user."""

from __future__ import annotations

import importlib
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dragonlite.graph.workspace import Workspace


class Defaults:
    #: The workspace that all threads share. Importing `workspace` makes the first.
    outermost: Workspace
    #: The workspace of this thread's innermost `as_default` block.
    entered: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


def get_default_workspace() -> Workspace:
    """The workspace of this thread's innermost `as_default` block, or else the shared one."""
    if not hasattr(Defaults, "outermost"):
        importlib.import_module("dragonlite.graph.workspace")
    return Defaults.entered.get() or Defaults.outermost
