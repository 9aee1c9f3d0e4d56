"""Finds the layer where a NaN or an infinity began."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from dragonlite.caffe.engine.engine import Engine
from dragonlite.caffe.engine.graph_layer import GraphLayer
from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.core.storage import Checkpoint, Storage
from dragonlite.errors import NonFiniteError, Origin
from dragonlite.graph.tensor import Tensor

_DIVERGED = "lower base_lr, or set clip_gradients"


def _is_finite(storage: Storage) -> bool:
    return bool(np.isfinite(storage.read()).all())


def loss_error(
    net: Engine, loss: float, iteration: int, otherwise: Origin | None
) -> NonFiniteError:
    """Runs the last pass again, a layer at a time, and leaves the net's state as it finds it."""
    message = f"the loss is {loss} at iteration {iteration}, so the weights were not updated"
    before = Checkpoint(net.state)
    try:
        for layer in net.layers:
            if found := _rerun(net, layer):
                return NonFiniteError(
                    f"{message}; {found[0]}", origin=layer.spec.origin, fix=found[1]
                )
    finally:
        before.restore()
    return NonFiniteError(message, origin=otherwise, fix=_DIVERGED)


def _rerun(net: Engine, layer: NetLayer) -> tuple[str, str] | None:
    """What is wrong with a layer's tops, and the remedy. A host layer is not run again."""
    if isinstance(layer, GraphLayer):
        sound = all(_is_finite(blob.data_storage) for blob in layer.blobs)
        with np.errstate(all="ignore"):
            net.forward_alone(layer)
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


def gradient_error(net: Engine, gradients: Container[Tensor], iteration: int) -> NonFiniteError:
    """Blames the last layer with one of these gradients, since the backward pass met it first."""
    blamed = (x for x in net.layers[::-1] if any(p.gradient in gradients for p in x.parameters))
    return NonFiniteError(
        f"a gradient has a NaN or an infinity at iteration {iteration}, so the weights were not "
        "updated",
        origin=next((layer.spec.origin for layer in blamed), None),
        fix="look in the layers after it for a root, a log or a division at 0; or lower base_lr",
    )


def require_finite_weights(net: Engine, iteration: int) -> None:
    """Raise if a step has overflowed the weights, which the loss shows only an iteration later."""
    for layer in net.layers:
        for index, x in enumerate(layer.parameters):
            if x in net.reached and not _is_finite(x.blob.data_storage):
                raise NonFiniteError(
                    f"parameter {index} has a NaN or an infinity at iteration {iteration}, "
                    "so no snapshot was written",
                    origin=layer.spec.origin,
                    fix=f"resume from an earlier snapshot; {_DIVERGED}",
                )
