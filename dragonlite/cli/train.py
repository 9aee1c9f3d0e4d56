"""`dragonlite train`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Annotated

import typer

from dragonlite.caffe import Net, Solver, glog
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.cli import flags, messages
from dragonlite.cli.bar import Bar
from dragonlite.cli.device import choose_device
from dragonlite.cli.signals import Effect, handling_signals
from dragonlite.errors import NetError

_FLOAT_BYTES = 4


def train(
    solver_file: Annotated[
        str, typer.Option("--solver", metavar="FILE", help="The solver's prototxt.")
    ],
    weights: flags.Weights = "",
    snapshot: Annotated[
        str, typer.Option(metavar="STATE", help="Resume from this .solverstate.")
    ] = "",
    gpu: flags.Gpu = "",
    level: flags.Level = None,
    stage: flags.Stages = "",
    sigint_effect: Annotated[
        Effect,
        typer.Option("--sigint_effect", help="What Ctrl-C does. After stop, a second one aborts."),
    ] = Effect.STOP,
    sighup_effect: Annotated[
        Effect, typer.Option("--sighup_effect", help="What SIGHUP does.")
    ] = Effect.SNAPSHOT,
) -> None:
    """Train or fine-tune a net: with a progress bar on a terminal, or else with Caffe's log."""
    if snapshot and weights:
        raise NetError(
            "--snapshot and --weights were both given",
            fix="give a snapshot to resume training, or weights to fine-tune",
        )
    settings = SolverSettings(solver_file)
    if snapshot or weights:
        settings.proto.weights[:] = flags.comma_list(weights)
    if level is not None:
        settings.proto.train_state.level = level
    settings.proto.train_state.stage.extend(flags.comma_list(stage))
    choose_device(gpu, settings)

    solver = Solver(settings)
    if snapshot:
        messages.note(f"Resuming from {snapshot}")
        solver.restore(snapshot)
    with handling_signals(solver, sigint_effect, sighup_effect), ExitStack() as display:
        if messages.on_terminal():
            solver.progress = display.enter_context(Bar(solver))
        else:
            for net in (solver.net, *solver.test_nets):
                glog.log(f"Memory required for data: {_data_bytes(net)}", "net.cpp")
        solver.solve()


def _data_bytes(net: Net) -> int:
    """Caffe's figure: every top counts, even one made in place. Fused passes need less."""
    return _FLOAT_BYTES * sum(top.count for layer in net._assembly.layers for top in layer.tops)
