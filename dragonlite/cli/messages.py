"""Notes, warnings and errors: plain on a terminal, and as Caffe's log lines anywhere else."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from dragonlite.base.terminal import console, on_terminal, surviving_hangup
from dragonlite.caffe.compat import glog
from dragonlite.errors import Error, printable


def show(text: str, style: str = "") -> None:
    """Print to standard error, above any progress bar."""
    _show_parts((text, style))


def _show_parts(*parts: str | tuple[str, str]) -> None:
    """Print one message, each of whose parts may have a style."""
    from rich.text import Text

    with surviving_hangup():
        console().print(Text.assemble(*parts))


def note(message: str) -> None:
    """Tell the user of something in passing: dimmed on a terminal, or else as a log line."""
    message = printable(message)
    if on_terminal():
        show(message, "dim")
    else:
        glog.log(message)


def log_only(message: str) -> None:
    """Log one of Caffe's lines of progress, except on a terminal, which has a bar instead."""
    if not on_terminal():
        note(message)


def result(message: str) -> None:
    """Show what a command was run for. In a pipe it is a log line that no level hides."""
    message = printable(message)
    if on_terminal():
        show(message)
    else:
        glog.write(message)


def _lines(problem: object) -> str:
    return "\n".join(map(printable, str(problem).split("\n")))


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    if on_terminal():
        _show_parts(("warning: ", "bold yellow"), _lines(message))
    else:
        # Caffe's log parsers fail on a line with no prefix.
        glog.log(" ".join(_lines(message).split()), severity=glog.WARNING)


@contextmanager
def reporting_problems() -> Iterator[None]:
    """Show warnings and users' errors without source lines. Bugs keep their traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            yield
        except Error as error:
            style = "bold red" if on_terminal() else ""
            _show_parts((f"{type(error).__name__}: ", style), _lines(error))
            sys.exit(1)
