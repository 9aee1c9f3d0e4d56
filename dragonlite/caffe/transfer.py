"""Moving weights into a net's layers, matched by name."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence

from dragonlite.caffe.engine.layer import Layer
from dragonlite.caffe.files import StrPath
from dragonlite.caffe.stored_blob import StoredBlob
from dragonlite.caffe.weights import LayerWeights
from dragonlite.errors import NetError


def _by_name(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Nets reuse names for layers without weights; one with weights comes first."""
    found: dict[str, Layer] = {}
    for layer in sorted(layers, key=lambda layer: not layer.parameters):
        found.setdefault(layer.name, layer)
    return found


def _mismatch(layer: Layer, problem: str, source: str) -> NetError:
    return layer.spec.error(
        f"{problem} in {source}",
        fix="use the weights that belong to this net; to train this layer afresh, rename it",
    )


def copy_weights(layers: Sequence[Layer], stored: Sequence[LayerWeights], path: StrPath) -> None:
    """Stored layers that the net lacks are skipped. On a mismatch, nothing is changed."""
    targets, source = _by_name(layers), os.fspath(path)
    weighted = {entry.name for entry in stored if entry.blobs}
    matches: list[tuple[Layer, list[StoredBlob]]] = [
        (targets[entry.name], entry.blobs)
        for entry in stored
        if entry.name in targets and (entry.blobs or entry.name not in weighted)
    ]
    for layer, blobs in matches:
        if len(blobs) != len(layer.blobs):
            raise _mismatch(
                layer, f"it has {len(layer.blobs)} parameters, but {len(blobs)}", source
            )
        for index, (blob, values) in enumerate(zip(layer.blobs, blobs, strict=True)):
            if not values.fits(blob.shape):
                problem = f"parameter {index} has shape {blob.shape}, but {values.data.shape}"
                raise _mismatch(layer, problem, source)
    for layer, blobs in matches:
        for blob, values in zip(layer.blobs, blobs, strict=True):
            blob.data_storage.write(values.data.reshape(blob.shape))

    waiting = [name for name, layer in targets.items() if layer.parameters]
    if waiting and weighted.isdisjoint(waiting):
        warnings.warn(
            f"{source} has weights for no layer of this net ({', '.join(waiting[:5])}), only for "
            f"({', '.join(sorted(weighted)[:5])}); layers are matched by name",
            stacklevel=3,
        )


def share_weights(layers: Sequence[Layer], others: Sequence[Layer]) -> None:
    targets = _by_name(layers)
    pairs = [(targets[name], other) for name, other in _by_name(others).items() if name in targets]
    for layer, other in pairs:
        mine, theirs = ([blob.shape for blob in each.blobs] for each in (layer, other))
        if mine != theirs:
            raise _mismatch(
                layer, f"its parameters have shapes {mine}, but {theirs}", "the other net"
            )
    for layer, other in pairs:
        for parameter, blob in zip(layer.parameters, other.blobs, strict=True):
            parameter.share(blob.data_storage)
