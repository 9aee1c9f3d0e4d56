"""Keeps Python's cycle collector away from work that makes many objects and drops few."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from dragonlite.base.turns import around_fork

#: The blocks that have turned the collector off.
_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the cycle collector off in this block.

    Otherwise it walks a growing graph again and again, and finds nothing to free.
    """
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _end_pauses() -> None:
    """Turn the collector back on in a forked child, which may lack the thread that paused it."""
    if _pauses:
        _pauses.clear()
        gc.enable()


around_fork(after_in_child=_end_pauses)
