"""Notes, warnings and errors: plain on a terminal, and as Caffe's log lines anywhere else."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from dragonlite.base import progress
from dragonlite.caffe.compat import glog
from dragonlite.errors import Error, printable

# Messages quote the user's names and paths, which must be neither read as markup nor broken up.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def on_terminal() -> bool:
    # Rich's own test obeys FORCE_COLOR, which would put a progress bar in log files.
    return sys.stderr is not None and sys.stderr.isatty() and console.is_interactive


@contextmanager
def surviving_hangup() -> Iterator[None]:
    """Training goes on after its terminal closes, so from then on the output is dropped."""
    try:
        yield
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), console.file.fileno())


def show(text: str | Text, style: str | None = None) -> None:
    progress.erase()
    with surviving_hangup():
        console.print(text, style=style)


def note(message: str) -> None:
    message = printable(message)
    if on_terminal():
        show(message, "dim")
    else:
        glog.log(message)


def log_only(message: str) -> None:
    """One of Caffe's lines of progress. A terminal has a bar in their place."""
    if not on_terminal():
        note(message)


def result(message: str) -> None:
    """What a command was run for. In a pipe it is a log line, as in Caffe, but is never hidden."""
    message = printable(message)
    if on_terminal():
        show(message)
    else:
        glog.write(message)


def _lines(problem: object) -> str:
    return "\n".join(map(printable, str(problem).split("\n")))


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    if on_terminal():
        show(Text.assemble(("warning: ", "bold yellow"), _lines(message)))
    else:
        # Caffe's log parsers fail on a line with no prefix.
        glog.log(" ".join(_lines(message).split()), severity=glog.WARNING)


@contextmanager
def reporting_problems() -> Iterator[None]:
    """Show the user's mistakes without Python's source lines. Our own keep their traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            yield
        except Error as error:
            style = "bold red" if on_terminal() else ""
            show(Text.assemble((f"{type(error).__name__}: ", style), _lines(error)))
            sys.exit(1)
