"""What the ready-made layers share."""

from __future__ import annotations

from numpy.typing import DTypeLike

from dragonlite.base.attributes import CheckedSettings
from dragonlite.graph.scopes import name_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model


class StandardLayer(CheckedSettings, Model):
    """The base of built-in layers, which names their variables and catches misspelt settings."""

    def _variable(
        self, own: str, shape: tuple[int, ...], name: str | None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """Declare the variable `<name>/<own>`. With no `name`, the layer's class gives the prefix.

        The workspace holds an unnamed layer's variable weakly, so it goes with the layer and its
        graphs. A notebook's cell that runs again thus frees its old model's memory.
        """
        with name_scope(name or type(self).__name__):
            x = Tensor(own, shape, dtype)
        if not name and (workspace := x.workspace):
            workspace._leave_to_others(x)
        return x
