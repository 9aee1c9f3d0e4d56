"""What the ready-made layers share."""

from __future__ import annotations

from numpy.typing import DTypeLike

from dragonlite.base.attributes import CheckedSettings
from dragonlite.graph.scopes import name_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model


class StandardLayer(CheckedSettings, Model):
    """A layer of ours."""

    def _variable(
        self, own: str, shape: tuple[int, ...], name: str | None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """A variable called `own`, under the layer's `name`.

        That of a layer with no name leaves the workspace with the layer and its graphs. So a
        notebook's cell that runs again gives back its old model's memory.
        """
        with name_scope(name or type(self).__name__):
            x = Tensor(own, shape, dtype)
        if not name and (workspace := x.workspace):
            workspace._leave_to_others(x)
        return x
