"""DragonLite, through nothing but pycaffe's interface."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path

from workloads import CALIBRATION_BATCHES, Blobs, Step, Workload, initial_weights

import dragonlite as dg
import dragonlite.caffe as caffe


def build(workload: Workload, by_layer: bool = False, recompute: bool = False) -> Step:
    with dg.recompute_scope(recompute):
        return net_and_step(workload, by_layer)[1]


def net_and_step(workload: Workload, by_layer: bool = False) -> tuple[caffe.Net, Step]:
    """`by_layer` trains through `forward()`, `backward()` and `apply_update()`."""
    caffe.set_mode_cpu()
    with dg.precision_scope("bfloat16") if workload.precision == "bfloat16" else nullcontext():
        solver = caffe.get_solver(workload.solver) if workload.trains else None
        net = filled(solver.net if solver else caffe.Net(workload.prototxt, caffe.TEST))
    if workload.precision == "int8":
        dg.quantize(net, workload.batches(CALIBRATION_BATCHES))

    def step(batch: Blobs) -> Blobs:
        for name, values in batch.items():
            net.blobs[name].reshape(*values.shape)
            net.blobs[name].data[...] = values
        if solver and by_layer:
            net.clear_param_diffs()
            net.forward()
            net.backward()
            solver.apply_update()
        elif solver:
            solver.step(1)
        else:
            net.forward()
        return {name: net.blobs[name].data.copy() for name in net.outputs}

    return net, step


def saved_weights(workload: Workload) -> tuple[caffe.Net, Path]:
    """For the contenders that read Caffe's files."""
    net = filled(caffe.Net(workload.prototxt, caffe.TEST))
    net.save(path := workload.folder / "weights.caffemodel")
    return net, path


def exported(workload: Workload) -> Path:
    """For the contenders that read ONNX. It is in float32, and every size is fixed."""
    path = workload.folder / "net.onnx"
    dg.onnx.export(saved_weights(workload)[0], path, fixed_batch=True)
    return path


def filled(net: caffe.Net) -> caffe.Net:
    for name, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            blob.data[...] = initial_weights(name, index, tuple(blob.shape))
    return net
