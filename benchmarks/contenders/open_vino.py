"""OpenVINO on DragonLite's export of the net, with NNCF's quantisation for int8."""

from __future__ import annotations

import openvino
from workloads import CALIBRATION_BATCHES, Blobs, Step, Workload

from contenders.pycaffe import exported
from dragonlite.backends.cpu.run.threads import thread_count


def build(workload: Workload) -> Step:
    core = openvino.Core()
    model = core.read_model(exported(workload))
    if workload.precision == "int8":
        import nncf

        samples = workload.batches(CALIBRATION_BATCHES)
        model = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples))
    floats = "bf16" if workload.precision == "bfloat16" else "f32"
    settings = {"INFERENCE_PRECISION_HINT": floats, "INFERENCE_NUM_THREADS": thread_count()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def step(batch: Blobs) -> Blobs:
        results = request.infer(batch, share_inputs=True)
        return {output.any_name: values for output, values in results.items()}

    return step
