"""A layer as the engine sees it, and the kinds that bring data in."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from dragonlite.caffe.engine import python_layer
from dragonlite.caffe.engine.blob import Blob, ReshapedBlob
from dragonlite.caffe.engine.declarations import Declarations
from dragonlite.caffe.engine.parameters import Parameter
from dragonlite.caffe.engine.registry import LayerType
from dragonlite.caffe.engine.tables import BlobVec
from dragonlite.caffe.formats.layer_spec import PHASES, LayerSpec
from dragonlite.errors import blaming
from dragonlite.graph.scopes import Mode, chosen_precision
from dragonlite.runtime.operations import HostCall, Operation

if TYPE_CHECKING:
    from dragonlite.caffe.data import BatchSource
    from dragonlite.caffe.engine.context import LayerContext
    from dragonlite.graph.tensor import Tensor


class NetLayer(Operation):
    """The net's side of a layer: an operation from blobs to blobs. `public` is the user's side."""

    def __init__(
        self,
        spec: LayerSpec,
        kind: LayerType,
        phase: int,
        owned: Declarations,
        bottoms: list[Blob],
        tops: list[Blob],
    ):
        self.spec = spec
        self.kind = kind
        self.name, self.type = spec.header.name, spec.header.type
        self.phase = phase if spec.header.phase is None else spec.header.phase
        public = python_layer.Layer()
        public.type, public.phase = self.type, self.phase
        self._public: Callable[[], python_layer.Layer | None] = lambda: public
        #: What `freeze_bn` had said when the layer's plans were last made.
        self.frozen_statistics: bool | None = None
        self.precision = chosen_precision()
        self.owned = owned
        self.bottoms = bottoms
        self.tops = tops
        self.inputs = {bottom.data_storage: bottom.name for bottom in bottoms}
        self.outputs = [] if kind.aliases_bottom else [top.data_storage for top in tops]
        self.seeds = [top.diff_storage for top in tops]
        self.loss_weights = [0.0] * len(tops)
        # Set once the whole net is known.
        self.needs_backward = False
        self.bottom_needs = [False] * len(bottoms)
        self.parameter_needs: list[bool] = []
        #: For each top, whether a later layer works in place on it.
        self.overwritten = [False] * len(tops)

    @property
    def public(self) -> python_layer.Layer:
        public = self._public()
        assert public is not None
        return public

    @property
    def parameters(self) -> list[Parameter]:
        return self.owned.parameters

    @property
    def blobs(self) -> list[Blob]:
        return [parameter.blob for parameter in self.parameters]

    @property
    def is_source(self) -> bool:
        """Whether its tops come from outside the graph, as an Input or a data layer's do."""
        return isinstance(self, HostCall) and not self.bottoms

    @property
    def mode(self) -> Mode:
        return Mode(PHASES[self.phase], self.frozen_statistics, self.precision)

    @property
    def named_state(self) -> dict[str, Tensor]:
        names = itertools.chain(("weight", "bias"), (f"param:{i}" for i in itertools.count(2)))
        return dict(zip(names, (parameter.tensor for parameter in self.parameters), strict=False))

    def apply(self, bottoms: list[Tensor]) -> list[Tensor]:
        """Call the layer on `bottoms` as part of a scripted graph, and return its tops."""
        from dragonlite.graph.deferred import call_for_several
        from dragonlite.graph.tensor import Tensor

        if len(bottoms) != len(self.bottoms) or not all(isinstance(x, Tensor) for x in bottoms):
            raise self.spec.error(f"it must be called on {len(self.bottoms)} tensors")
        return call_for_several(len(self.tops), self._scripted, *bottoms)

    def _scripted(self, *bottoms: Tensor) -> list[Tensor]:
        return [top.tensor for top in self.tops]

    def publish(self) -> python_layer.Layer:
        """Complete the user's side of the layer, and return it.

        The caller must keep it alive: this object refers to it only weakly, to avoid a cycle.
        """
        public = self.public
        public._site, self._public = self, weakref.ref(public)
        blobs = (
            blob if blob.shape == shape else ReshapedBlob(blob, shape)
            for blob, shape in zip(self.blobs, self.owned.shapes, strict=True)
        )
        public.blobs = BlobVec(blobs, self.parameters)
        return public

    def context(self) -> LayerContext:
        from dragonlite.caffe.engine.context import LayerContext

        return LayerContext(self.spec, self.phase, self.owned, {})

    def set_up(self) -> None:
        """Make the parameters and shape the tops."""
        raise NotImplementedError

    def reshape(self) -> None:
        """Shape the tops for the bottoms as they are now."""

    def __repr__(self) -> str:
        return f"Layer({self.name!r}, type={self.type!r})"


class HostLayer(NetLayer, HostCall):
    """A layer that runs on the host."""

    @property
    def movable(self) -> bool:
        """Whether the scheduler may run the layer early, ahead of the compiled layers."""
        return not any(self.bottom_needs)  # moving it would put its backward pass out of order


class InputLayer(HostLayer):
    def set_up(self) -> None:
        for top, shape in zip(self.tops, self.kind.build(self.context()), strict=True):
            top.reshape(*shape)


class SourceLayer(HostLayer):
    source: BatchSource

    def set_up(self) -> None:
        self.source = self.kind.build(self.context())
        for top, shape in zip(self.tops, self.source.shapes, strict=True):
            top.reshape(*shape)

    def forward(self) -> None:
        with blaming(self.spec.origin):
            batch = self.source.next_batch()
        for top, values in zip(self.tops, batch, strict=True):
            top.data_storage.write(values)
