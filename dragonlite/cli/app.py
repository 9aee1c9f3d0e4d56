"""The list of subcommands, and the entry point."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from dragonlite import __version__
from dragonlite.cli.flags import with_two_dashes
from dragonlite.cli.messages import reporting_problems
from dragonlite.cli.run import run, starts_a_script
from dragonlite.cli.train import train

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(train)
app.command()(run)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dragonlite version {__version__}")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Caffe's command, on DragonLite. A flag takes one dash or two, and = or a space."""


def main() -> None:
    if starts_a_script(sys.argv[1:]):
        run(sys.argv[2:])
        return
    with reporting_problems():
        app(with_two_dashes(sys.argv[1:]), prog_name="dragonlite")
