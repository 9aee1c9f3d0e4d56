"""Whole training steps as CUDA graphs, and their errors, which the host learns of late."""

from unittest.mock import Mock

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.backends.cuda.staging import Ring
from dragonlite.caffe.solving.progress import Progress
from dragonlite.errors import BadIndexError, NonFiniteError
from dragonlite.runtime import step as step_module
from dragonlite.runtime.step import STEPS_AHEAD
from tests.support.nets import conv, dense, inputs, layer, make_solver, pool

pytestmark = pytest.mark.gpu

BATCH, STEPS = 4, 20
CONVNET = (
    layer(
        "MemoryData",
        "",
        "data label",
        f"memory_data_param {{ batch_size: {BATCH} channels: 2 height: 6 width: 6 }}",
    )
    + conv("data", "conv", 4, 3)
    + layer("BatchNorm", "conv", "conv")
    + layer("ReLU", "conv", "conv")
    + pool("conv", "pool")
    + layer("Dropout", "pool", "pool")
    + dense("pool", "score", 3)
    + layer("SoftmaxWithLoss", "score label", "loss")
)
# The rate changes at every step.
SETTINGS = 'base_lr: 0.05 momentum: 0.9 weight_decay: 0.01 lr_policy: "exp" gamma: 0.95'


class Losses(Progress):
    def __init__(self):
        self.seen = {}

    def stepped(self, iteration, loss):
        self.seen[iteration] = loss


def convnet_solver(folder, spoil=None, more=""):
    solver = make_solver(folder, CONVNET, f"{SETTINGS} {more}")
    rng = np.random.default_rng(0)
    images = rng.normal(size=(STEPS * BATCH, 2, 6, 6)).astype(np.float32)
    labels = rng.integers(3, size=STEPS * BATCH).astype(np.float32)
    if spoil:
        spoil(images, labels)
    solver.net.set_input_arrays(images, labels)
    solver.progress = Losses()
    return solver


def state_of(solver):
    blobs = [blob.data_storage for blobs in solver.net.params.values() for blob in blobs]
    return np.concatenate([x.read().ravel() for x in (*blobs, *solver._history())])


def lstm_step():
    dg.set_random_seed(1)
    x, labels = dg.Tensor(shape=(4, None, 3)), dg.Tensor(shape=(None,), dtype="int64")
    lstm = dg.nn.LSTM(3, 4)
    loss = dg.ops.softmax_cross_entropy(lstm(x)[0][-1], labels)
    weights, adam = list(lstm.parameters().values()), dg.updaters.Adam(0.01)
    for pair in zip(weights, dg.grad(loss, weights), strict=True):
        adam.append(pair)
    return dg.function([x, labels], loss, updater=adam), weights


def sequences(count):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(4, 2, 3)), rng.integers(4, size=2)) for _ in range(count)]


def train_convnet(folder, more=""):
    solver = convnet_solver(folder, more=more)
    solver.step(STEPS)
    assert list(solver.progress.seen) == list(range(1, STEPS + 1))
    return np.concatenate([list(solver.progress.seen.values()), state_of(solver)])


def train_accumulating(folder):
    return train_convnet(folder, "iter_size: 2 display: 7")


def train_lstm(folder):
    with dg.Workspace().as_default():
        step, weights = lstm_step()
        losses = [step(*batch) for batch in sequences(STEPS)]
        return np.concatenate([losses, *(w.get_value().ravel() for w in weights)])


@pytest.mark.parametrize("train", [train_convnet, train_accumulating, train_lstm])
def test_captured_uncaptured_and_cpu_training_agree(train, cuda, tmp_path):
    queue = cuda.gpu.queue
    dg.gpu.configure(deterministic=True, graphs=True)
    start = queue.graph_launches
    captured = train(tmp_path)
    launches = queue.graph_launches
    assert launches - start >= STEPS - 5
    dg.gpu.configure(graphs=False)
    np.testing.assert_array_equal(train(tmp_path), captured)
    assert queue.graph_launches == launches
    caffe.set_mode_cpu()
    with dg.device_scope("cpu"):
        np.testing.assert_allclose(captured, train(tmp_path), rtol=2e-3, atol=2e-5)


#: Calls that launch work outside a graph, make a graph, or allocate.
UNSTEADY = ("launch_kernel", "enqueue", "fill", "begin_capture", "allocate", "allocate_pinned")


def test_a_steady_step_is_one_launch_with_no_allocation_and_no_wait(
    cuda, calls, tmp_path, monkeypatch
):
    from simulated_gpu import cuda_api

    monkeypatch.setattr("simulated_gpu.streams.POLLS_BEFORE_PROGRESS", 10**9)
    solver = convnet_solver(tmp_path)
    solver.step(8)
    # The simulated GPU runs work only when the host waits, so its backlog shows every wait.
    stream, backlog, launch = cuda_api._get(cuda.gpu.stream.ptr), [], cuda.gpu.queue.flush
    ends = []

    def flush():
        before = calls["launch_graph"]
        launch()
        if calls["launch_graph"] > before:
            backlog.append(sum(end > stream.finished for end in ends))
            ends.append(stream.issued)

    monkeypatch.setattr(cuda.gpu.queue, "flush", flush)
    calls.clear()
    with cuda.gpu.cupy.cuda.using_allocator(lambda size: pytest.fail("it allocated")):
        solver.step(10)
    assert calls["launch_graph"] == 10
    assert not any(calls[name] for name in (*UNSTEADY, "synchronize_stream", "synchronize_device"))
    assert backlog == [min(step, STEPS_AHEAD) for step in range(10)]


def test_a_steady_scripted_step_is_one_launch_with_no_allocation(cuda, calls):
    step, _ = lstm_step()
    batches = sequences(12)
    for batch in batches[:8]:
        step(*batch)
    calls.clear()
    with cuda.gpu.cupy.cuda.using_allocator(lambda size: pytest.fail("it allocated")):
        for batch in batches[8:]:
            step(*batch)
    assert calls["launch_graph"] == 4
    assert not any(calls[name] for name in UNSTEADY)


def bad_label(images, labels):
    labels[9 * BATCH] = 7


def bad_image(images, labels):
    images[9 * BATCH, 0, 0, 0] = np.nan


@pytest.mark.parametrize(
    ("spoil", "kind", "words"),
    [
        (bad_label, BadIndexError, "label 7 is out of range"),
        (bad_image, NonFiniteError, "nan at iteration 9.*top 'data' is the first"),
    ],
)
@pytest.mark.parametrize("steps", [10, STEPS])
def test_a_solver_goes_back_to_the_step_that_failed(spoil, kind, words, steps, cuda, tmp_path):
    dg.gpu.configure(deterministic=True)
    sound = convnet_solver(tmp_path)
    sound.step(9)
    solver = convnet_solver(tmp_path, spoil)
    with pytest.raises(kind, match=words):
        solver.step(steps)
    assert (solver.iter, solver.progress.seen) == (9, sound.progress.seen)
    np.testing.assert_array_equal(state_of(solver), state_of(sound))
    solver.step(3)
    assert solver.iter == 12
    assert np.isfinite(state_of(solver)).all()


def test_more_state_than_one_launch_takes_is_put_back(cuda):
    x, sgd = dg.Tensor(shape=()), dg.updaters.SGD(1.0, momentum=0.5)
    weights = [dg.shared(np.full(n % 3 + 1, n, np.float32)) for n in range(40)]
    loss = dg.ops.concat(weights, 0).sum() * x
    for pair in zip(weights, dg.grad(loss, weights), strict=True):
        sgd.append(pair)
    step = dg.function([x], loss, updater=sgd)
    step(1)
    with pytest.raises(NonFiniteError):
        step(np.inf)
    step(1)
    assert [set(w.get_value()) for w in weights] == [{n - 2.5} for n in range(40)]


def test_a_function_undoes_a_bad_step(cuda):
    def train(interrupted):
        with dg.Workspace().as_default():
            step, weights = lstm_step()
            for number, (x, labels) in enumerate(sequences(7)):
                if interrupted and number == 5:
                    with pytest.raises(BadIndexError, match="label 4 is out of range"):
                        step(x, [0, 4])
                    with pytest.raises(NonFiniteError, match="the cost is nan"):
                        step(x * np.nan, labels)
                step(x, labels)
            return np.concatenate([w.get_value().ravel() for w in weights])

    np.testing.assert_array_equal(train(interrupted=True), train(interrupted=False))


def test_ctrl_c_as_a_capture_begins_leaves_the_stream_usable(cuda, monkeypatch):
    (step, _), batches = lstm_step(), sequences(8)
    begin = cuda.gpu.stream.begin_capture

    def interrupted():
        begin()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cuda.gpu.stream, "begin_capture", interrupted)
        [step(*batch) for batch in batches]
    assert np.isfinite(step(*batches[0]))


def test_ctrl_c_during_a_bad_step_does_not_fail_the_next(cuda, monkeypatch):
    (step, _), ((x, labels),) = lstm_step(), sequences(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dragonlite.runtime.guard.Report", Mock(side_effect=KeyboardInterrupt))
        step(x * np.nan, labels)
    assert np.isfinite(step(x, labels))


def test_an_abandoned_download_does_not_spoil_a_later_upload(cuda):
    gpu, sent = cuda.gpu, np.full(4096, 7, np.uint8)
    with gpu.current():
        gpu.release_unused(rings_too=True)
        nbytes = Ring(gpu, sent.size).nbytes
        zeros, target = gpu.allocate(nbytes), gpu.allocate(sent.size)
        gpu.fetch(zeros.pointer, nbytes)  # its pinned memory goes straight back to the pool
        Ring(gpu, sent.size).send(target.pointer, sent)
    found = np.empty_like(sent)
    target.download(found)
    np.testing.assert_array_equal(found, sent)


@pytest.mark.parametrize("size", [5, 1 << 20])
def test_batches_in_flight_keep_their_own_values(size, cuda):
    x, total = dg.Tensor(shape=(size,)), dg.shared(np.zeros(3, np.float32))
    add = dg.function([x], updates={total: total * 2 + x[-3:]})
    batch = np.empty(size, np.float32)
    for value in range(1, 8):
        batch[:] = value
        add(batch)
    assert total.get_value().tolist() == [sum(v << (7 - v) for v in range(1, 8))] * 3


def fed_solver(folder, settings=SETTINGS):
    """The convnet, on one batch that stays in its inputs."""
    net = inputs(data=(BATCH, 2, 6, 6), label=(BATCH,)) + CONVNET[CONVNET.index("layer", 1) :]
    solver = make_solver(folder, net, f"{settings} average_loss: 5")
    solver.net.blobs["data"].data[...] = np.random.default_rng(0).normal(size=(BATCH, 2, 6, 6))
    solver.net.blobs["label"].data[...] = [0, 1, 2, 1]
    return solver


@pytest.fixture
def repeats(cuda, monkeypatch):
    """Makes any step short enough to be repeated, and gives the calls that did so."""
    monkeypatch.setattr(step_module, "LONGEST_REPEATED_ON_GPU", 1e3)
    monkeypatch.setattr(step_module, "_SECONDS_A_CALL", 1e3)
    monkeypatch.setattr(cuda, "repeat", Mock(wraps=cuda.repeat))
    return cuda.repeat


@pytest.mark.parametrize("graphs", [True, False])
def test_repeated_steps_give_the_bits_of_single_ones(graphs, repeats, tmp_path):
    dg.gpu.configure(graphs=graphs)
    single = fed_solver(tmp_path)
    for _ in range(STEPS):
        single.step(1)
    solver = fed_solver(tmp_path)
    held = solver.net.params["score"][1].data
    solver.step(2)
    solver.step(STEPS - 2)
    assert [call.args[1] for call in repeats.call_args_list] == [STEPS - 4]
    np.testing.assert_array_equal(state_of(solver), state_of(single))
    np.testing.assert_array_equal(held, single.net.params["score"][1].data)
    assert solver._display.losses[-1] == single._display.losses[-1]


def test_a_run_that_diverges_among_repeated_steps_stops_where_it_would(repeats, tmp_path):
    def diverged(steps):
        solver = fed_solver(tmp_path, 'base_lr: 0.05 lr_policy: "exp" gamma: 30')
        with pytest.raises(NonFiniteError):
            list(map(solver.step, [steps] * (STEPS // steps)))
        return solver

    single, repeated = diverged(1), diverged(STEPS)
    assert repeats.called
    assert repeated.iter == single.iter > 3
    np.testing.assert_array_equal(state_of(repeated), state_of(single))
