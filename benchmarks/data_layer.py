"""Time LeNet's training step fed by a Data layer, against the same step fed from memory."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from timing import describe_machine
from workloads import WORKLOADS

import dragonlite.caffe as caffe
from dragonlite.caffe.data import write_lmdb

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist"
FULL_SET = Path("/usr/share/datasets/fashion-mnist")
BATCH, SCALE = 64, 1 / 256
STEPS_A_ROUND = 100
GREATEST_RATIO = 1.1

FEEDS = {
    "memory": f"""type: "MemoryData"
        memory_data_param {{ batch_size: {BATCH} channels: 1 height: 28 width: 28 }}""",
    "LMDB": f"""type: "Data" transform_param {{ scale: {SCALE} }}
        data_param {{ source: "train_lmdb" backend: LMDB batch_size: {BATCH} }}""",
}
SOLVER = 'base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed" random_seed: 1'


def make_solver(feed: str) -> caffe.Solver:
    lenet = WORKLOADS["lenet-train"].prototxt.read_text()
    layers = [line for line in lenet.splitlines() if '"Input"' not in line]
    first = f'layer {{ name: "data" top: "data" top: "label" {FEEDS[feed]} }}'
    filler = r'\g<0> weight_filler { type: "xavier" }'
    Path("net.prototxt").write_text(re.sub(r"num_output: \d+", filler, "\n".join([first, *layers])))
    Path("solver.prototxt").write_text(f'net: "net.prototxt" {SOLVER}')
    return caffe.get_solver("solver.prototxt")


def mean_step(solver: caffe.Solver) -> float:
    """A mean, since a median would hide the steps that wait for a batch."""
    start = time.perf_counter()
    solver.step(STEPS_A_ROUND)
    return (time.perf_counter() - start) / STEPS_A_ROUND


def measure(images: np.ndarray, labels: np.ndarray, rounds: int) -> float:
    write_lmdb("train_lmdb", images, labels)
    solvers = {feed: make_solver(feed) for feed in FEEDS}
    solvers["memory"].net.set_input_arrays(
        images.astype(np.float32) * SCALE, labels.astype(np.float32)
    )
    times: dict[str, list[float]] = {feed: [] for feed in FEEDS}
    for solver in solvers.values():
        solver.step(10)  # compiles
    for turn in range(rounds):
        for feed in sorted(FEEDS, reverse=bool(turn % 2)):
            times[feed].append(mean_step(solvers[feed]))

    print(f"\n{f'{len(images):,} images':16}{'ms a step':>10}")
    for feed, seconds in times.items():
        print(f"  {feed:14}{median(seconds) * 1e3:10.2f}")
    low, ratio, high = np.percentile(np.divide(times["LMDB"], times["memory"]), [25, 50, 75])
    print(f"  LMDB takes {ratio:.2f} times as long (half of the rounds: {low:.2f} to {high:.2f})")
    return float(ratio)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=FULL_SET if FULL_SET.is_dir() else EXAMPLE / "sample",
        metavar="FOLDER",
        help="Fashion-MNIST's IDX files; default: Debian's, or else the example's sample",
    )
    parser.add_argument("--rounds", type=int, default=21, metavar="N", help="default: 21")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(describe_machine(["dragonlite"]))

    sys.path.append(str(EXAMPLE))
    from idx import read_split

    images, labels = read_split(arguments.data, "train")
    whole = len(images) // BATCH * BATCH  # MemoryData takes whole batches only
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work, contextlib.chdir(work):
        ratio = measure(images[:whole], labels[:whole], arguments.rounds)
    return int(ratio > GREATEST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
