"""SIGINT and SIGHUP during training."""

import signal
from types import SimpleNamespace

import pytest

from dragonlite.cli.signals import Effect, handling_signals

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs POSIX signals")


def wait_for(process, text):
    assert any(text in line for line in process.stderr), f"the log ended without {text!r}"


@pytest.mark.parametrize(
    ("flags", "to_snapshot", "to_stop"),
    [
        ([], "SIGHUP", "SIGINT"),
        (["-sigint_effect=snapshot", "--sighup_effect", "stop"], "SIGINT", "SIGHUP"),
    ],
)
def test_snapshot_and_then_stop(project, flags, to_snapshot, to_stop):
    project.write_solver(max_iter=10**9)
    process = project.start("train", "--solver=solver.prototxt", *flags)
    wait_for(process, "Iteration 10, lr")
    process.send_signal(getattr(signal, to_snapshot))
    wait_for(process, "Snapshotting solver state")
    wait_for(process, ", lr = ")
    assert len(project.snapshots()) == 2
    process.send_signal(getattr(signal, to_stop))
    wait_for(process, "Optimization stopped early.")
    assert project.finish(process).returncode == 0
    assert len(project.snapshots()) == 4


def test_a_second_interrupt_aborts():
    solver, before = SimpleNamespace(request=None), signal.getsignal(signal.SIGINT)
    with handling_signals(solver, Effect.STOP, Effect.SNAPSHOT):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGHUP)
        assert solver.request == "stop"
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is before


def test_none_has_no_effect():
    solver = SimpleNamespace(request=None)
    with handling_signals(solver, Effect.NONE, Effect.NONE):
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGHUP):
            signal.raise_signal(number)
    assert solver.request is None
