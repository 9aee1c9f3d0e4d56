"""Shows that the cost of a graph grows linearly with its length. See README.md."""

from __future__ import annotations

import gc
import sys
import time
from itertools import pairwise

import numpy as np
from timing import describe_machine

import dragonlite as dg

LENGTHS = (1_000, 3_000, 10_000)
STAGES = ("build", "grad", "first call", "next call")
# Caches and the garbage collector account for some growth. A quadratic cost would give 10.
MOST_GROWTH = 2.0


def chain(x: dg.Tensor, w: dg.Tensor, b: dg.Tensor, length: int) -> dg.Tensor:
    """`length` operators: products, sums, activations and residual connections in turn."""
    for _ in range(length // 4):
        x = x + dg.ops.tanh(x @ w + b)
    return x


def measure(length: int, shape: tuple[int | None, ...] | None) -> list[float]:
    """Processor seconds for each stage, which other programs disturb less than the clock's."""
    batch = np.ones((4, 16), np.float32)
    gc.collect()
    with dg.Workspace().as_default():
        x, w = dg.Tensor("x", shape), dg.Tensor("w", (16, 16)).Normal(0, 0.001)
        b = dg.Tensor("b", (16,)).Constant(0)
        marks = [time.thread_time()]
        cost = chain(x, w, b, length).mean()
        marks.append(time.thread_time())
        run = dg.function(x, [cost, *dg.grad(cost, [x, w, b])])
        marks.append(time.thread_time())
        for _ in range(2):
            run(batch)
            marks.append(time.thread_time())
    return [end - start for start, end in pairwise(marks)]


def main() -> int:
    print(describe_machine(["dragonlite", "llvmlite"]))
    print(f"{'shape':<12}{'operators':>10}", *(f"{name:>11}" for name in (*STAGES, "us each")))
    growths = []
    for shape in ((None, 16), None):
        measure(200, shape)  # compiles the kernels, which every length shares
        costs = []
        for length in LENGTHS:
            seconds = measure(length, shape)
            costs.append(1e6 * sum(seconds) / length)
            row = (f"{value:>10.3f}s" for value in seconds)
            print(f"{shape!s:<12}{length:>10}", *row, f"{costs[-1]:>11.0f}", flush=True)
        growths.append(costs[-1] / costs[0])
    print("growth of the cost of one operator:", ", ".join(f"{x:.2f}" for x in growths))
    return int(max(growths) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
