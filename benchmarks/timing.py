"""How steps are timed, and on what."""

from __future__ import annotations

import itertools
import math
import platform
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from statistics import median

import numpy as np
from workloads import Blobs, Step

from dragonlite.backends.cpu.run.threads import thread_count

ROUND_SECONDS, ROUNDS = 0.3, 7


def time_step(step: Step, batch: Blobs) -> float:
    start = time.perf_counter()
    step(batch)
    return time.perf_counter() - start


def time_round(step: Step, batches: Sequence[Blobs]) -> float:
    """The median seconds of as many steps as fill a round, on the batches in turn."""
    end, turns = time.perf_counter() + ROUND_SECONDS, itertools.cycle(batches)
    times = [time_step(step, next(turns))]
    while time.perf_counter() < end:
        times.append(time_step(step, next(turns)))
    return median(times)


def race(steps: Mapping[str, Step], batches: Sequence[Blobs], least_ratio: float) -> bool:
    """Print the times of training steps. Whether the last is so much faster, with the same loss."""
    losses = [float(step(batches[0])["loss"]) for step in steps.values()]
    for batch in [*batches] * 2:  # compiles for each of their shapes
        [*steps.values()][-1](batch)
    rounds = [[time_round(step, batches) for step in steps.values()] for _ in range(ROUNDS)]
    times = np.array(rounds).T
    ratios = [median(own / times[-1]) for own in times]
    print(f"{'':12}{'ms a step':>10}{'ratio':>7}{'first loss':>12}")
    for name, own, ratio, loss in zip(steps, times, ratios, losses, strict=True):
        print(f"{name:12}{median(own) * 1e3:10.1f}{ratio:7.2f}{loss:12.4f}")
    return bool(min(ratios[:-1]) >= least_ratio and np.ptp(losses) <= 1e-3 * losses[-1])


def peak_megabytes() -> float:
    """Of this process. NaN where Linux's figure is not to be had."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else math.nan


def describe_machine(packages: Iterable[str]) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    processor = model[1] if model else platform.processor() or platform.machine()
    software = [f"Python {platform.python_version()}"]
    software += [f"{name} {import_module(name).__version__}" for name in dict.fromkeys(packages)]
    return f"{processor}, {thread_count()} threads, {platform.system()}\n{', '.join(software)}"
