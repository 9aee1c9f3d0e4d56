"""A net as part of a scripted graph: `blob.tensor`, and the net called on tensors."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from dragonlite.base.lazy import cached_property
from dragonlite.base.turns import WatchedTurn
from dragonlite.caffe.engine.assembly import Assembly
from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.mode import chosen_device
from dragonlite.core.dtypes import FLOAT32
from dragonlite.errors import NetError
from dragonlite.graph.scopes import Mode, mode_scope
from dragonlite.runtime.operations import GraphOperation
from dragonlite.runtime.signature import Signatures, symbolic_shape

if TYPE_CHECKING:
    from dragonlite.graph.tensor import Tensor
    from dragonlite.graph.workspace import Workspace


class ScriptedNet:
    """The tensors of a net's blobs. Every net has one, so it imports the graph only on use."""

    def __init__(self, net: Assembly, mode: Mode):
        self._net, self._mode = net, mode
        self.feeds = net.feeds
        self._layers = [layer for layer in net.layers if not layer.is_source]
        self._blobs = list(net.blobs.values())
        for blob in self._blobs:
            blob.find_tensor = functools.partial(_tensor_of, weakref.ref(self), blob.name)
        #: The layers that fill in a blob which a pass has dropped.
        self._compiled = [layer for layer in net.layers if isinstance(layer, GraphOperation)]
        net.naming.declare(functools.partial(_offer, self._blobs, self._compiled))

    def handle(self, blob: Blob, turn: WatchedTurn) -> Blob:
        """The blob for users to hold. Unlike the layers' own, it keeps the net's graph alive."""
        handle = copy.copy(blob)
        handle.find_tensor, handle.turn = functools.partial(self._tensor, blob.name), turn
        return handle

    @cached_property
    def _leaves(self) -> dict[Blob, Tensor]:
        from dragonlite.graph.tensor import Tensor

        patterns = Signatures().patterns([blob.shape for blob in self.feeds])
        return {
            blob: self._bound(Tensor.leaf(symbolic_shape(blob.name, p, blob.shape), FLOAT32), blob)
            for blob, p in zip(self.feeds, patterns, strict=True)
        }

    @cached_property
    def _computed(self) -> dict[Blob, Tensor]:
        with mode_scope(self._mode):
            tensors = self.connect({}, self._blobs)
        return {b: self._bound(tensors[b], b) for b in self._blobs if b not in self._leaves}

    def _bound(self, x: Tensor, blob: Blob) -> Tensor:
        workspace = self._net.naming.workspace
        x.storage, x.workspace, x.device = blob.data_storage, workspace, chosen_device()
        x.name, x.owner = workspace.add(x, blob.name), self._compiled
        return x

    def _tensor(self, name: str) -> Tensor:
        blob = self._net.blobs[name]
        return self._leaves[blob] if blob in self._leaves else self._computed[blob]

    def connect(self, given: Mapping[Blob, Tensor], wanted: Iterable[Blob]) -> dict[Blob, Tensor]:
        """Call the layers that lead from `given` to `wanted`. Other feeds keep their blobs' data.

        A feed is given as it is before any in-place layer, and another blob as it is after all.
        """
        from dragonlite.graph.deferred import tensors_in
        from dragonlite.ops import stop_gradient

        final = {blob: x for blob, x in given.items() if blob not in self.feeds}
        needed, layers = set(wanted) - final.keys(), []
        for layer in reversed(self._layers):
            if not needed.isdisjoint(layer.tops):
                layers.append(layer)
                needed.update(blob for blob in layer.bottoms if blob not in final)
        tensors = self._leaves | dict(given)
        for layer in reversed(layers):
            bottoms = [tensors[blob] for blob in layer.bottoms]
            for index, passes in enumerate(layer.spec.proto.propagate_down):
                if not passes and not self._net.force_backward:
                    bottoms[index] = stop_gradient(bottoms[index])
            tops = tensors_in(layer.public(*bottoms))
            tensors.update({b: x for b, x in zip(layer.tops, tops, strict=True) if b not in final})
        return tensors


def _offer(blobs: Iterable[Blob], owner: object, workspace: Workspace) -> None:
    for blob in blobs:
        assert blob.find_tensor
        workspace._offer(blob.name, blob.find_tensor)
        workspace._offer(f"{blob.name}_grad", functools.partial(_diff_of, blob, owner))


def _diff_of(blob: Blob, owner: object) -> Tensor:
    """A tensor with no fixed shape, whose value is the blob's diff."""
    from dragonlite.graph.tensor import Tensor

    diff = Tensor.node(None, (), None)
    diff.name, diff.storage, diff.owner = f"{blob.name}_grad", blob.diff_storage, owner
    return diff


def _tensor_of(net: weakref.ref[ScriptedNet], name: str) -> Tensor:
    if (alive := net()) is None:
        raise NetError(f"the net of blob {name!r} is gone, so it has no tensor", fix="keep the net")
    return alive._tensor(name)
