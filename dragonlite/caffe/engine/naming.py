"""A net's workspace, which is made only when a tensor of the net is asked for."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING

from dragonlite.base.turns import Turn
from dragonlite.graph.scopes import current_origin, origin_scope

if TYPE_CHECKING:
    from dragonlite.graph.workspace import Workspace

_turn = Turn()


class Naming:
    """Declares tensors in the `workspace` that is given, or else, later, in one of its own."""

    def __init__(self, name: str = "", workspace: Workspace | None = None):
        self._name, self._workspace = name, workspace
        self._waiting: list[Callable[[Workspace], None]] = []
        with origin_scope(current_origin()):
            #: The scopes of the user's call, which apply however late the tensors are made.
            self._scopes = contextvars.copy_context()

    def declare(self, action: Callable[[Workspace], None]) -> None:
        """Call `action` with the workspace, as soon as there is one."""
        if self._workspace is None:
            self._waiting.append(action)
        else:
            self._scopes.copy().run(action, self._workspace)

    @property
    def workspace(self) -> Workspace:
        from dragonlite.graph.workspace import OwnedWorkspace

        with _turn.lock:
            if self._workspace is None:
                workspace = OwnedWorkspace(self._name)
                for action in self._waiting:
                    self._scopes.copy().run(action, workspace)
                self._workspace, self._waiting = workspace, []
            return self._workspace

    def forget_gradients(self) -> None:
        """Make `<blob>_grad` name the blob's diff again, and not a scripted graph's gradient."""
        if self._workspace is not None:
            self._workspace.latest_gradients.clear()
