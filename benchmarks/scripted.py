"""Time a scripted LeNet's training step against the prototxt LeNet's."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from timing import describe_machine
from workloads import WORKLOADS

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import nn, ops, train

LENET = WORKLOADS["lenet-train"].prototxt
SOLVER = 'base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed"'
BATCH, STEPS_A_ROUND = 64, 20
GREATEST_RATIO, GREATEST_DIFFERENCE = 1.1, 1e-3

#: Trains on each batch once, and returns the mean loss.
Epoch = Callable[[train.Batcher], float]


def scripted_lenet() -> nn.Model:
    def pool(x: dg.Tensor) -> dg.Tensor:
        return ops.max_pool(x, 2, stride=2)

    dg.set_random_seed(1)
    features = [nn.Conv2d(1, 20, 5), pool, nn.Conv2d(20, 50, 5), pool]
    return nn.Sequential(*features, nn.Dense(800, 500), ops.relu, nn.Dense(500, 10))


def sgd() -> dg.updaters.SGD:
    return dg.updaters.SGD(0.01, momentum=0.9, weight_decay=0.0005)


def from_prototxt() -> Epoch:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("solver.prototxt").write_text(f'net: "{LENET.as_posix()}" {SOLVER}')
        solver = caffe.get_solver("solver.prototxt")
    blobs, first = solver.net.blobs, scripted_lenet().state().values()
    for ours, theirs in zip(solver.net.state().values(), first, strict=True):
        ours.set_value(theirs.get_value())

    def step(images: np.ndarray, labels: np.ndarray) -> float:
        blobs["data"].data[...], blobs["label"].data[...] = images, labels
        solver.step(1)
        return float(blobs["loss"].data)

    return lambda batcher: float(np.mean([step(*batcher.next()) for _ in range(batcher.batches)]))


def from_function() -> Epoch:
    model, updater = scripted_lenet(), sgd()
    x, labels = dg.Tensor("x"), dg.Tensor("labels", dtype="int64")
    loss, weights = ops.softmax_cross_entropy(model(x), labels), list(model.parameters().values())
    for pair in zip(weights, dg.grad(loss, weights), strict=True):
        updater.append(pair)
    step = dg.function([x, labels], loss, updater=updater)
    return lambda batcher: float(np.mean([step(*batcher.next()) for _ in range(batcher.batches)]))


def from_run_data(grad_clip: float | None) -> Epoch:
    model, updater = scripted_lenet(), sgd()
    return lambda batcher: train.run_data(model, updater, batcher, None, True, False, grad_clip)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41, metavar="N", help="default: 41")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    print(describe_machine(["dragonlite"]))

    generator, count = np.random.default_rng(0), BATCH * STEPS_A_ROUND
    images = generator.standard_normal((count, 1, 28, 28), np.float32)
    batcher = train.Batcher(images, generator.integers(10, size=count), BATCH)
    epochs = {
        "prototxt": from_prototxt(),
        "function": from_function(),
        "run_data": from_run_data(None),
        "run_data, clipping": from_run_data(1e9),  # pays for the norm, and takes the same steps
    }
    losses = {name: epoch(batcher) for name, epoch in epochs.items()}  # compiles
    times: dict[str, list[float]] = {name: [] for name in epochs}
    for order in itertools.islice(itertools.cycle(itertools.permutations(epochs)), rounds):
        for name in order:
            start = time.perf_counter()
            epochs[name](batcher)
            times[name].append((time.perf_counter() - start) / STEPS_A_ROUND)

    print(f"\n{'':20}{'ms a step':>10}{'ratio':>7}{'half of the rounds':>20}{'first loss':>12}")
    good = True
    for name, seconds in times.items():
        low, ratio, high = np.percentile(np.divide(seconds, times["prototxt"]), [25, 50, 75])
        spread = f"{low:.2f} to {high:.2f}"
        print(f"{name:20}{median(seconds) * 1e3:10.2f}{ratio:7.2f}{spread:>20}{losses[name]:12.4f}")
        good &= abs(losses[name] / losses["prototxt"] - 1) < GREATEST_DIFFERENCE
        good &= ratio <= GREATEST_RATIO or "clipping" in name
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
