"""A layer that is made of operators, and so is compiled. Its graph is imported on first use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.core.quantization import Grid
from dragonlite.core.storage import Storage
from dragonlite.graph.scopes import Mode
from dragonlite.runtime.operations import GraphOperation

if TYPE_CHECKING:
    from dragonlite.caffe.engine.layer_graph import LayerGraph
    from dragonlite.graph.tensor import Tensor


class LayerSettings(NamedTuple):
    """The settings that a layer's graph depends on, and that can change after its net is built."""

    mode: Mode
    needs_backward: bool
    bottom_needs: tuple[bool, ...]
    parameter_needs: tuple[bool, ...]
    hooked: bool
    grids: tuple[Grid | None, ...]


class GraphLayer(NetLayer, GraphOperation):
    def set_up(self) -> None:
        from dragonlite.caffe.engine.layer_graph import first_build

        first_build(self)

    @property
    def settings(self) -> LayerSettings:
        needs = tuple(self.bottom_needs), tuple(self.parameter_needs)
        hooked, grids = bool(self.public._hooks), self.public._grids
        return LayerSettings(self.mode, self.needs_backward, *needs, hooked, grids)

    @property
    def members(self) -> list[object]:
        owned, blobs = self.owned, [*self.bottoms, *self.tops]
        return [
            *[blob.data_storage for blob in blobs],
            *[blob.diff_storage for blob in (*blobs, *self.blobs)],
            *owned.parameters,
            *filter(None, (owned.stream, owned.constant, *owned.carried)),
        ]

    def trace(
        self,
        values: Mapping[Storage, Tensor],
        state: Mapping[Tensor, Tensor],
        settings: LayerSettings,
    ) -> LayerGraph:
        from dragonlite.caffe.engine.layer_graph import LayerGraph

        return LayerGraph(self, [values[x.data_storage] for x in self.bottoms], state, settings)

    def _scripted(self, *bottoms: Tensor) -> list[Tensor]:
        from dragonlite.caffe.engine.layer_graph import scripted_tops

        return scripted_tops(self, bottoms)
