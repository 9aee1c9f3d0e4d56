"""`dragonlite train` with its output piped: the log, the flags and the errors."""

import re

import pytest

import dragonlite
from dragonlite.cli.flags import comma_list

PREFIX = re.compile(r"[IW]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.cpp:\d+\] ")
TRAIN = "train --solver solver.prototxt"
NUMBER = r"[\d.e+-]+"


def messages(log):
    assert all(PREFIX.match(line) for line in log.splitlines()), log
    return [PREFIX.sub("", line) for line in log.splitlines()]


def first_loss(log):
    return float(re.search(rf"iters\), loss = ({NUMBER})", log)[1])


def test_the_log_is_caffes(project):
    project.write_solver(max_iter=10)
    test = [
        "    Test net output #0: loss = ? (* 1 = ? loss)",
        "    Test net output #1: right = ?",
    ]
    expected = [
        "Use CPU.",
        "Memory required for data: 356",
        "Memory required for data: 552",
        "Solving Tiny",
        "Learning Rate Policy: fixed",
        "Iteration 0, Testing net (#0)",
        *test,
        "Iteration 0 (? iter/s, ?s/10 iters), loss = ?",
        "    Train net output #0: loss = ? (* 1 = ? loss)",
        "Iteration 0, lr = 0.1",
        "Snapshotting to binary proto file tiny_iter_10.caffemodel",
        "Snapshotting solver state to binary proto file tiny_iter_10.solverstate",
        "Iteration 10, loss = ?",
        "Iteration 10, Testing net (#0)",
        *test,
        "Optimization Done.",
    ]
    # FORCE_COLOR is common in CI, where the log must stay a log.
    for line, pattern in zip(messages(project.train(FORCE_COLOR="1")), expected, strict=True):
        assert re.fullmatch(re.escape(pattern).replace(r"\?", NUMBER), line)
    assert project.snapshots() == ["tiny_iter_10.caffemodel", "tiny_iter_10.solverstate"]


def test_a_resumed_run_ends_on_the_same_weights(project, command):
    project.write_solver(snapshot=10)
    command(TRAIN)
    weights = project.folder / "tiny_iter_20.caffemodel"
    unbroken = weights.read_bytes()
    weights.unlink()

    project.write_solver(weights='"ignored.caffemodel"')
    log = command(f"{TRAIN} -snapshot=tiny_iter_10.solverstate")
    assert "Resuming from tiny_iter_10.solverstate" in log
    assert "Iteration 0" not in log
    assert weights.read_bytes() == unbroken


def test_the_last_of_the_weights_wins(project, command):
    project.write_solver(snapshot=1)
    log = command(TRAIN)
    final = float(re.search(rf"Iteration 20, loss = ({NUMBER})", log)[1])
    project.write_solver(weights='"ignored.caffemodel"')
    tuned = command(f"{TRAIN} -weights tiny_iter_1.caffemodel,tiny_iter_20.caffemodel")
    assert first_loss(tuned) == pytest.approx(final, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "state", "included"),
    [
        (["--stage", "a,b", "-level=2"], None, True),
        (["--stage", "a", "-level=2"], None, False),
        (["--stage", "b"], '{ stage: "a" level: 2 }', True),
        (["--stage", "b", "--level", "-1"], '{ stage: "a" level: 2 }', False),
    ],
)
def test_level_and_stages_choose_the_layers(project, command, flags, state, included):
    project.write_solver(train_state=state, max_iter=1)
    assert ("Train net output #1: right" in command(" ".join([TRAIN, *flags]))) == included


def test_a_comma_list_has_no_empty_items():
    assert comma_list("") == []
    assert comma_list("a, b,") == ["a", "b"]


def test_version(project):
    result = project.run("-version")
    assert (result.returncode, result.stdout) == (
        0,
        f"dragonlite version {dragonlite.__version__}\n",
    )


def test_a_bad_net_is_reported_with_its_line_and_remedy(project, command):
    net = project.folder / "net.prototxt"
    net.write_text(net.read_text().replace('bottom: "data"', 'bottom: "[data]"'))
    problem, fix = command(TRAIN, 1).splitlines()[-2:]
    assert problem.startswith("NetError: net.prototxt:7: layer 'ip' (InnerProduct): ")
    assert "'[data]'" in problem
    assert fix == "  fix: did you mean 'data'?"


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        (["--solver", "solve.prototxt"], 1, "did you mean 'solver.prototxt'?"),
        (["--weights", "absent.caffemodel"], 1, "MissingFileError: "),
        (["--snapshot", "absent.solverstate"], 1, "MissingFileError: "),
        (["--weights", "a", "--snapshot", "b"], 1, "--snapshot and --weights were both given"),
        (["--sigint_effect", "explode"], 2, "explode"),
        (["--level", "9999999999"], 2, "9999999999"),
        (["-solvr", "a"], 2, "solvr"),
    ],
)
def test_bad_flags(project, command, flags, status, complaint):
    assert complaint in command(" ".join([TRAIN, *flags]), status)
    assert project.snapshots() == []
