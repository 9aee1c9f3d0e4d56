"""Compares an exported net in ONNX Runtime with the net itself."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from dragonlite.caffe import Net
from dragonlite.caffe.engine.grids import is_quantized
from dragonlite.caffe.engine.net import engine_of
from dragonlite.core.memory import Array
from dragonlite.errors import ExportError
from dragonlite.graph.op import NARROW_PRECISIONS

#: The error that is allowed, relative to an output's largest magnitude.
TOLERANCE = 1e-3
# In a narrow precision, two runtimes differ by about as much as either does from float32.
_NARROW_TOLERANCE = 0.1
# A layer such as ArgMax may break a near tie the other way, so a few outputs may be far off.
_SHARE_THAT_MAY_DIFFER = 0.02


def runtime() -> Any:
    """The `onnxruntime` package, or None if it is not installed."""
    try:
        return importlib.import_module("onnxruntime")
    except ImportError:
        return None


def _noise(net: Net) -> dict[str, Array]:
    """Random inputs for a net: below 1, so as to be valid indices, with a fitting `im_info`."""
    rng, feeds = np.random.default_rng(0), engine_of(net).feeds
    arrays = {blob.name: rng.random(blob.shape, np.float32) for blob in feeds}
    if "im_info" in arrays and len(feeds[0].shape) == 4 and arrays["im_info"].shape[1:] == (3,):
        arrays["im_info"][:] = *feeds[0].shape[2:], 1
    return arrays


def _row_errors(actual: Array, expected: Array) -> Array:
    """Each row's distance from the nearest row of the other array, as tied boxes may swap."""
    a, b = (
        x.reshape(-1, x.shape[-1] if x.shape[:2] == (1, 1) else x[:1].size)
        for x in (actual, expected)
    )
    if not (len(a) and len(b)):
        return np.full(len(a) + len(b), np.inf)
    gaps = np.array([np.abs(b - row).max(1) for row in a])
    return np.concatenate([gaps.min(0), gaps.min(1)])


def largest_difference(
    net: Net, content: bytes, inputs: Mapping[str, Array] | None = None
) -> float:
    """ONNX Runtime's largest relative error against `net`, on `inputs` or on noise.

    It raises `ExportError` if that is beyond the tolerance.
    """
    arrays, ort = inputs or _noise(net), runtime()
    options = ort.SessionOptions()
    options.log_severity_level = 4  # its exceptions say the same
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2's int8 saturates
    try:
        session = ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        found = session.run(None, {x.name: arrays[x.name] for x in session.get_inputs()})
    except Exception as error:
        fix = "upgrade onnxruntime, or pass --nocheck"
        raise ExportError(f"ONNX Runtime cannot run the exported net: {error}", fix=fix) from None
    # An output that has an input's name is written with "_1" after it.
    names = [y.name if y.name in net.blobs else y.name[:-2] for y in session.get_outputs()]
    for name, array in arrays.items():
        net.blobs[name].data_storage.write(array)
    net.forward(names)

    layers, largest = engine_of(net).layers, 0.0
    picks_rows = any(layer.kind.kind in ("operator", "host") for layer in layers)
    chooses = picks_rows or any(layer.kind.discontinuous for layer in layers)
    narrow = is_quantized(layers) or any(x.precision in NARROW_PRECISIONS for x in layers)
    tolerance = _NARROW_TOLERANCE if narrow else TOLERANCE
    for name, actual in zip(names, found, strict=True):
        expected = net.blobs[name].data_storage.read()
        actual, expected = (np.nan_to_num(x).astype(np.float64) for x in (actual, expected))
        scale = max(np.abs(expected).max(initial=0), 1e-30)
        errors = np.abs(actual - expected) if actual.shape == expected.shape else np.array(np.inf)
        if picks_rows and errors.max(initial=0) > tolerance * scale and expected.size:
            errors = _row_errors(actual, expected)
        errors = np.sort(errors, None) / scale
        spared = min(int(errors.size * _SHARE_THAT_MAY_DIFFER), (errors > tolerance).sum())
        largest = max(largest, errors[: errors.size - spared * chooses].max(initial=0))
        if largest > tolerance:
            raise ExportError(
                f"in ONNX Runtime, output {name!r} is off by {largest:.2g} of its largest value",
                fix="pass --nocheck to write the file anyway, and compare it on real inputs",
            )
    return float(largest)
