"""DragonLite training on a GPU, on one batch that stays there."""

from __future__ import annotations

from collections.abc import Callable

from workloads import Workload

import dragonlite.caffe as caffe
from contenders.pycaffe import filled


def build(workload: Workload) -> Callable[[int], float]:
    """The precision comes from DRAGONLITE_GPU_PRECISION."""
    caffe.set_mode_gpu()
    solver = caffe.get_solver(workload.solver)
    blobs = filled(solver.net).blobs
    for name, values in workload.batches(1)[0].items():
        blobs[name].data[...] = values

    def train(steps: int) -> float:
        solver.step(steps)
        return float(blobs["loss"].data)

    return train
