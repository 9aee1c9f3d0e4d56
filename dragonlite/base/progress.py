"""One line on a terminal for a long job. It is erased at the end, and a pipe never sees it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TypeVar

_T = TypeVar("_T")

# A job that ends sooner shows nothing.
_SECONDS_BEFORE_SHOWING = 0.5
_SECONDS_BETWEEN_DRAWS = 0.1
_BAR_WIDTH = 20


def _on_terminal() -> bool:
    # A notebook or another live display replaces sys.stderr, and then owns the screen.
    stream = sys.__stderr__
    if stream is None or stream.closed or not stream.isatty():
        return False
    return stream is sys.stderr and os.environ.get("TERM") != "dumb"


def _draw(line: str) -> None:
    with suppress(OSError):  # the terminal may have closed
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        sys.stderr.write(f"\r\x1b[K{line[: width - 1]}\r")
        sys.stderr.flush()


def erase() -> None:
    """Make room for a message. The line comes back at the job's next step."""
    if _on_terminal():
        _draw("")


@contextmanager
def waiting(job: str) -> Iterator[None]:
    """For a job that is one call, and so cannot count its steps."""
    if _on_terminal():
        _draw(job)
    try:
        yield
    finally:
        erase()


def _line(job: str, done: int, total: int | None, seconds: float) -> str:
    if not total:
        return f"{job}  {done:,}  {seconds:.0f} s"
    bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, "-")
    return f"{job}  [{bar}]  {done:,}/{total:,}  {seconds * (total - done) / done:.0f} s left"


def tracked(items: Iterable[_T], job: str, total: int | None = None) -> Iterator[_T]:
    """`items`, showing how many have been dealt with."""
    if not _on_terminal():
        yield from items
        return
    total = len(items) if isinstance(items, Sized) else total
    start, drawn = monotonic(), False
    due = start + _SECONDS_BEFORE_SHOWING
    try:
        for done, item in enumerate(items, 1):
            yield item
            if (now := monotonic()) >= due:
                _draw(_line(job, done, total, now - start))
                due, drawn = now + _SECONDS_BETWEEN_DRAWS, True
    finally:
        if drawn:
            _draw("")
