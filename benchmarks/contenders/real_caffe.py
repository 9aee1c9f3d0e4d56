"""BVLC Caffe, in the Python that CAFFE_PYTHON names. A batch crosses the pipe only once."""

from __future__ import annotations

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
from workloads import Blobs, Step, Workload

from contenders.pycaffe import saved_weights


def build(workload: Workload) -> Step:
    definition = workload.solver if workload.trains else workload.prototxt
    return from_files(definition, saved_weights(workload)[1])


def from_files(definition: Path, weights: Path) -> Step:
    script = Path(__file__).parents[1] / "caffe_server.py"
    server = subprocess.Popen(
        [os.environ["CAFFE_PYTHON"], script, definition, weights],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "GLOG_minloglevel": "2"},
    )
    sent: dict[int, Blobs] = {}

    def step(batch: Blobs) -> Blobs:
        assert server.stdin and server.stdout
        new = {} if id(batch) in sent else {k: (x.shape, x.tobytes()) for k, x in batch.items()}
        sent[id(batch)] = batch
        pickle.dump((id(batch), new), server.stdin, protocol=4)
        server.stdin.flush()
        return {k: np.frombuffer(x, np.float32) for k, x in pickle.load(server.stdout).items()}

    return step
