"""Time a new process: to import the package, and to reach ResNet-50's first result."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from statistics import median

from contenders.pycaffe import saved_weights
from timing import describe_machine
from workloads import WORKLOADS

RUNS = 7
FIRST_RESULT = """
import sys, dragonlite.caffe as caffe
net = caffe.Net(sys.argv[1], sys.argv[2], caffe.TEST)
net.blobs["data"].data[...] = 1
net.forward()
"""
# The child reads the clock, so that its exit is not counted.
CLOCK = "import time; print(time.time())"


def main() -> None:
    print(describe_machine(["dragonlite", "llvmlite"]))
    workload = WORKLOADS["resnet50-infer"]
    files, folder = (workload.prototxt, saved_weights(workload)[1]), workload.folder
    # pip compiles an installed package's bytecode, so this one's is kept too.
    settings = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder), "GLOG_minloglevel": "2"}
    settings.pop("PYTHONDONTWRITEBYTECODE", None)

    def seconds(code: str, cache: str) -> float:
        environment = settings | {"DRAGONLITE_CACHE_DIR": str(folder / cache)}
        command = [sys.executable, "-c", f"{code}\n{CLOCK}", *files]
        start = time.time()
        return float(subprocess.check_output(command, env=environment)) - start

    seconds(FIRST_RESULT, "warm")
    cases = {
        "import numpy": ("import numpy", "warm"),
        "import dragonlite.caffe": ("import dragonlite.caffe", "warm"),
        "from dragonlite.caffe import Net": ("from dragonlite.caffe import Net", "warm"),
        "first result, warm cache": (FIRST_RESULT, "warm"),
        "first result, cold cache": (FIRST_RESULT, "cold{}"),
    }
    runs = [
        [seconds(code, cache.format(run)) for code, cache in cases.values()] for run in range(RUNS)
    ]
    for name, times in zip(cases, zip(*runs, strict=True), strict=True):
        print(f"  {name:34}{median(times):6.2f} s")


if __name__ == "__main__":
    main()
