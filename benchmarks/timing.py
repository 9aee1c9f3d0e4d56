"""How steps are timed, and on what."""

from __future__ import annotations

import itertools
import platform
import re
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

from workloads import Blobs, Step

from dragonlite.backends.cpu.machine import thread_count

ROUND_SECONDS = 0.3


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


def describe_machine(packages: Iterable[str]) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    processor = model[1] if model else platform.processor() or platform.machine()
    software = [f"Python {platform.python_version()}"]
    software += [f"{name} {version(name)}" for name in dict.fromkeys(packages)]
    return f"{processor}, {thread_count()} threads, {platform.system()}\n{', '.join(software)}"
