"""The efficiency of two one-core ranks against one, and a model of the scaling to 64 GPUs."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from contenders.pycaffe import filled
from timing import describe_machine
from workloads import HEADLINE

import dragonlite.caffe as caffe

WARM_UP_STEPS = 2

# The model's assumptions. None of them is measured.
GPUS_A_MACHINE = 8
BYTES_A_SECOND_INSIDE, BYTES_A_SECOND_BETWEEN = 100e9, 12.5e9
SECONDS_A_HOP = 5e-6


def run_as_rank(name: str, steps: int) -> None:
    """Rank 0 prints its median step, and the bytes of the gradients."""
    workload = HEADLINE[name]
    caffe.set_mode_cpu()
    solver = caffe.get_solver(workload.solver, parallel=True)
    net, times = filled(solver.net), []
    for blob, values in workload.batches(solver.ranks.size)[solver.ranks.rank].items():
        net.blobs[blob].data[...] = values
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        solver.step(1)
        times.append(time.perf_counter() - start)
    if not solver.ranks.rank:
        blobs = (x.blobs for x in net.layers if x.type != "BatchNorm")
        gradient_bytes = 4 * sum(blob.count for group in blobs for blob in group)
        print(json.dumps([median(times[WARM_UP_STEPS:]), gradient_bytes]))


def measure(ranks: int, name: str, steps: int) -> tuple[float, int]:
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if launcher is None:
        sys.exit('there is no mpiexec: pip install ".[mpi]" mpich')
    command = [launcher, "-n", str(ranks), sys.executable, __file__, name, f"--steps={steps}"]
    done = subprocess.run([*command, "--as-rank"], stdout=subprocess.PIPE, text=True, check=True)
    seconds, gradient_bytes = json.loads(done.stdout.splitlines()[-1])
    return seconds, gradient_bytes


def modelled_step(gpus: int, alone: float, gradient_bytes: int) -> float:
    """A ring all-reduce at the speed of its slowest link, which starts after the backward pass."""
    speed = BYTES_A_SECOND_INSIDE if gpus <= GPUS_A_MACHINE else BYTES_A_SECOND_BETWEEN
    return alone + 2 * (gpus - 1) * (gradient_bytes / gpus / speed + SECONDS_A_HOP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    training = [name for name, workload in HEADLINE.items() if workload.trains]
    parser.add_argument("workload", nargs="?", default="resnet18-train", choices=training)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="timed steps in a round")
    parser.add_argument("--gpu-step", type=float, default=20, help="assumed ms a step on one GPU")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        run_as_rank(options.workload, options.steps)
        return

    os.environ["DRAGONLITE_NUM_THREADS"] = "1"
    print(describe_machine(["dragonlite", "mpi4py"]))
    print(f"\nMeasured: {options.workload}, {HEADLINE[options.workload].shape} on each rank")
    efficiencies = []
    for _ in range(options.rounds):  # in turns, so that a change in the load meets both
        one, gradient_bytes = measure(1, options.workload, options.steps)
        two, _ = measure(2, options.workload, options.steps)
        efficiencies.append(one / two)
        print(f"one rank {1000 * one:.1f} ms, two ranks {1000 * two:.1f} ms: {one / two:.0%}")
    print(f"Efficiency: {median(efficiencies):.0%}")

    alone = options.gpu_step / 1000
    print(
        f"\nA MODEL, not a measurement: {gradient_bytes / 1e6:.1f} MB of gradients, "
        f"and an assumed {options.gpu_step:g} ms a step on one GPU"
    )
    print("GPUs  ms a step  efficiency")
    for gpus in (1, 2, 4, 8, 16, 32, 64):
        step = modelled_step(gpus, alone, gradient_bytes)
        print(f"{gpus:4}  {1000 * step:9.1f}  {alone / step:10.0%}")


if __name__ == "__main__":
    main()
