"""The one console on standard error. rich is slow to import, so it loads when it is first used."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


@functools.cache
def console() -> Console:
    from rich.console import Console

    # Messages quote the user's names and paths, which must be neither read as markup nor broken up.
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def on_terminal() -> bool:
    """Whether standard error is a terminal that can redraw a line."""
    stream = getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # a live display wraps it
    # rich's own test obeys FORCE_COLOR, which would put progress bars in log files.
    return stream is not None and not stream.closed and stream.isatty() and console().is_interactive


def escape_what_cannot_be_encoded() -> None:
    """Let standard output take any name, as standard error does: a Windows pipe is not UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def surviving_hangup() -> Iterator[None]:
    """Draw in this block. A job goes on after its terminal closes, and its output is dropped."""
    try:
        yield
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), console().file.fileno())
