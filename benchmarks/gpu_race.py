"""Who races on a GPU and on what. As a script, it times one of them and prints JSON."""

from __future__ import annotations

import importlib
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import nets
from workloads import WORKLOADS, Workload

SUBJECT = "dragonlite"
EAGER = ("torch-nchw", "torch-nhwc")
#: These take whichever layout was faster in eager mode.
TUNED = {"torch-graphs": {"graphed": True}, "torch-compile": {"compiled": True}}
TUNED["torch-compile-graphs"] = {"compiled": True, "graphed": True}

#: An H100 should be at least level with this one.
BEST_TUNED = "torch-compile-graphs"

#: Each workload, and how many times as fast as eager PyTorch an H100 should be.
RACES = {
    "lenet": (WORKLOADS["lenet-train"], 3.0),
    "cifar": (WORKLOADS["cifar-train"], 3.0),
    "lstm": (WORKLOADS["lstm-train"], 3.0),
    "resnet50": (Workload(nets.resnet50, (128, 3, 224, 224), trains=True), 1.2),
}

# By the last, both sides are replaying their CUDA graphs.
CHECKED_STEPS = 8
ROUNDS, ROUND_SECONDS = 5, 0.2


class Result(NamedTuple):
    losses: list[float]
    #: For a step, in the median round.
    seconds: float


def measure(
    train: Callable[[int], float], clock: Callable[[], float] = time.perf_counter
) -> Result:
    """`train(n)` takes n steps and reads the last loss, which waits for the GPU."""

    def seconds_a_step(steps: int) -> float:
        start = clock()
        train(steps)
        return (clock() - start) / steps

    losses = [train(1) for _ in range(CHECKED_STEPS)]
    steps = math.ceil(ROUND_SECONDS / seconds_a_step(2))
    return Result(losses, median(seconds_a_step(steps) for _ in range(ROUNDS)))


def main(race: str, precision: str, contender: str, layout: str, batch: str) -> None:
    workload = RACES[race][0]
    if int(batch):
        workload = replace(workload, shape=(int(batch), *workload.shape[1:]))
    if contender == SUBJECT:
        train = importlib.import_module("contenders.pycaffe_gpu").build(workload, precision)
    else:
        build = importlib.import_module("contenders.pytorch_gpu").build
        train = build(workload, precision, layout == "torch-nhwc", **TUNED.get(contender, {}))
    print(json.dumps(measure(train)))


if __name__ == "__main__":
    main(*sys.argv[1:])
