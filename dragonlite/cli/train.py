"""`dragonlite train`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Annotated

import typer

from dragonlite.base.terminal import on_terminal
from dragonlite.caffe import Net, Solver
from dragonlite.caffe.compat import glog
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.solving.settings import SolverSettings
from dragonlite.cli import flags, messages
from dragonlite.cli.device import choose_device
from dragonlite.cli.job import as_one_job
from dragonlite.cli.signals import Effect, handling_signals
from dragonlite.errors import NetError
from dragonlite.graph.scopes import chooses_to_recompute, recompute_scope
from dragonlite.train.tensorboard import TensorBoard

_FLOAT_BYTES = 4


def train(
    solver_file: Annotated[
        str, typer.Option("--solver", metavar="FILE", help="The solver's prototxt.")
    ],
    weights: flags.Weights = "",
    snapshot: Annotated[
        str, typer.Option(metavar="STATE", help="Resume from this .solverstate.")
    ] = "",
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the newest whole snapshot, if any.")
    ] = False,
    keep_last: Annotated[
        int | None,
        typer.Option("--keep_last", metavar="N", min=1, help="Keep only the last N snapshots."),
    ] = None,
    keep_best: Annotated[
        str,
        typer.Option(
            "--keep_best", metavar="OUTPUT", help="Keep a snapshot of this test output's best."
        ),
    ] = "",
    patience: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Stop after N tests with no new best."),
    ] = None,
    tensorboard: Annotated[
        str, typer.Option(metavar="DIR", help="Also log to this folder, for TensorBoard.")
    ] = "",
    gpu: Annotated[
        str, typer.Option(metavar="A,B|all", help="Train on these GPUs, with a process for each.")
    ] = "",
    precision: flags.Precision = "",
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Save memory by computing activations twice.")
    ] = False,
    level: flags.Level = None,
    stage: flags.Stages = "",
    fork: flags.Fork = "",
    sigint_effect: Annotated[
        Effect,
        typer.Option("--sigint_effect", help="What Ctrl-C does. After stop, a second one aborts."),
    ] = Effect.STOP,
    sighup_effect: Annotated[
        Effect, typer.Option("--sighup_effect", help="What SIGHUP does.")
    ] = Effect.SNAPSHOT,
) -> None:
    """Train or fine-tune a net: with a progress bar on a terminal, or else with Caffe's log."""
    lean = recompute_scope(recompute or chooses_to_recompute())
    with as_one_job(), flags.building_with(precision, fork), lean:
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

        solver = Solver(settings, parallel=True)
        solver.keep(keep_last, keep_best, patience)
        _restore(solver, snapshot, resume)
        with handling_signals(solver, sigint_effect, sighup_effect), ExitStack() as display:
            if on_terminal() and solver.ranks.size == 1:
                from dragonlite.cli.bar import Bar  # it imports rich

                solver.progress = display.enter_context(Bar(solver))
            else:
                for net in (solver.net, *solver.test_nets):
                    glog.log(f"Memory required for data: {_data_bytes(net)}", "net.cpp")
            if tensorboard and not solver.ranks.rank:
                display.enter_context(TensorBoard(tensorboard)).follow(solver)
            solver.solve()


def _restore(solver: Solver, snapshot: str, resume: bool) -> None:
    """Restore the solver from `snapshot`; with `resume`, from its own latest if it has one."""
    if solver.ranks.size > 1:
        messages.note(f"Training on {solver.ranks.size} ranks")
    if found := resume and solver.resume():
        messages.note(f"Resuming from {found}")
    elif snapshot:
        messages.note(f"Resuming from {snapshot}")
        if not solver.ranks.rank:  # the others need not see the file
            solver.restore(snapshot)
    elif resume:
        messages.note("There is no snapshot to resume from, so training starts afresh")


def _data_bytes(net: Net) -> int:
    """Caffe's "Memory required for data", which counts every top, even one made in place."""
    return _FLOAT_BYTES * sum(top.count for layer in engine_of(net).layers for top in layer.tops)
