"""ONNX Runtime, with all its optimisations, on DragonLite's export of the net."""

from __future__ import annotations

from pathlib import Path

import onnxruntime
from workloads import CALIBRATION_BATCHES, Blobs, Step, Workload

from contenders.pycaffe import exported
from dragonlite.backends.cpu.run.threads import thread_count


def _quantize(path: Path, workload: Workload) -> None:
    from onnxruntime import quantization

    batches = iter(workload.batches(CALIBRATION_BATCHES))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Blobs | None:
            return next(batches, None)

    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    activations = quantization.QuantType.QUInt8  # what its x86 kernels take
    quantization.quantize_static(
        path, path, Reader(), per_channel=True, activation_type=activations
    )


def build(workload: Workload) -> Step:
    path = exported(workload)
    if workload.precision == "int8":
        _quantize(path, workload)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda batch: dict(zip(names, session.run(names, batch), strict=True))
