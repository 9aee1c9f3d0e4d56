"""The list of subcommands, and the entry point."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from dragonlite import __version__
from dragonlite.base.terminal import escape_what_cannot_be_encoded
from dragonlite.cli.compile import compile
from dragonlite.cli.compute_image_mean import compute_image_mean
from dragonlite.cli.convert_annoset import convert_annoset
from dragonlite.cli.convert_imageset import convert_imageset
from dragonlite.cli.device_query import device_query
from dragonlite.cli.draw import draw
from dragonlite.cli.export import export
from dragonlite.cli.extract_features import extract_features
from dragonlite.cli.gflags import for_typer
from dragonlite.cli.messages import reporting_problems
from dragonlite.cli.plot import plot
from dragonlite.cli.predict import predict
from dragonlite.cli.quantize import quantize
from dragonlite.cli.run import run, starts_a_script
from dragonlite.cli.summary import summary
from dragonlite.cli.test import test
from dragonlite.cli.time import time
from dragonlite.cli.train import train
from dragonlite.cli.upgrade import upgrade

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Run a net": (train, test, predict, extract_features, run),
    "See what it does": (summary, draw, plot, time, device_query),
    "Data and files": (
        convert_imageset,
        convert_annoset,
        compute_image_mean,
        quantize,
        export,
        compile,
        upgrade,
    ),
}
for panel, commands in _PANELS.items():
    for command in commands:
        # Typer would turn Caffe's underscores into dashes.
        app.command(command.__name__, rich_help_panel=panel)(command)

#: A link to this program with the name of one of Caffe's tools stands in for that tool.
_CAFFE_TOOLS: dict[str, Callable[..., None]] = {
    "convert_imageset": convert_imageset,
    "convert_annoset": convert_annoset,
    "compute_image_mean": compute_image_mean,
    "extract_features": extract_features,
    "upgrade_net_proto_text": upgrade,
    "upgrade_net_proto_binary": upgrade,
    "upgrade_solver_proto_text": upgrade,
}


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
    tool = _CAFFE_TOOLS.get(Path(sys.argv[0]).stem)
    arguments = [tool.__name__, *sys.argv[1:]] if tool else sys.argv[1:]
    if starts_a_script(arguments):
        run(arguments[1:])
        return
    escape_what_cannot_be_encoded()
    with reporting_problems():
        app(for_typer(arguments), prog_name="dragonlite")
