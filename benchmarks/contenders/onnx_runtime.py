"""ONNX Runtime, with all its optimisations, on DragonLite's export of the net."""

from __future__ import annotations

import onnxruntime
from workloads import Step, Workload

from contenders.pycaffe import saved_weights
from dragonlite.backends.cpu.run.threads import thread_count
from dragonlite.onnx import export


def build(workload: Workload) -> Step:
    path = workload.folder / "net.onnx"
    export(saved_weights(workload)[0], path, fixed_size=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    for free in onnxruntime.InferenceSession(path).get_inputs():
        options.add_free_dimension_override_by_name(free.shape[0], workload.shape[0])
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda batch: dict(zip(names, session.run(names, batch), strict=True))
