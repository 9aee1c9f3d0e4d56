"""`dragonlite plot`."""

from __future__ import annotations

from typing import Annotated

import typer

from dragonlite.cli import messages
from dragonlite.report.curves import plot_runs
from dragonlite.report.logs import read_run


def plot(
    logs: Annotated[
        list[str],
        typer.Argument(metavar="LOG...", help="Training logs, ours or Caffe's, or CSV files."),
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf to write.")
    ],
) -> None:
    """Plot the loss, accuracy and learning rate of one training run or several."""
    plot_runs({path: read_run(path) for path in logs}, output)
    messages.result(f"Wrote {output}")
