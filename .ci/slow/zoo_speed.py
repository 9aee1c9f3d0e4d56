"""Usage: zoo_speed.py ZOO [PATTERN]

Races dragonlite.dnn against OpenCV 4 on each of the zoo's nets. If CAFFE_PYTHON is set, real Caffe
races too, on the solvers as well. It is a benchmark for an idle machine, so .ci/full leaves it out.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from google.protobuf import text_format

import dragonlite.caffe as caffe
from dragonlite import dnn

zoo, pattern = Path(sys.argv[1]).resolve(), "".join(sys.argv[2:])
sys.dont_write_bytecode = True
sys.path[:0] = str(zoo), str(Path(__file__).resolve().parents[2] / "benchmarks")

from check import make_input, open_solver, seeded_param  # noqa: E402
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
            kind = net.layer_dict[name].type
            if kind == "BatchNorm" and index >= 3:  # NVIDIA's has a gain and a shift too
                kind, index = "Scale", index - 3
            blob.data[...] = seeded_param(name, kind, index, blob.shape)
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


def inputs_of(entry):
    if "run" in entry:
        return {name: make_input(name, spec, zoo) for name, spec in entry["run"]["inputs"].items()}
    net = caffe.Net(zoo / entry["prototxt"], caffe.TEST)
    return {
        x: make_input(x, {"shape": net.blobs[x].shape, "range": (0, 1)}, zoo) for x in net.inputs
    }


def inference(entry, scratch):
    files, batch = (zoo / entry["prototxt"], weights_of(entry, scratch)), inputs_of(entry)
    steps = {"ours": through(dnn, *files)}
    try:
        (step := through(cv2.dnn, *files))(batch)
        steps["OpenCV"] = step
    except cv2.error:
        pass
    if os.environ.get("CAFFE_PYTHON") and entry["reference"] == "caffe":
        steps["Caffe"] = real_caffe.from_files(*files)
    return steps, batch


def training(entry, scratch):
    """The solver's steps alone: with no tests, log lines or snapshots."""
    weights, path = Path(scratch, "weights"), Path(scratch, "solver.prototxt")
    open_solver(caffe, entry, zoo, zoo).net.save(weights)
    text = (zoo / entry["solver"]).read_text()
    settings = text_format.Parse(text, caffe.proto.caffe_pb2.SolverParameter())
    for field in ("test_net", "test_iter", "test_state", "test_interval", "display", "snapshot"):
        settings.ClearField(field)
    settings.solver_mode = settings.CPU
    path.write_text(str(settings))
    solver = caffe.get_solver(path)
    return {"ours": lambda _: solver.step(1), "Caffe": real_caffe.from_files(path, weights)}, {}


def race(steps, batch):
    """DragonLite's seconds, and each peer's time over that."""
    for step in steps.values():
        step(batch)
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(PAUSE_SECONDS)
            times[name].append(time_round(step, [batch]))
    ours = times.pop("ours")
    return np.median(ours), {name: np.median(np.divide(x, ours)) for name, x in times.items()}


kinds = {"net": inference, "trained": inference}
if os.environ.get("CAFFE_PYTHON"):
    kinds["solver"] = training
slower = 0
for entry in json.loads((zoo / "manifest.json").read_text())["entries"]:
    contenders = kinds.get(entry["id"].partition("/")[0])
    # The zoo lacks the code of its nets' Python layers.
    runs = contenders and "python_layers" not in entry
    if runs and re.search(pattern, entry["id"]):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            seconds, ratios = race(*contenders(entry, scratch))
        slower += min(ratios.values(), default=1) < 1
        figures = (f"{name} {ratio:5.2f}" for name, ratio in ratios.items())
        print(f"{entry['id']:32}{seconds * 1e3:9.3f} ms", *figures, sep="   ", flush=True)
sys.exit(f"slower on {slower} nets" if slower else 0)
