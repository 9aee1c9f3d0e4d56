"""A small training run with every kind of state, and ways to kill and resume it."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from dragonlite.caffe.data import write_lmdb
from tests.support.nets import dense, layer

ROOT = Path(__file__).resolve().parents[2]
# Only a guard against a hang.
PATIENCE = 300
# Compiling would take most of these short runs' time.
DEVICE = os.environ.get("DRAGONLITE_TEST_DEVICE", "reference")
# A prime, so that passes end in the middle of batches.
SAMPLES = 23

CROPS = "transform_param { crop_size: 4 mirror: true scale: 0.01 }"
SOURCES = {
    "Data": f'data_param {{ source: "lmdb" backend: LMDB batch_size: 4 rand_skip: 30 }} {CROPS}',
    "ImageData": "image_data_param "
    f'{{ source: "images.txt" batch_size: 4 shuffle: true rand_skip: 5 }} {CROPS}',
    "HDF5Data": 'hdf5_data_param { source: "tables.txt" batch_size: 4 shuffle: true }',
    "WindowData": 'window_data_param { source: "windows.txt" batch_size: 4 scale: 0.01 } '
    "transform_param { crop_size: 4 mirror: true }",
    "DummyData": "dummy_data_param { shape { dim: [4, 3, 4, 4] } shape { dim: 4 } "
    'data_filler { type: "gaussian" } data_filler { value: 1 } }',
}


def write_data(folder):
    """The same images, as an LMDB, as files with windows in them, and as three HDF5 files."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(SAMPLES, 3, 6, 6), dtype=np.uint8)
    labels = np.arange(SAMPLES) % 3
    write_lmdb(folder / "lmdb", images, labels)
    lines, windows = [], []
    for index, image in enumerate(images):
        Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{index}.png")
        lines.append(f"{index}.png {labels[index]}\n")
        windows.append(f"# {index}\n{index}.png\n3\n6\n6\n2\n1 0.9 0 0 3 4\n2 0.1 1 2 5 5\n")
    (folder / "images.txt").write_text("".join(lines))
    (folder / "windows.txt").write_text("".join(windows))
    for index, rows in enumerate(np.split(np.arange(SAMPLES), [3, 14])):
        with h5py.File(folder / f"{index}.h5", "w") as file:
            file["data"], file["label"] = images[rows, :, :4, :4] / 100, labels[rows]
    (folder / "tables.txt").write_text("0.h5\n1.h5\n2.h5\n")
    return images, labels


def classifier(*between):
    """From `data` and `label` to a loss, with these types of layer in place on the features."""
    hidden = "".join(layer(kind, "hidden", "hidden") for kind in between)
    scores = dense("hidden", "scores", 3) + layer("SoftmaxWithLoss", "scores label", "loss")
    return dense("data", "hidden", 8) + hidden + scores


def write_run(folder, max_iter, snapshot, settings=""):
    """Every source at once, with BatchNorm and Dropout."""
    folder.mkdir(exist_ok=True)
    write_data(folder)
    kinds = sorted(SOURCES, key=lambda kind: kind != "HDF5Data")  # whose tops have fixed names
    tops = ["data label", *(f"data{i} label{i}" for i in range(1, len(kinds)))]
    net = "".join(layer(k, "", t, SOURCES[k]) for k, t in zip(kinds, tops, strict=True))
    images, labels = zip(*map(str.split, tops), strict=True)
    net += layer("Concat", " ".join(images), "images", "concat_param { axis: 0 }")
    net += layer("Concat", " ".join(labels), "labels", "concat_param { axis: 0 }")
    rest = classifier("BatchNorm", "ReLU", "Dropout")
    net += rest.replace('bottom: "data"', 'bottom: "images"').replace('"label"', '"labels"')
    (folder / "net.prototxt").write_text(net)
    (folder / "solver.prototxt").write_text(
        'net: "net.prototxt" type: "Adam" base_lr: 0.01 momentum: 0.9 random_seed: 3\n'
        'lr_policy: "multistep" stepvalue: [20, 50] gamma: 0.5 display: 5 average_loss: 7\n'
        f'test_iter: 3 test_interval: 15 snapshot_prefix: "run" snapshot: {snapshot}\n'
        f"max_iter: {max_iter} {settings}\n"
    )


def mpiexec(ranks):
    launcher = str(Path(sys.executable).with_name("mpiexec"))
    return [launcher, "-hosts", "127.0.0.1", "-n", str(ranks)] if ranks > 1 else []


def start(folder, *arguments, ranks=1, **variables):
    """Python with these arguments, on `ranks` processes. All they print comes through `stdout`."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(folder)]))
    fixed = {"PYTHONPATH": path, "GLOG_minloglevel": "0", "DRAGONLITE_NUM_THREADS": "1"}
    fixed["DRAGONLITE_DEVICE"] = DEVICE
    return subprocess.Popen(
        [*mpiexec(ranks), sys.executable, *arguments],
        cwd=folder,
        env=os.environ | fixed | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def start_training(folder, *flags, **options):
    arguments = "-m", "dragonlite", "train", "--solver=solver.prototxt", *flags
    return start(folder, *arguments, **options)


def finish(process, succeeds=True):
    try:
        log = process.communicate(timeout=PATIENCE)[0]
    finally:
        process.kill()
    assert (process.returncode == 0) == succeeds, log
    return log


def read_until(process, pattern):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if re.search(pattern, line):
            return "".join(lines)
    raise AssertionError(f"the log ended without {pattern!r}:\n{''.join(lines)}")


def writer_of(log):
    """The process that wrote the last line."""
    return int(log.splitlines()[-1].split()[2])


def kill_after(process, pattern, seconds):
    """`kill -9`, this long after a line of the log. Under mpiexec it hits rank 0. Gives the log."""
    with process:
        try:
            log = read_until(process, pattern)
            time.sleep(seconds)
            os.kill(writer_of(log), signal.SIGKILL)
            log += process.stdout.read()
            assert process.wait(PATIENCE) != 0, "the run ended before it could be killed"
        finally:
            process.kill()
    return log


def results(log):
    """Each training loss and test output in a log, by its iteration."""
    found = re.findall(r"Iteration (\d+) \(.*\), (loss = \S+)\n", log)
    found += re.findall(r"Iteration (\d+), Testing net.*\n.*(Test net output #0: .*)\n", log)
    return set(found)


def snapshot_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("run_*")}
