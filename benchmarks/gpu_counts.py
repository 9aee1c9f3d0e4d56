"""What a training step asks of a GPU, counted without one.

As a script, it prints one race's JSON.
"""

from __future__ import annotations

import json
import math
import sys
import time
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import null_device
from contenders.pycaffe_gpu import solver_for
from gpu_race import RACES

from dragonlite.backends.cuda.launches import running_order
from dragonlite.backends.cuda.program import BoundProgram

WARM_UP_STEPS, LONG_CALL, ROUNDS = 8, 2000, 5


class Counts(NamedTuple):
    #: Kernels and library calls, for the pass, its checks and the update.
    launches: int
    #: What those read and write, if each touches every element of its operands once.
    nbytes: int
    #: The host's seconds for a step within one long `solver.step`, and for `solver.step(1)`.
    seconds_in_a_run: float
    seconds_alone: float


def bytes_moved(program: BoundProgram) -> int:
    plan, sizes, total = program._program.plan, program._sizes, 0
    for launch, _ in running_order(plan, sizes):
        for x in {plan.layout[x]: x for x in (*launch.reads, *launch.stored)}.values():
            view = plan.layout[x]
            dims = (dim for dim, step in zip(view.shape, view.strides, strict=True) if step != 0)
            total += view.in_memory * math.prod(map(sizes, dims)) * x.dtype.itemsize
    return total


def seconds_a_step(solver, steps: int, calls: int) -> float:
    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            solver.step(steps)
        return (time.perf_counter() - start) / (steps * calls)

    return median(one_round() for _ in range(ROUNDS))


def count(race: str, precision: str, timed: bool = True) -> Counts:
    null_device.install()
    solver = solver_for(RACES[race][0], precision)
    solver.step(WARM_UP_STEPS)
    null_device.counts.clear()
    with patch.object(BoundProgram, "work", autospec=True, side_effect=BoundProgram.work) as runs:
        solver.step(1)
    launches = null_device.counts["launches"]
    nbytes = sum(bytes_moved(run.args[0]) for run in runs.call_args_list)
    if not timed:
        return Counts(launches, nbytes, math.nan, math.nan)
    return Counts(
        launches, nbytes, seconds_a_step(solver, LONG_CALL, 1), seconds_a_step(solver, 1, 50)
    )


if __name__ == "__main__":
    print(json.dumps(count(*sys.argv[1:3], timed="--untimed" not in sys.argv)))
