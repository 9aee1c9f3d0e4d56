"""A training step is a transaction: after any exception, it has happened wholly or not at all."""

import itertools
import signal
import sys

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.caffe.data import write_lmdb
from dragonlite.errors import BadIndexError, NonFiniteError
from tests.support.interrupts import interrupted
from tests.support.nets import SGD, dense, inputs, layer, make_solver
from tests.support.python_layers import python

IMAGES = np.random.default_rng(0).integers(256, size=(4, 1, 2, 2), dtype=np.uint8)
LABELS = np.arange(4) % 3
BODY = (
    dense("data", "hidden", 4, "bias_term: false")
    + layer("BatchNorm", "hidden", "hidden")
    + layer("Dropout", "hidden", "hidden")
)
HEAD = dense("hidden", "scores", 3) + layer("SoftmaxWithLoss", "scores label", "loss")
FED = inputs(data=(4, 4), label=(4,))

# An interrupt may fall in a finalizer, where Python can only report it.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class SolverRun:
    """Every batch is the whole database, so reading ahead changes nothing."""

    def __init__(self, folder, text=BODY + HEAD, more=""):
        if not (folder / "lmdb").exists():
            write_lmdb(folder / "lmdb", IMAGES, LABELS)
        source = f'source: "{(folder / "lmdb").as_posix()}" backend: LMDB batch_size: 4'
        data = f"data_param {{ {source} }} transform_param {{ scale: 0.01 }}"
        text = layer("Data", "", "data label", data) + text
        self.solver = make_solver(folder, text, f"{SGD} {more}")

    def step(self):
        self.solver.step(1)

    def state(self):
        return state_of(self.solver)


def state_of(solver):
    blobs = [blob.data_storage for blobs in solver.net.params.values() for blob in blobs]
    arrays = [storage.read().ravel() for storage in (*blobs, *solver._history())]
    return [solver.iter, *np.concatenate(arrays).tolist()]


class FunctionRun:
    def __init__(self, folder=None):
        dg.set_random_seed(1)
        x, labels = dg.Tensor(shape=(None, 4)), dg.Tensor(shape=(None,), dtype="int64")
        self.model = dg.nn.Sequential(dg.nn.BatchNorm(4), dg.ops.dropout, dg.nn.Dense(4, 3))
        loss = dg.ops.softmax_cross_entropy(self.model(x), labels)
        self.weights, self.adam = list(self.model.parameters().values()), dg.updaters.Adam(0.01)
        for pair in zip(self.weights, dg.grad(loss, self.weights), strict=True):
            self.adam.append(pair)
        self.function = dg.function([x, labels], loss, updater=self.adam)

    def step(self, labels=LABELS):
        self.function(IMAGES.reshape(4, 4) / 100, labels)

    def state(self):
        arrays = [x.get_value() for x in self.model.state().values()]
        arrays += [storage.read() for x in self.weights for storage in self.adam.history(x)]
        return [self.adam.iteration, *np.concatenate([x.ravel() for x in arrays]).tolist()]


def assert_every_interrupt_leaves_it_whole(run, twin, every=1):
    """`twin` is never interrupted, and takes a step whenever `run` has."""
    for _ in range(3):
        run.step()
        twin.step()
    outcomes = set()
    line = 0
    while every:
        before = run.state()
        if not interrupted(run.step, line):
            # A step counts as taken only near its end, so go through that more finely.
            twin.step()
            line, every = line - every + 1, every // 8
            continue
        outcomes.add(taken := run.state() != before)
        if taken:
            twin.step()
        assert run.state() == twin.state(), f"after an interrupt at line {line}"
        run.step()
        twin.step()
        assert run.state() == twin.state(), f"in the step after an interrupt at line {line}"
        line += every
    assert outcomes == {False, True}


@pytest.mark.parametrize("kind", [SolverRun, FunctionRun])
def test_ctrl_c_at_each_line_of_a_step(kind, tmp_path):
    assert_every_interrupt_leaves_it_whole(kind(tmp_path), kind(tmp_path))


@pytest.mark.parametrize("device", ["reference", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [SolverRun, FunctionRun])
def test_ctrl_c_on_other_devices(kind, device, tmp_path):
    with dg.device_scope(device):
        assert_every_interrupt_leaves_it_whole(kind(tmp_path), kind(tmp_path), every=101)


@pytest.mark.usefixtures("python_layers")
def test_ctrl_c_with_a_python_layer_a_held_view_and_several_passes(tmp_path):
    text = BODY + python("Relay", "hidden", "relayed") + HEAD.replace("hidden", "relayed")
    run, twin = (SolverRun(tmp_path, text, "iter_size: 2") for _ in range(2))
    view = run.solver.net.params["scores"][0].data
    assert_every_interrupt_leaves_it_whole(run, twin, every=7)
    np.testing.assert_array_equal(view, twin.solver.net.params["scores"][0].data)


@pytest.mark.parametrize("kind", [SolverRun, FunctionRun])
def test_ctrl_c_in_the_first_step(kind, tmp_path):
    twin = kind(tmp_path)
    states = [twin.state(), twin.step() or twin.state()]
    for line in (3**power for power in itertools.count()):
        run = kind(tmp_path)
        if not interrupted(run.step, line):
            break
        assert run.state() in states
        if run.state() == states[0]:
            run.step()
        assert run.state() == states[1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_a_real_signal_whose_handler_raises(tmp_path):
    def ring(number, frame):
        raise TimeoutError

    run, twin = SolverRun(tmp_path), SolverRun(tmp_path)
    run.step()
    previous = signal.signal(signal.SIGALRM, ring)
    try:
        for seconds in np.random.default_rng(0).uniform(1e-4, 1e-3, 200):
            with pytest.raises(TimeoutError):
                # It rings again, since Python drops what is raised inside a finalizer.
                signal.setitimer(signal.ITIMER_REAL, seconds, 2)
                run.solver.step(10**8)
            signal.setitimer(signal.ITIMER_REAL, 0)
            twin.solver.step(run.solver.iter - twin.solver.iter)
            assert run.state() == twin.state()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("layer_mode", [False, True])
@pytest.mark.parametrize(
    ("blob", "value", "error"), [("label", 7, BadIndexError), ("data", np.nan, NonFiniteError)]
)
def test_a_bad_batch_changes_nothing(blob, value, error, layer_mode, tmp_path, backend):
    solver, twin = (make_solver(tmp_path, FED + BODY + HEAD) for _ in range(2))
    for each in (solver, twin):
        if layer_mode:
            each.net.before_forward(lambda index: None)
        each.step(2)
    good = solver.net.blobs[blob].data.copy()
    solver.net.blobs[blob].data[0] = value
    with pytest.raises(error):
        solver.step(1)
    assert state_of(solver) == state_of(twin)
    solver.net.blobs[blob].data[...] = good
    for each in (solver, twin):
        each.step(1)
    assert state_of(solver) == state_of(twin)  # so the random counter went back too


def test_a_bad_label_in_a_later_pass_undoes_the_earlier_ones(tmp_path, backend):
    source = "memory_data_param { batch_size: 2 channels: 1 height: 2 width: 2 }"
    text = layer("MemoryData", "", "data label", source) + BODY + HEAD
    solver = make_solver(tmp_path, text, f"{SGD} iter_size: 2")
    solver.net.set_input_arrays(np.float32(IMAGES), np.float32([0, 1, 2, 9]))
    before = state_of(solver)
    with pytest.raises(BadIndexError, match="label 9"):
        solver.step(1)
    assert state_of(solver) == before


def test_a_failing_callback_undoes_the_step(tmp_path, backend):
    solver = make_solver(tmp_path, FED + BODY + HEAD)
    before = state_of(solver)
    solver.add_callback(lambda: None, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        solver.step(1)
    assert state_of(solver) == before


def test_a_bad_label_in_a_plain_pass_leaves_the_statistics(tmp_path, backend):
    solver = make_solver(tmp_path, FED + BODY + HEAD)
    before = state_of(solver)
    solver.net.blobs["label"].data[0] = 3
    with pytest.raises(BadIndexError):
        solver.net.forward()
    assert state_of(solver) == before


def test_a_function_changes_nothing_on_a_bad_label(backend):
    run = FunctionRun()
    run.step()
    before = run.state()
    with pytest.raises(BadIndexError):
        run.step([0, 1, 2, 3])
    assert run.state() == before
