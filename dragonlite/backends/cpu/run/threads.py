"""How many threads the CPU back end uses."""

from __future__ import annotations

import math
import os
from pathlib import Path

from dragonlite.base.cgroups import core_quotas
from dragonlite.errors import DeviceError

MOST_THREADS = 1024
_chosen: int | None = None


def choose_thread_count(count: int | None) -> None:
    global _chosen
    _chosen = count


def thread_count() -> int:
    """The threads to use: the count chosen, or DRAGONLITE_NUM_THREADS, or the usable cores."""
    if _chosen:
        return _chosen
    if not (text := os.environ.get("DRAGONLITE_NUM_THREADS")):
        return usable_cores(Path("/"))
    if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
        fix = f"set it from 1 to {MOST_THREADS}"
        raise DeviceError(f"DRAGONLITE_NUM_THREADS is {text!r}", fix=fix)
    return int(text)


def usable_cores(root: Path) -> int:
    """The cores that this process's affinity and control groups allow.

    A quota is rounded down: spinning threads would use it up, and then all would be stopped.
    """
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(math.floor(min([cores, *core_quotas(root)])), 1)
