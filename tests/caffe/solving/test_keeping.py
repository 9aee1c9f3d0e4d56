"""Which snapshots are kept and found, and what a full disk or a NaN does to them."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from dragonlite.caffe.formats.weights import read_solverstate
from dragonlite.caffe.solving import snapshots
from dragonlite.errors import ArgumentError, FileError, NonFiniteError
from tests.support.nets import SGD, dense, inputs, layer, make_solver, weights

LINEAR = inputs(x=(1, 1)) + dense("x", "y", 1, outside="loss_weight: 1")
SCORED = LINEAR + layer(
    "Input", "", "score", "input_param { shape { dim: 1 } } include { phase: TEST }"
)
TESTED = f"{SGD} test_iter: 1 test_interval: 1 max_iter: 7"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch, reference):
    monkeypatch.chdir(tmp_path)


def solver_for(settings, net=LINEAR):
    return make_solver(Path(), net, settings)


def files():
    return sorted(name for name in os.listdir() if not name.endswith(".prototxt"))


def pairs(*labels):
    return sorted(f"solver_{x}.{kind}" for x in labels for kind in ("caffemodel", "solverstate"))


def scoring(*scores, **options):
    """A solver whose test at iteration i gives `scores[i]`."""
    solver = solver_for(f"{TESTED} snapshot: 1", SCORED)
    net = solver.test_nets[0]
    solver.progress.testing = lambda iteration, _: net.blobs["score"].data.fill(scores[iteration])
    solver.keep(**options)
    return solver


def test_only_the_last_snapshots_of_this_run_stay():
    others = ["solver_iter_99.solverstate", "solver_v2_iter_1.caffemodel", "solver_iter_1.txt"]
    for name in others:
        Path(name).touch()
    solver = solver_for(f"{SGD} snapshot: 3 max_iter: 13")
    solver.keep(last=2)
    solver.solve()
    assert files() == sorted(pairs("iter_12", "iter_13") + others)


@pytest.mark.parametrize(("goal", "iteration"), [("score", 2), ("min:score", 4), ("max:y", 0)])
def test_the_best_snapshot(goal, iteration):
    scoring(np.nan, 3, 5, 5, 1, 4, np.inf, 2, last=1, best=goal).solve()
    assert files() == pairs("best", "iter_7")
    assert read_solverstate("solver_best.solverstate").iteration == iteration


def test_a_loss_is_best_when_least():
    scoring(*range(8), best="y").solve()
    assert read_solverstate("solver_best.solverstate").iteration == 7


def test_patience_runs_out_at_the_same_test_after_resuming():
    scores = 1, 2, 1, 3, 2, 3, 1, 9
    scoring(*scores, best="score", patience=3).step(5)
    for _ in range(2):
        resumed = scoring(*scores, best="score", patience=3)
        resumed.resume()
        resumed.solve()
        assert resumed.iter == 6
        assert read_solverstate("solver_best.solverstate").iteration == 3


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"best": "scoer"}, "did you mean 'score'"),
        ({"patience": 2}, "no output to follow"),
        ({"last": 0}, "1 or more"),
    ],
)
def test_bad_settings(options, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        scoring(**options)


def test_with_no_snapshot_resuming_changes_nothing():
    solver = solver_for(SGD)
    assert (solver.resume(), solver.iter) == (None, 0)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("solverstate", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("solverstate", lambda path: path.write_bytes(b"")),
        ("caffemodel", lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?")),
        ("caffemodel", Path.unlink),
    ],
)
def test_resuming_passes_over_a_damaged_snapshot(kind, damage):
    solver_for(f"{SGD} snapshot: 5").step(10)
    damage(Path(f"solver_iter_10.{kind}"))
    with pytest.warns(UserWarning, match="passing over the snapshot solver_iter_10.solverstate"):
        assert solver_for(SGD).resume() == "solver_iter_5.solverstate"


def test_weights_that_were_edited_can_still_be_restored_by_name():
    solver = solver_for(f"{SGD} snapshot: 1")
    solver.step(1)
    solver.net.params["y"][0].data[...] = 7
    solver.net.save("solver_iter_1.caffemodel")
    resumed = solver_for(SGD)
    with pytest.warns(UserWarning, match="has changed since"):
        resumed.restore("solver_iter_1.solverstate")
    assert weights(resumed.net)[0] == 7


def test_each_file_is_synced_before_it_gets_its_name(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, files())))
    solver_for(SGD).snapshot()
    for name in pairs("iter_0"):
        assert [name in present for node, present in synced if node == os.stat(name).st_ino] == [0]
    node, present = synced[-1]
    assert node == os.stat(".").st_ino and set(present) >= set(pairs("iter_0"))


def test_what_a_killed_writer_left_is_removed():
    Path(".dragonlite-0123abcd-0123456789ab.tmp").touch()
    solver_for(SGD).snapshot()
    assert files() == pairs("iter_0")


@pytest.fixture
def fill_disk():
    """Gives a switch that makes writes fail beyond a file's first bytes, in the kernel."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda full: resource.setrlimit(
        resource.RLIMIT_FSIZE, (40, limits[1]) if full else limits
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_a_full_disk_leaves_the_snapshots_whole_and_the_solver_usable(fill_disk, kind):
    solver = solver_for(f"{SGD} snapshot: 2 snapshot_format: {kind}")
    solver.keep(last=1)
    solver.step(2)
    before = {name: Path(name).read_bytes() for name in files()}
    with pytest.raises(FileError, match="disk is not full"):
        try:
            fill_disk(True)
            solver.step(2)
        finally:
            fill_disk(False)
    assert {name: Path(name).read_bytes() for name in files()} == before
    solver.step(2)
    assert solver_for(SGD).resume().startswith("solver_iter_6.")


def test_a_disk_that_fills_between_the_two_files_leaves_the_old_best_whole(monkeypatch):
    solver = scoring(1, 2, best="score")
    solver.step(1)
    before = {name: Path(name).read_bytes() for name in files()}

    def sync(file):
        if Path("solver_best.caffemodel").read_bytes() != before["solver_best.caffemodel"]:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(FileError, match=r"solver_best\.solverstate"):
        solver.step(1)
    assert {name: Path(name).read_bytes() for name in files()} == before


def test_a_kill_between_the_two_files_of_the_best_is_mended_by_resuming():
    solver = scoring(1, 2, best="score")
    solver.step(1)
    old_state = Path("solver_best.solverstate").read_bytes()
    solver.step(1)
    best = Path("solver_best.caffemodel").read_bytes()
    # As the kill leaves them.
    Path("solver_best.solverstate").write_bytes(old_state)
    for name in pairs("iter_2"):
        os.remove(name)

    with pytest.warns(UserWarning, match="solver_best.caffemodel has changed"):
        scoring(1, 2).restore("solver_best.solverstate")
    resumed = scoring(1, 2, best="score")
    resumed.resume()
    resumed.step(1)
    mended = snapshots.read("solver_best.solverstate")
    assert (mended.paired, mended.state.iteration) == (True, 1)
    assert Path("solver_best.caffemodel").read_bytes() == best


@pytest.mark.parametrize("lasting", [False, True])
def test_solve_outlasts_a_full_disk_but_not_its_last_snapshot(monkeypatch, lasting):
    solver = solver_for(f"{SGD} snapshot: 2 max_iter: 6")

    def sync(file):
        if solver.iter == 4 or (lasting and solver.iter > 4):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.warns(UserWarning, match="goes on without a snapshot.*No space left"):
        if lasting:
            with pytest.raises(FileError, match="solver_iter_6"):
                solver.solve()
        else:
            solver.solve()
    assert files() == (pairs("iter_2") if lasting else pairs("iter_2", "iter_6"))


@pytest.mark.parametrize(("value", "culprit"), [(-1, "log_hidden"), (np.nan, "input")])
def test_a_nan_names_its_first_layer_and_spoils_nothing(backend, value, culprit):
    net = inputs(x=(2, 2)) + layer("Power", "x", "hidden") + layer("Log", "hidden", "hidden")
    net += layer("BatchNorm", "hidden", "hidden") + dense("hidden", "y", 1, "", "loss_weight: 1")
    solver = solver_for(f"{SGD} snapshot: 1 iter_size: 2", net)
    solver.net.blobs["x"].data[...] = [[1, 2], [3, 4]]
    solver.step(1)
    before = weights(solver.net)
    solver.net.blobs["x"].data[0, 0] = value
    with pytest.raises(NonFiniteError, match="at iteration 1") as caught, np.errstate(all="ignore"):
        solver.step(1)
    assert caught.value.origin.layer == culprit
    np.testing.assert_array_equal(weights(solver.net), before)  # the statistics too
    assert files() == pairs("iter_1")


def test_spoilt_weights_never_replace_a_good_snapshot():
    solver = solver_for(f"{SGD} snapshot: 1")
    solver.keep(last=1)
    solver.step(1)
    solver.add_callback(lambda: None, lambda: solver.net.params["y"][1].data.fill(np.nan))
    with pytest.raises(NonFiniteError, match=r"'y'.*parameter 1 .* no snapshot was written"):
        solver.step(1)
    assert files() == pairs("iter_1")
