"""`step(n)` in one native call gives the bits of n single steps, and fails where they would."""

import itertools
import signal

import numpy as np
import pytest

from dragonlite.errors import BadIndexError, NonFiniteError
from dragonlite.runtime import step
from dragonlite.runtime.devices import CPU, backend_for
from tests.support.interrupts import interrupted
from tests.support.nets import SGD, dense, inputs, layer, make_solver, weights

BODY = inputs(data=(6, 5), label=(6,)) + dense("data", "a", 7) + layer("BatchNorm", "a", "a")
BODY += layer("Dropout", "a", "a") + dense("a", "b", 3)
NET = BODY + layer("SoftmaxWithLoss", "b label", "loss")
RATE = "base_lr: 0.02 weight_decay: 0.01"


@pytest.fixture(autouse=True)
def _on_any_machine(monkeypatch):
    monkeypatch.setattr(step, "_SECONDS_A_CALL", 1e4)


def state(solver):
    history = [storage.read().tobytes() for storage in solver._history()]
    return solver.iter, solver._rates.current_step, weights(solver.net).tobytes(), history


def singly(solver, count):
    for _ in range(count):
        solver.step(1)


@pytest.mark.parametrize(
    "settings",
    [
        SGD,
        f'{RATE} type: "Adam" momentum: 0.9 lr_policy: "inv" gamma: 0.1 power: 0.7',
        f'{RATE} lr_policy: "multistep" gamma: 0.5 stepvalue: [20, 21, 45] clip_gradients: 0.1',
        f'{RATE} type: "AdaDelta" momentum: 0.9 lr_policy: "step" gamma: 0.5 stepsize: 25',
        f'{RATE} lr_policy: "poly" power: 2 max_iter: 70 display: 30 average_loss: 12',
    ],
)
def test_the_bits_of_single_steps(tmp_path, settings):
    solver, twin = (make_solver(tmp_path, NET, settings) for _ in range(2))
    view, before = solver.net.params["a"][0].data, backend_for(CPU).runs
    solver.step(60)
    assert backend_for(CPU).runs - before < 40
    losses = [twin.step(1) or float(twin.net.blobs["loss"].data) for _ in range(60)]
    assert state(solver) == state(twin)
    assert list(solver._display.losses) == losses[-solver.param.average_loss :]
    np.testing.assert_array_equal(view, twin.net.params["a"][0].data)
    np.testing.assert_array_equal(solver.net.blobs["a"].diff, twin.net.blobs["a"].diff)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (NET, f"{SGD} iter_size: 2"),
        (BODY + layer("Power", "b", "b", "loss_weight: 0.01 power_param { power: 2 }"), SGD),
        (inputs(data=(6, 5)) + dense("data", "a", 1, outside="loss_weight: 1"), SGD),
    ],
    ids=["several passes", "a loss in place", "one layer"],
)
def test_steps_that_need_python_get_it(tmp_path, text, settings):
    solver, twin = (make_solver(tmp_path, text, settings) for _ in range(2))
    solver.step(30)
    singly(twin, 30)
    assert state(solver) == state(twin)


def test_snapshots_fall_where_they_are_due(tmp_path):
    prefix = (tmp_path / "s").as_posix()
    make_solver(tmp_path, NET, f'{SGD} snapshot: 25 snapshot_prefix: "{prefix}"').step(80)
    assert sorted(x.name for x in tmp_path.glob("*.caffemodel")) == [
        f"s_iter_{n}.caffemodel" for n in (25, 50, 75)
    ]


def test_divergence_is_raised_at_its_own_step(tmp_path):
    text = inputs(data=(6, 5), label=(6, 1)) + dense("data", "a", 1)
    text += layer("EuclideanLoss", "a label", "loss")
    solver, twin = (make_solver(tmp_path, text, 'base_lr: 3 lr_policy: "fixed"') for _ in range(2))
    for run in (lambda: solver.step(500), lambda: singly(twin, 500)):
        with pytest.raises(NonFiniteError):
            run()
    assert solver.iter > 10
    assert state(solver) == state(twin)


def test_a_label_that_goes_bad_within_the_call(tmp_path):
    text = NET.replace(
        'layer { name: "loss"',
        layer("Power", "label", "label", "power_param { shift: 0.1 }") + 'layer { name: "loss"',
    )
    solver, twin = (make_solver(tmp_path, text) for _ in range(2))
    for each, run in ((solver, lambda: solver.step(99)), (twin, lambda: singly(twin, 99))):
        each.net.blobs["label"].data[...] = 0
        with pytest.raises(BadIndexError):
            run()
    assert solver.iter > 10
    assert state(solver) == state(twin)


def test_ctrl_c_anywhere_leaves_whole_steps(tmp_path):
    solver, twin = (make_solver(tmp_path, NET) for _ in range(2))
    solver.step(12)
    for line in itertools.count(0, 23):
        stopped = interrupted(lambda: solver.step(12), line)
        singly(twin, solver.iter - twin.iter)
        assert state(solver) == state(twin), f"after an interrupt at line {line}"
        if not stopped:
            break


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_a_signal_gets_through(tmp_path, monkeypatch):
    monkeypatch.undo()
    solver = make_solver(tmp_path, NET)
    solver.step(2)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            solver.step(10**12)
    finally:
        signal.signal(signal.SIGALRM, before)
