"""DragonLite training on a GPU, on one batch that stays there."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from workloads import Workload

import dragonlite as dg
import dragonlite.caffe as caffe
from contenders.pycaffe import filled


def solver_for(workload: Workload, precision: str) -> caffe.Solver:
    caffe.set_mode_gpu()
    with nullcontext() if precision == "default" else dg.precision_scope(precision):
        return caffe.get_solver(workload.solver)


def build(workload: Workload, precision: str) -> Callable[[int], float]:
    solver = solver_for(workload, precision)
    blobs = filled(solver.net).blobs
    for name, values in workload.batches(1)[0].items():
        blobs[name].data[...] = values

    def train(steps: int) -> float:
        solver.step(steps)
        return float(blobs["loss"].data)

    return train
