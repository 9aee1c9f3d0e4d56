"""DragonLite, through nothing but pycaffe's interface."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from workloads import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Blobs, Step, Workload, initial_weights

import dragonlite.caffe as caffe


def build(workload: Workload) -> Step:
    return net_and_step(workload)[1]


def net_and_step(workload: Workload) -> tuple[caffe.Net, Step]:
    caffe.set_mode_cpu()
    solver = _solver(workload) if workload.trains else None
    net = solver.net if solver else caffe.Net(workload.prototxt, caffe.TEST)
    for name, blobs in net.params.items():
        for blob in blobs:
            blob.data[...] = initial_weights(name, blob.shape)

    def step(batch: Blobs) -> Blobs:
        for name, values in batch.items():
            net.blobs[name].data[...] = values
        if solver:
            solver.step(1)
        else:
            net.forward()
        return {name: net.blobs[name].data.copy() for name in net.outputs}

    return net, step


def _solver(workload: Workload) -> caffe.Solver:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "solver.prototxt")
        path.write_text(
            f"train_net: {json.dumps(str(workload.prototxt), ensure_ascii=False)}\n"
            f'lr_policy: "fixed" base_lr: {LEARNING_RATE}\n'
            f"momentum: {MOMENTUM} weight_decay: {WEIGHT_DECAY}\n",
            encoding="utf-8",
        )
        return caffe.get_solver(path)
