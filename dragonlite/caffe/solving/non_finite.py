"""Finds the layer where a NaN or an infinity began, and undoes what it did to the net."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dragonlite.caffe.engine.layer import Layer
from dragonlite.caffe.engine.layer_mode import GraphLayer
from dragonlite.caffe.engine.mode import current_backend
from dragonlite.caffe.engine.net import Net
from dragonlite.core.storage import Storage
from dragonlite.errors import NonFiniteError, Origin
from dragonlite.graph.tensor import Tensor

_DIVERGED = "lower base_lr, or set clip_gradients"


def _is_finite(storage: Storage) -> bool:
    return bool(np.isfinite(storage.read()).all())


def changed_by_a_pass(net: Net) -> list[Tensor]:
    """The leaves of running statistics, random counters and recurrent state."""
    owned = [layer.owned for layer in net._assembly.layers if isinstance(layer, GraphLayer)]
    return [
        *(x.tensor for x in net._assembly.parameters if not x.differentiable),
        *(x.stream for x in owned if x.stream is not None),
        *(Tensor.leaf(s.shape, s.dtype, s) for x in owned for s in x.carried),
    ]


class Checkpoint:
    """Holds `leaves` as they are before a pass. A fused pass keeps them anyway, for a replay."""

    def __init__(self, leaves: Iterable[Tensor]):
        self._kept = [(x.storage, x.storage.snapshot()) for x in leaves if x.storage]

    def go_back(self) -> None:
        for storage, old in self._kept:
            storage.clear()  # it may have grown
            storage.write(old.read())


def loss_error(
    net: Net, before: Checkpoint, loss: float, iteration: int, otherwise: Origin | None
) -> NonFiniteError:
    """Runs the last pass again, a layer at a time, and leaves the net as it was `before`."""
    message = f"the loss is {loss} at iteration {iteration}, so the weights were not updated"
    before.go_back()
    try:
        for layer in net._assembly.layers:
            if found := _rerun(layer):
                return NonFiniteError(
                    f"{message}; {found[0]}", origin=layer.spec.origin, fix=found[1]
                )
    finally:
        before.go_back()
    return NonFiniteError(message, origin=otherwise, fix=_DIVERGED)


def _rerun(layer: Layer) -> tuple[str, str] | None:
    """What is wrong with its tops, and the remedy. A host layer is not run twice."""
    if isinstance(layer, GraphLayer):
        sound = all(_is_finite(blob.data_storage) for blob in layer.blobs)
        with np.errstate(all="ignore"):
            layer.forward(current_backend())
        tops = layer.tops
    else:  # a top that a later layer has overwritten says nothing of this one
        sound = True
        tops = [top for top, lost in zip(layer.tops, layer.overwritten, strict=True) if not lost]
    top = next((top for top in tops if not _is_finite(top.data_storage)), None)
    if top is None:
        return None
    problem = f"this layer's top {top.name!r} is the first with a NaN or an infinity"
    if not sound:
        return f"{problem}, and its weights have one", f"resume from a snapshot; {_DIVERGED}"
    if not layer.bottoms:
        return problem, "take such values out of the data"
    return problem, f"check the range of its inputs; if they grow without bound, {_DIVERGED}"


def require_finite_weights(net: Net, iteration: int) -> None:
    """A bad gradient spoils the weights one iteration before the loss shows it."""
    for layer in net._assembly.layers:
        for index, x in enumerate(layer.parameters):
            if x.tensor in net._assembly.reached and not _is_finite(x.blob.data_storage):
                raise NonFiniteError(
                    f"parameter {index} has a NaN or an infinity at iteration {iteration}, "
                    "so no snapshot was written",
                    origin=layer.spec.origin,
                    fix=f"resume from an earlier snapshot; {_DIVERGED}",
                )
