"""Time LeNet's training step beside NumPy's own threads, and beside a busy process."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from contenders.pycaffe import build
from timing import describe_machine, time_step
from workloads import WORKLOADS

ROUNDS, STEPS = 7, 40


def main() -> None:
    print(describe_machine(["dragonlite", "numpy"]))
    workload, matrix = WORKLOADS["lenet-train"], np.ones((256, 256), np.float32)
    step, batch = build(workload), workload.batches(1)[0]
    step(batch)

    def seconds(between: Callable[[], object] = lambda: None) -> float:
        time.sleep(0.3)  # for the last round's threads to go to sleep
        return sum((between(), time_step(step, batch))[1] for _ in range(STEPS))

    def beside_a_process() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
            try:
                return seconds()
            finally:
                process.kill()

    rounds = [
        (seconds(), seconds(lambda: matrix @ matrix), beside_a_process()) for _ in range(ROUNDS)
    ]
    alone, *others = np.transpose(rounds)
    for name, times in zip(("a NumPy matmul between steps", "a busy process"), others, strict=True):
        print(f"  with {name}, a step takes {np.median(times / alone):.2f} times as long")


if __name__ == "__main__":
    main()
