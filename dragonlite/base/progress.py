"""One line on a terminal for a long job. It is erased at the end, and a pipe never sees it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import TypeVar

from dragonlite.base.terminal import console, on_terminal, surviving_hangup

_T = TypeVar("_T")

# A job that ends sooner shows nothing, and does not import rich.
_SECONDS_BEFORE_SHOWING = 0.5
#: Jobs redraw their own lines, this often: rich's thread would take a core from the kernels.
SECONDS_BETWEEN_DRAWS = 0.1


@contextmanager
def waiting(job: str) -> Iterator[None]:
    """Show the name of a job that is one call, and so cannot count its steps."""
    with _line(job, None, counted=False):
        yield


def tracked(items: Iterable[_T], job: str, total: int | None = None) -> Iterator[_T]:
    """Yield `items`, showing how many have been dealt with."""
    total = len(items) if isinstance(items, Sized) else total
    due, draw = monotonic() + _SECONDS_BEFORE_SHOWING, None
    with ExitStack() as stack:
        for done, item in enumerate(items, 1):
            yield item
            if (now := monotonic()) >= due:
                draw = draw or stack.enter_context(_line(job, total, done=done))
                draw(done)
                due = now + SECONDS_BETWEEN_DRAWS


@contextmanager
def _line(
    job: str, total: int | None, done: int = 0, counted: bool = True
) -> Iterator[Callable[[int], None]]:
    """Show a job's line, and give the function that redraws it for a number of steps done."""
    # A notebook or another live display replaces sys.stderr, and then owns the screen.
    if sys.stderr is not sys.__stderr__ or not on_terminal():
        yield lambda done: None
        return
    from rich import progress

    clock = progress.TimeRemainingColumn(compact=True) if total else progress.TimeElapsedColumn()
    figures = progress.BarColumn(20), progress.MofNCompleteColumn(), clock
    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *(figures if counted else ()),
        console=console(),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),  # a pipe keeps its output
    )
    task = display.add_task(job, total=total, completed=done)

    def draw(done: int) -> None:
        with surviving_hangup():
            display.update(task, completed=done, refresh=True)

    try:
        with surviving_hangup():
            display.start()
        yield draw
    finally:
        with surviving_hangup():
            display.stop()
