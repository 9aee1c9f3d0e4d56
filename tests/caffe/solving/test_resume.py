"""A run that is stopped and resumed is the same as one that was not."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.data.writing import new_database
from dragonlite.caffe.formats.weights import read_solverstate, write_solverstate
from dragonlite.caffe.solving.progress import Progress
from dragonlite.errors import FormatError
from dragonlite.proto import resume_pb2
from tests.support.nets import FILLERS, SGD, dense, layer, weights
from tests.support.runs import SOURCES, classifier

pytestmark = pytest.mark.usefixtures("reference")

SAMPLES = Path(__file__).with_name("samples")
SETTINGS = f"{SGD} display: 1 average_loss: 4 test_iter: 2 test_interval: 3 iter_size: 2"
MEMORY = "memory_data_param { batch_size: 4 channels: 3 height: 4 width: 4 }"
NET = layer("Data", "", "data label", SOURCES["Data"]) + classifier("BatchNorm", "Dropout")


class Record(Progress):
    def __init__(self):
        self.seen = []

    def displayed(self, iteration, timing, loss, outputs, rate):
        self.seen.append((iteration, loss))

    def tested(self, iteration, net, outputs):
        self.seen.append((iteration, outputs))


def new_solver(net, settings=SETTINGS, seed=None):
    """With no seed, only a snapshot can make two solvers agree."""
    Path("net.prototxt").write_text(net)
    seeded = "" if seed is None else f"random_seed: {seed}"
    Path("run.prototxt").write_text(f'net: "net.prototxt" {seeded} {settings}')
    solver = caffe.get_solver("run.prototxt")
    solver.progress = Record()
    return solver


def assert_resumes_exactly(net, settings=SETTINGS, prepare=lambda solver: None):
    straight = new_solver(net, f"{settings} snapshot: 5")
    prepare(straight)
    straight.step(9)
    resumed = new_solver(net, settings)
    assert resumed.resume().startswith("run_iter_5.solverstate")
    prepare(resumed)
    resumed.step(4)
    assert weights(resumed.net).tobytes() == weights(straight.net).tobytes()
    assert resumed.progress.seen == [x for x in straight.progress.seen if x[0] >= 5]


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source(folder, kind):
    source = layer(kind, "", "data label", SOURCES[kind])
    assert_resumes_exactly(source + classifier("BatchNorm", "Dropout"))


def test_leveldb(folder):
    pytest.importorskip("plyvel")
    pixels = np.random.default_rng(0).integers(256, size=(23, 3, 6, 6), dtype=np.uint8)
    data = [caffe.io.array_to_datum(x, i % 3).SerializeToString() for i, x in enumerate(pixels)]
    with new_database("level", "leveldb") as put:
        for index, datum in enumerate(data):
            put(b"%02d" % index, datum)
    assert_resumes_exactly(NET.replace('"lmdb" backend: LMDB', '"level"'))


def test_memory_data(folder, rng):
    arrays = rng.random((28, 3, 4, 4), np.float32), np.arange(28, dtype=np.float32) % 3

    def prepare(solver):
        for net in (solver.net, *solver.test_nets):
            net.set_input_arrays(*arrays)

    net = layer("MemoryData", "", "data label", MEMORY) + classifier()
    assert_resumes_exactly(net, prepare=prepare)


def test_hdf5_snapshots(folder):
    assert_resumes_exactly(NET, f"{SETTINGS} snapshot_format: HDF5")


def test_carried_recurrent_state(folder):
    shapes = "shape { dim: [2, 3, 4] } shape { dim: [2, 3] }"
    fillers = 'data_filler { type: "gaussian" } data_filler { value: 1 }'
    net = layer("DummyData", "", "x cont", f"dummy_data_param {{ {shapes} {fillers} }}")
    net += layer("LSTM", "x cont", "h", f"recurrent_param {{ num_output: 3 {FILLERS} }}")
    assert_resumes_exactly(net + dense("h", "y", 1, outside="loss_weight: 1"))


def test_the_same_seed_gives_the_same_run(folder):
    def run(seed):
        solver = new_solver(NET, seed=seed)
        solver.step(4)
        return weights(solver.net).tobytes(), solver.progress.seen

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("moment", ["during", "after"])
def test_a_stop_at_a_test_leaves_that_test_to_the_resumed_run(folder, moment):
    settings = f"{SETTINGS} max_iter: 7"
    straight, stopped = new_solver(NET, settings, 1), new_solver(NET, settings, 1)

    def stop(*_):
        if stopped.iter == 3:
            stopped.request = "stop"

    if moment == "during":
        stopped.test_nets[0].after_forward(stop)
    else:
        stopped.progress.tested = stop
    stopped.solve()
    resumed = new_solver(NET, settings)
    assert resumed.resume() == "run_iter_3.solverstate"
    resumed.solve()
    straight.solve()
    assert resumed.progress.seen == [x for x in straight.progress.seen if x[0] >= 3]


def test_the_place_in_the_data_outlasts_a_change_of_batch_size(folder):
    net = NET.replace("rand_skip: 30", "")
    solver = new_solver(net, SGD)
    solver.step(4)
    solver.snapshot()
    resumed = new_solver(net.replace("batch_size: 4", "batch_size: 2"), SGD)
    resumed.resume()
    resumed.step(1)
    assert resumed.net.blobs["label"].data.tolist() == [16 % 3, 17 % 3]


def with_run_state(content):
    solver = new_solver(NET)
    solver.step(2)
    solver.snapshot()
    state = read_solverstate("run_iter_2.solverstate")
    state.run_state = content
    write_solverstate("run_iter_2.solverstate", state)
    return solver


def test_a_state_with_only_caffes_fields_restores(folder):
    solver, resumed = with_run_state(b""), new_solver(NET)
    assert resumed.resume() == "run_iter_2.solverstate"
    assert resumed.iter == 2
    np.testing.assert_array_equal(weights(resumed.net), weights(solver.net))


def test_a_later_version_is_refused_and_not_passed_over(folder):
    solver = with_run_state(resume_pb2.RunState(version=2).SerializeToString())
    with pytest.raises(FormatError, match=r"run_iter_2.solverstate: .* version 2"):
        solver.resume()


@pytest.mark.parametrize("cut", [True, False])
def test_a_corrupt_run_state(folder, cut):
    carried = [{"shape": [2, 2], "values": bytes(12)}]
    run = resume_pb2.RunState(version=1, ranks=[{"layers": [{"carried": carried}]}])
    solver = with_run_state(run.SerializeToString()[: -3 if cut else None])
    with pytest.raises(dg.Error, match=r"run_iter_2.solverstate: its run state is corrupt"):
        solver.restore("run_iter_2.solverstate")


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_the_stored_samples_of_version_1(folder, suffix):
    """The weights that the run which wrote them had reached four steps later."""
    shutil.copytree(SAMPLES, folder, dirs_exist_ok=True)
    solver = new_solver(NET)
    solver.restore(f"version_1_iter_5.solverstate{suffix}")
    solver.step(4)
    np.testing.assert_allclose(weights(solver.net), np.load("version_1_iter_9.npy"), atol=1e-4)
