"""The lines of `debug_info`: the mean magnitude of everything that a layer touched."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dragonlite.caffe.compat.glog import log
from dragonlite.caffe.engine.layer import NetLayer
from dragonlite.caffe.engine.parameters import Parameter
from dragonlite.core.storage import Storage
from dragonlite.errors import printable


def _line(direction: str, layer: NetLayer, what: str, storage: Storage) -> None:
    values = storage.read()
    mean = np.abs(values).sum(dtype=float) / max(values.size, 1)
    log(printable(f"    [{direction}] Layer {layer.name}, {what}: {mean:g}"), "net.cpp")


def log_forward(layer: NetLayer) -> None:
    for top in layer.tops:
        _line("Forward", layer, f"top blob {top.name} data", top.data_storage)
    for index, blob in enumerate(layer.blobs):
        name = layer.spec.header.block(index).name or index
        _line("Forward", layer, f"param blob {name} data", blob.data_storage)


def log_backward(layer: NetLayer) -> None:
    for bottom, reached in zip(layer.bottoms, layer.bottom_needs, strict=True):
        if reached:
            _line("Backward", layer, f"bottom blob {bottom.name} diff", bottom.diff_storage)
    for index, (blob, reached) in enumerate(zip(layer.blobs, layer.parameter_needs, strict=True)):
        if reached:
            _line("Backward", layer, f"param blob {index} diff", blob.diff_storage)


def log_norms(parameters: Sequence[Parameter]) -> None:
    blobs = [parameter.blob for parameter in parameters]
    sides = [b.data_storage.read() for b in blobs], [b.diff_storage.read() for b in blobs]
    l1 = [sum(np.abs(a).sum(dtype=float) for a in side) for side in sides]
    l2 = [math.sqrt(sum(np.square(a, dtype=float).sum() for a in side)) for side in sides]
    norms = f"L1 norm = ({l1[0]:g}, {l1[1]:g}); L2 norm = ({l2[0]:g}, {l2[1]:g})"
    log(f"    [Backward] All net params (data, diff): {norms}", "net.cpp")
