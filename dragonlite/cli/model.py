"""The net that a subcommand runs, from its flags."""

from __future__ import annotations

from typing import Annotated

import typer

from dragonlite.caffe import Net
from dragonlite.cli.flags import building_with, comma_list

Model = Annotated[str, typer.Option(metavar="FILE", help="The net's prototxt.")]
Iterations = Annotated[int, typer.Option(metavar="N", min=1, help="How many batches to run.")]


def load_net(
    model: str,
    phase: int,
    weights: str,
    level: int | None,
    stage: str,
    precision: str = "",
    fork: str = "",
) -> Net:
    with building_with(precision, fork):
        net = Net(model, phase, level or 0, comma_list(stage))
    for path in comma_list(weights):
        net.copy_from(path)
    return net
