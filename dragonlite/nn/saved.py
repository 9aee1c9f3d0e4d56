"""Loading a saved function. It is here, and not in `runtime`, since it makes the updater too."""

from __future__ import annotations

from dragonlite.base.files import StrPath
from dragonlite.core.archive import FUNCTION, read_archive, reading
from dragonlite.errors import DTypeError
from dragonlite.graph.workspace import Workspace
from dragonlite.nn.updaters import restored_updater
from dragonlite.runtime.function import Function
from dragonlite.runtime.saved.reader import SavedFunction


def load_function(path: StrPath, workspace: Workspace | None = None) -> Function:
    """The function that `save` wrote, on the present device, ready for its next call.

    Its tensors are in a workspace of its own, `function.workspace`, unless given one to join.
    """
    if not isinstance(workspace, Workspace | None):
        raise DTypeError(f"load_function takes a workspace, not {type(workspace).__name__}")
    archive = read_archive(path, FUNCTION)
    with reading(path, FUNCTION):
        saved = SavedFunction(archive)
        updater = restored_updater(saved.rule, saved.pairs) if saved.rule else None
    workspace = workspace or Workspace()
    saved.join(workspace)
    return Function(saved.definition, updater, saved.returns, workspace)
