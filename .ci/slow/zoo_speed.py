"""Usage: zoo_speed.py ZOO [PATTERN]

Races dragonlite.dnn against OpenCV 4 on each net of the zoo that runs, and against real Caffe if
CAFFE_PYTHON is set. It is a benchmark, for an idle machine, and so is no part of .ci/full.
"""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

import dragonlite.caffe as caffe
from dragonlite import dnn

zoo, pattern = Path(sys.argv[1]), "".join(sys.argv[2:])
sys.dont_write_bytecode = True
sys.path[:0] = str(zoo), str(Path(__file__).resolve().parents[2] / "benchmarks")

from check import make_input, seeded_param  # noqa: E402
from contenders import real_caffe  # noqa: E402
from timing import time_round  # noqa: E402
from worker import PAUSE_SECONDS  # noqa: E402

ROUNDS = 3


def weights_of(entry, scratch):
    if "weights" in entry and not entry["weights"].endswith(".h5"):
        return zoo / entry["weights"]
    net = caffe.Net(zoo / entry["prototxt"], caffe.TEST)
    for name, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            blob.data[...] = seeded_param(name, net.layer_dict[name].type, index, blob.shape)
    net.save(path := Path(scratch, "weights"))
    return path


def through(module, prototxt, weights):
    net = module.readNetFromCaffe(str(prototxt), str(weights))
    ends = net.getUnconnectedOutLayersNames()

    def step(batch):
        for name, array in batch.items():
            net.setInput(array, name)
        return net.forward(ends)

    return step


def race(entry, scratch):
    """DragonLite's seconds, and each peer's time over that."""
    files = zoo / entry["prototxt"], weights_of(entry, scratch)
    batch = {name: make_input(name, spec, zoo) for name, spec in entry["run"]["inputs"].items()}
    steps = {"ours": through(dnn, *files)}
    try:
        (step := through(cv2.dnn, *files))(batch)
        steps["OpenCV"] = step
    except cv2.error:
        pass
    if os.environ.get("CAFFE_PYTHON") and entry["reference"] == "caffe":
        steps["Caffe"] = real_caffe.from_files(*files)
    times = {name: [] for name, step in steps.items() if step(batch) is not None}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(time_round(step, [batch]))
    ours = times.pop("ours")
    return np.median(ours), {name: np.median(np.divide(x, ours)) for name, x in times.items()}


slower = 0
for entry in json.loads((zoo / "manifest.json").read_text())["entries"]:
    if "run" in entry and re.match(f"(net|trained)/.*({pattern})", entry["id"]):
        with tempfile.TemporaryDirectory() as scratch:
            seconds, ratios = race(entry, scratch)
        slower += min(ratios.values(), default=1) < 1
        figures = (f"{name} {ratio:5.2f}" for name, ratio in ratios.items())
        print(f"{entry['id']:32}{seconds * 1e3:9.3f} ms", *figures, sep="   ", flush=True)
sys.exit(f"slower on {slower} nets" if slower else 0)
