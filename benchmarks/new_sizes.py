"""Measure what a new input size costs, and what reading every blob costs later passes."""

from __future__ import annotations

import argparse
import sys
from statistics import median

import numpy as np
from contenders.pycaffe import net_and_step
from timing import describe_machine, time_round, time_step
from workloads import WORKLOADS, Blobs

from dragonlite.kernels.trace import statistics

NEW_SIZES = 50
# P-Net's window is the least that it takes.
SMALLEST_SIDE, LARGEST_SIDE = 12, 300
FRESH_NETS = 7


def measure_new_sizes() -> int:
    """Print the cost of binding, and return the number of kernels that the new sizes traced."""
    workload = WORKLOADS["pnet-infer"]
    net, step = net_and_step(workload)

    def reshape_and_step(batch: Blobs) -> Blobs:
        net.blobs["data"].reshape(*batch["data"].shape)
        return step(batch)

    start = statistics.traced
    first = time_step(reshape_and_step, workload.batches(1)[0])
    compiled = statistics.traced

    random = np.random.default_rng(0)
    # No side comes twice, nor is it one of the first size's.
    sides = np.setdiff1d(np.arange(SMALLEST_SIDE, LARGEST_SIDE + 1), net.blobs["data"].shape)
    bindings, repeats = [], []
    for height, width in random.choice(sides, (NEW_SIZES, 2), replace=False):
        batch = {"data": random.standard_normal((1, 3, height, width), np.float32)}
        new, repeat = time_step(reshape_and_step, batch), time_step(reshape_and_step, batch)
        bindings.append(new - repeat)
        repeats.append(repeat)

    traced = statistics.traced - compiled
    print(f"\nP-Net's first size: {compiled - start} kernels traced, {first:.2f} s")
    print(f"{NEW_SIZES} new sizes: {traced} kernels traced")
    print(
        f"  binding      median {median(bindings) * 1e3:.2f} ms, most {max(bindings) * 1e3:.2f} ms"
    )
    print(f"  repeat pass  median {median(repeats) * 1e3:.2f} ms")
    return traced


def measure_reading(name: str) -> None:
    batches = WORKLOADS[name].batches()
    before, after = [], []
    for _ in range(FRESH_NETS):
        net, step = net_and_step(WORKLOADS[name])
        step(batches[0])  # compiles
        before.append(time_round(step, batches))
        for blob in net.blobs.values():
            blob.data.sum()
            blob.diff.sum()
        after.append(time_round(step, batches))
    ratio = np.median(np.divide(after, before))
    print(f"  {name:14}{median(before) * 1e3:10.2f}{median(after) * 1e3:10.2f}{ratio:8.2f}")


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe_machine(["dragonlite"]))
    traced = measure_new_sizes()
    print("\nA pass, before and after every blob's data and diff are read once")
    print(f"{'':16}{'ms before':>10}{'ms after':>10}{'ratio':>8}")
    for name in ("pnet-infer", "lenet-train"):
        measure_reading(name)
    return 1 if traced else 0


if __name__ == "__main__":
    sys.exit(main())
