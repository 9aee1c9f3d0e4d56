"""`dragonlite train` on a terminal."""

import os
import re
import signal

import pytest

pty = pytest.importorskip("pty")

ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


def start(project, *flags, **variables):
    """The process, and the end of its terminal that a person would read."""
    screen, terminal = pty.openpty()
    process = project.start(
        "train", "--solver=solver.prototxt", *flags, stderr=terminal, **variables
    )
    os.close(terminal)
    return process, open(screen, "rb", buffering=0)


def read(screen, until=None):
    written = b""
    while until is None or until.encode() not in written:
        try:
            chunk = screen.read(4096)
        except OSError:  # Linux's way to say that the other end has closed
            break
        if not chunk:
            break
        written += chunk
    return written.decode(errors="replace")


def train(project, *flags, status=0, **variables):
    """Every line that was ever on the screen."""
    process, screen = start(project, *flags, **variables)
    with screen:
        written = read(screen)
    assert project.finish(process).returncode == status, written
    assert written.count(HIDE_CURSOR) == written.count(SHOW_CURSOR)
    return [line.rstrip() for line in re.split(r"[\r\n]+", ESCAPE.sub("", written)) if line]


def test_the_bar_shows_loss_accuracy_and_speed(project):
    project.write_solver(solver_mode="GPU")
    lines = train(project)
    assert re.fullmatch(r"warning: no GPU is available.*running on the CPU", lines[0])
    assert any(re.fullmatch(r"Iteration 20, test: loss \S+, right 1", line) for line in lines)
    bar = r"\S+ +20/20 loss [\d.]+  accuracy 100\.0%  [\d,]+ images/s \d\d:\d\d"
    assert re.fullmatch(bar, lines[-1])
    assert len(lines[-1]) <= 80
    assert not any(".cpp:" in line for line in lines)


def test_with_no_test_net_the_accuracy_is_the_training_nets(project):
    project.write_solver(test_iter=None, test_interval=None)
    assert "accuracy" not in train(project)[-1]
    assert "accuracy 100.0%" in train(project, "--stage=a,b", "--level=2")[-1]


def test_a_resumed_bar_starts_where_the_snapshot_ended(project):
    project.train()
    project.write_solver(max_iter=30)
    counts = re.findall(
        r"(\d+)/30", "\n".join(train(project, "-snapshot=tiny_iter_20.solverstate"))
    )
    assert (counts[0], counts[-1]) == ("20", "30")


def test_an_error_comes_below_the_bar(project):
    project.write_solver(base_lr="inf")
    problem, fix = train(project, status=1)[-2:]
    assert problem.startswith("NonFiniteError: net.prototxt:6: layer 'ip'")
    assert fix.startswith("  fix: ")


def test_a_terminal_that_cannot_redraw_gets_the_log(project):
    assert train(project, TERM="dumb")[-1].endswith("] Optimization Done.")


def test_training_outlives_its_terminal(project):
    project.write_solver(max_iter=10**9)
    process, screen = start(project, "--sighup_effect=stop")
    with screen:
        assert "images/s" in read(screen, until="images/s")
    process.send_signal(signal.SIGHUP)
    assert project.finish(process).returncode == 0
    assert len(project.snapshots()) == 2
