"""The int8 calibration of a net: the quantisation grid on which each layer reads each bottom."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.caffe.formats.weights import LayerWeights, by_name
from dragonlite.core.quantization import Grid
from dragonlite.core.revisions import revisions
from dragonlite.errors import warn


def is_quantized(layers: Sequence[NetLayer]) -> bool:
    return any(layer.public._grids for layer in layers)


def set_grids(layers: Sequence[NetLayer], grids: Mapping[NetLayer, Sequence[Grid | None]]) -> None:
    """Have the layers read their bottoms on these grids. Those that have none run in float."""
    if grids or is_quantized(layers):
        for layer in layers:
            layer.public._grids = tuple(grids.get(layer, ()))
        revisions.advance()


def load_grids(layers: Sequence[NetLayer], entries: Sequence[LayerWeights], source: str) -> None:
    """Set the layers' grids from a file's `entries`. Layers of one name take theirs in turn."""
    waiting, grids = by_name(entries), {}
    for layer in layers:
        if (entry := next(waiting[layer.name], None)) and entry.grids:
            grids[layer] = entry.grids
    if is_quantized(layers) and not grids:
        warn(
            f"the net runs in float again, since it was not calibrated for the weights in {source}",
            "quantize it again",
        )
    set_grids(layers, grids)
