"""What is left of the host's operators once `deploy.detectors` has taken them apart."""

from __future__ import annotations

import numpy as np

from dragonlite.core.dtypes import BOOL, FLOAT32, INT64
from dragonlite.errors import ExportError
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.graph.tensor import Tensor
from dragonlite.onnx.graph import OnnxValue
from dragonlite.onnx.writer import Writer, rule
from dragonlite.ops.python import PythonCall


@rule(Survivors)
def _survivors(w: Writer, op: Survivors, y: Tensor, boxes: Tensor, scores: Tensor) -> OnnxValue:
    if op.eta < 1 and op.max_overlap > 0.5:
        message = "ONNX has no suppression whose threshold adapts"
        raise ExportError(message, fix="remove eta from nms_param")
    chosen = w.add(
        "NonMaxSuppression",
        *(w[boxes], w.add("Unsqueeze", w[scores], [1]), w.sizes.size(op.limit)),
        w.constant([min(op.max_overlap, 1)], FLOAT32),
        w.constant([np.finfo(np.float32).min], FLOAT32),
        dtype=INT64,
    )
    indices = w.add("Gather", chosen, [0, 2], axis=1)  # of (group, class, box)
    ones = w.add("Expand", w.constant(1), w.add("Shape", chosen, start=0, end=1))
    zeros = w.add("Expand", w.constant(0), w.sizes.vector(y.shape))
    return w.cast(w.add("ScatterND", zeros, indices, ones), BOOL)


@rule(PythonCall)
def _python(*arguments: object) -> OnnxValue:
    message = "it runs Python code, which has no ONNX form"
    fix = "write it with operators, as register_layer does; or export outputs that come before it"
    raise ExportError(message, fix=fix)
