"""The efficiency of two one-core ranks against one."""

from __future__ import annotations

import argparse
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


def run_as_rank(name: str, steps: int) -> None:
    """Rank 0 prints its median step."""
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
        print(median(times[WARM_UP_STEPS:]))


def measure(ranks: int, name: str, steps: int) -> float:
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if launcher is None:
        sys.exit('there is no mpiexec: pip install ".[mpi]" mpich')
    command = [launcher, "-n", str(ranks), sys.executable, __file__, name, f"--steps={steps}"]
    done = subprocess.run([*command, "--as-rank"], stdout=subprocess.PIPE, text=True, check=True)
    return float(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    training = [name for name, workload in HEADLINE.items() if workload.trains]
    parser.add_argument("workload", nargs="?", default="resnet18-train", choices=training)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10, help="timed steps in a round")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        run_as_rank(options.workload, options.steps)
        return

    os.environ["DRAGONLITE_NUM_THREADS"] = "1"
    print(describe_machine(["dragonlite", "mpi4py"]))
    print(f"\n{options.workload}, {HEADLINE[options.workload].shape} on each rank")
    efficiencies = []
    for _ in range(options.rounds):  # in turns, so that a change in the load meets both
        one = measure(1, options.workload, options.steps)
        two = measure(2, options.workload, options.steps)
        efficiencies.append(one / two)
        print(f"one rank {1000 * one:.1f} ms, two ranks {1000 * two:.1f} ms: {one / two:.0%}")
    print(f"Efficiency: {median(efficiencies):.0%}")


if __name__ == "__main__":
    main()
