"""The memory there is, and refusing what exceeds it before the system kills the process."""

from __future__ import annotations

import functools
import gc
import os
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dragonlite.base.cgroups import memory_limits, text_of
from dragonlite.errors import ArgumentError, LimitError

#: Anything smaller is neither checked nor counted, so small steps pay nothing.
LARGE_BYTES = 1 << 20

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}

#: The size of each large block that is alive, by its identity.
_held: dict[int, int] = {}


class Ceiling(NamedTuple):
    """A limit on memory, and what sets it, in words for an error."""

    nbytes: int
    source: str


def size_text(nbytes: int) -> str:
    if nbytes >= 1 << 60:  # a product of sizes may not even fit a float
        return "over a million TiB"
    unit = next((unit for unit in "TGM" if nbytes >= _UNITS[unit]), "K")
    return f"{nbytes / _UNITS[unit]:,.1f} {unit}iB"


def size_setting(variable: str) -> int | None:
    """The bytes that an environment variable gives as "500M" or "8G", if it is set."""
    text = os.environ.get(variable)
    if not text:
        return None
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    if not match:
        raise ArgumentError(f"{variable} is {text!r}", fix="give a size such as 500M or 8G")
    return int(float(match[1]) * _UNITS[match[2]])


def memory_ceiling() -> Ceiling:
    variable = "DRAGONLITE_MEMORY_LIMIT"
    chosen = size_setting(variable)
    return _system_ceiling() if chosen is None else Ceiling(chosen, variable)


@functools.cache
def _system_ceiling() -> Ceiling:
    return min([Ceiling(sys.maxsize, "the address space"), *system_ceilings(Path("/"))])


def system_ceilings(root: Path) -> Iterator[Ceiling]:
    """Each bound that the system under `root` states. Windows fails an allocation by itself."""
    if sys.platform == "win32":
        return
    import resource

    for kind, flag in ((resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Ceiling(limit, f"ulimit {flag}")
    swap = re.search(r"SwapTotal: +([0-9]+) kB", text_of(root / "proc/meminfo"))
    with suppress(ValueError, OSError):
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        yield Ceiling(physical + (int(swap[1]) << 10 if swap else 0), "this machine")
    yield from (Ceiling(limit, "this container") for limit in memory_limits(root))


def require_memory(nbytes: int, what: str, fix: str, *, more: bool = True) -> None:
    """Raise `LimitError` unless `nbytes` fit within the memory limit.

    With `more`, they must fit beside the blocks that `count_as_held` has counted.
    """
    if nbytes < LARGE_BYTES:
        return
    ceiling = memory_ceiling()

    def held() -> int:
        return sum(_held.copy().values()) if more else 0

    if nbytes + held() <= ceiling.nbytes:
        return
    beside = ""
    if nbytes <= ceiling.nbytes:
        gc.collect()  # a net that was dropped may still hold its memory
        if nbytes + held() <= ceiling.nbytes:
            return
        beside = f" beside the {size_text(held())} in use"
    raise LimitError(
        f"there is not enough memory for {what}: it takes {size_text(nbytes)}{beside}, "
        f"and {ceiling.source} allows {size_text(ceiling.nbytes)}",
        fix=fix,
    )


def count_as_held(block: object, nbytes: int) -> None:
    """Count `block` against the memory limit for as long as it lives.

    The system grants pages only when they are touched, so its own figures come too late.
    """
    _held[id(block)] = nbytes
    weakref.finalize(block, _held.pop, id(block), None)
