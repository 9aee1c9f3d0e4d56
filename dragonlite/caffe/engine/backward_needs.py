"""Which layers, bottoms and parameters a backward pass reaches, by Caffe's rules."""

from __future__ import annotations

from collections.abc import Sequence

from dragonlite.caffe.engine.blob import Blob
from dragonlite.caffe.engine.layer import NetLayer


def mark_backward_needs(layers: Sequence[NetLayer], force: bool) -> None:
    """Set each layer's `needs_backward`, `bottom_needs` and `parameter_needs`.

    `force` is the net's `force_backward`.
    """
    _mark_what_depends_on_weights(layers)
    _unmark_what_no_loss_uses(layers)
    if force:
        for layer in layers:
            layer.needs_backward = True
            layer.parameter_needs = [parameter.differentiable for parameter in layer.parameters]
            layer.bottom_needs = [i not in layer.kind.constants for i in range(len(layer.bottoms))]


def _is_trained(layer: NetLayer, index: int) -> bool:
    parameter = layer.parameters[index]
    assigned = parameter.assigned_lr_mult
    lr_mult = (
        layer.spec.header.block(index).multipliers.get("lr_mult", 1)
        if assigned is None
        else assigned
    )
    return parameter.differentiable and lr_mult != 0


def _mark_what_depends_on_weights(layers: Sequence[NetLayer]) -> None:
    varying: set[Blob] = set()
    for layer in layers:
        stated = list(layer.spec.header.propagate_down)
        if stated and len(stated) != len(layer.bottoms):
            message = f"it has {len(stated)} propagate_down for {len(layer.bottoms)} bottoms"
            raise layer.spec.error(message, "propagate_down", fix="give one for each bottom")
        needs = stated or [bottom in varying for bottom in layer.bottoms]
        layer.bottom_needs = [
            need and i not in layer.kind.constants for i, need in enumerate(needs)
        ]
        layer.parameter_needs = [_is_trained(layer, i) for i in range(len(layer.parameters))]
        layer.needs_backward = any(layer.parameter_needs) or not varying.isdisjoint(layer.bottoms)
        if layer.needs_backward:
            varying.update(layer.tops)


def _unmark_what_no_loss_uses(layers: Sequence[NetLayer]) -> None:
    under_loss: set[Blob] = set()
    cut_off: set[Blob] = set()
    for layer in reversed(layers):
        contributes = any(layer.loss_weights) or not under_loss.isdisjoint(layer.tops)
        if not contributes or (layer.needs_backward and cut_off.issuperset(layer.tops)):
            layer.needs_backward = False
            layer.bottom_needs = [False] * len(layer.bottoms)
        if contributes:
            under_loss.update(layer.bottoms)
        cut_off.update(
            b for b, need in zip(layer.bottoms, layer.bottom_needs, strict=True) if not need
        )
