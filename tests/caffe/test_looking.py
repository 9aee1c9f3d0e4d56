"""Any blob can be looked at or edited, and only what is looked at costs anything."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.kernels.trace import statistics
from tests.support.graphs import assert_close
from tests.support.nets import (
    LENET,
    SGD,
    conv,
    dense,
    feed,
    in_layer_mode,
    inputs,
    layer,
    make_net,
    make_solver,
    pool,
    programs_in_a_step,
)
from tests.support.python_layers import python

pytestmark = pytest.mark.usefixtures("python_layers")

_GLOBAL = "pool: AVE global_pooling: true"
# It has state, random draws, layers in place, a split and a branch with no gradient.
BRANCHED = (
    inputs(data=(3, 2, 4, 4), label=(3,))
    + conv("data", "a", 3, 3, "pad: 1")
    + layer("BatchNorm", "a", "a")
    + layer("TanH", "a", "a")
    + conv("a", "b", 3, 1)
    + layer("Dropout", "b", "b")
    + layer("Eltwise", "a b", "sum")
    + pool("sum", "pooled", _GLOBAL)
    + dense("pooled", "scores", 3)
    + layer("Softmax", "scores", "prob")
    + layer("SoftmaxWithLoss", "scores label", "loss")
)
# The same blobs, with a Python layer in the midst and another that reads only the labels.
CUT = BRANCHED.replace(
    pool("sum", "pooled", _GLOBAL),
    python("Square", "sum", "squared") + pool("squared", "pooled", _GLOBAL),
) + python("Relay", "label", "seen")


def runs_of(backend, action):
    before = backend.runs
    action()
    return backend.runs - before


def look_at_all(net):
    return {name: (blob.data.copy(), blob.diff.copy()) for name, blob in net.blobs.items()}


def assert_same_blobs(net, twin):
    for (name, mine), theirs in zip(
        look_at_all(net).items(), look_at_all(twin).values(), strict=True
    ):
        assert_close(mine[0], theirs[0], 1e-4, f"{name}.data")
        assert_close(mine[1], theirs[1], 1e-4, f"{name}.diff")


def twins(folder, text, more=""):
    """Two equal solvers. The second never fuses."""
    fused, plain = (make_solver(folder, text, f"{SGD} {more}") for _ in range(2))
    in_layer_mode(plain.net)
    return fused, plain


@pytest.mark.parametrize("text", [LENET, BRANCHED, CUT], ids=["lenet", "branched", "cut"])
def test_late_looks_equal_layer_mode(text, tmp_path, backend):
    fused, plain = twins(tmp_path, text)
    for solver in (fused, plain):
        solver.step(3)
        feed(solver.net, seed=1)
        next(iter(solver.net.params.values()))[0].data.fill(0)
    assert_same_blobs(fused.net, plain.net)


def test_a_pass_undoes_the_reshaping_of_an_inner_blob(tmp_path, backend):
    net = make_solver(tmp_path).net
    net.forward()
    before = net.blobs["pool1"].data.copy()
    net.blobs["pool1"].reshape(3)
    net.forward()
    assert_close(net.blobs["pool1"].data, before)


def test_one_replay_serves_every_look(tmp_path, backend):
    solver = make_solver(tmp_path)
    assert runs_of(backend, lambda: solver.step(1)) == programs_in_a_step(backend)
    assert runs_of(backend, lambda: solver.net.blobs["loss"].data) == 0
    assert runs_of(backend, lambda: solver.net.blobs["pool1"].data) == 1
    assert runs_of(backend, lambda: look_at_all(solver.net)) == 0


def test_a_blob_joins_the_fused_plan_after_two_looks_and_leaves_again(tmp_path, backend):
    net = make_solver(tmp_path).net

    def replays():
        net.forward()
        return runs_of(backend, lambda: net.blobs["conv2"].data) > 0

    assert [replays() for _ in range(4)] == [True, True, False, False]
    net.forward()
    assert [replays() for _ in range(3)] == [True, True, False]


def test_reading_every_blob_once_leaves_later_passes_on_the_same_plan(tmp_path, compiled):
    solver = make_solver(tmp_path)
    solver.step(2)
    look_at_all(solver.net)
    traced = statistics.traced
    assert runs_of(compiled, lambda: solver.step(3)) == 3 * programs_in_a_step(compiled)
    assert statistics.traced == traced


def test_watching_the_loss_compiles_nothing(tmp_path, compiled):
    solver = make_solver(tmp_path)
    solver.step(1)
    traced = statistics.traced
    for _ in range(4):
        solver.step(1)
        assert solver.net.blobs["loss"].data > 0
    assert statistics.traced == traced


def test_kept_views_stay_live(tmp_path, backend):
    fused, plain = twins(tmp_path, LENET)

    def views(net):
        blobs = [net.blobs["data"], net.blobs["pool1"], net.params["ip1"][0]]
        return [blob.data[1:] for blob in blobs] + [blob.diff[1:] for blob in blobs]

    kept = views(fused.net)
    for _ in range(4):
        for solver, arrays in ((fused, kept), (plain, views(plain.net))):
            arrays[0] += 1
            arrays[2] *= 0.5
            solver.step(1)
        for mine, theirs in zip(kept, views(plain.net), strict=True):
            assert_close(mine, theirs, 1e-4)


def test_a_late_look_sees_the_weights_from_before_they_were_shared(tmp_path, backend):
    fused, plain = twins(tmp_path, LENET)
    other = make_net(tmp_path, LENET)
    for solver in (fused, plain):
        solver.step(1)
        solver.net.forward()
        solver.net.share_with(other)
    assert_same_blobs(fused.net, plain.net)


def test_a_look_reads_no_new_batch(tmp_path, backend):
    source = "memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 }"
    text = layer("MemoryData", "", "x label", source) + layer("ReLU", "x", "h")
    net = make_net(tmp_path, text + layer("TanH", "h", "y"), caffe.TEST)
    net.set_input_arrays(np.arange(4, dtype="f4").reshape(4, 1, 1, 1), np.zeros(4, "f4"))
    for number in range(4):
        net.forward()
        assert net.blobs["h"].data.item() == number


@pytest.mark.parametrize("fuses", [True, False])
def test_a_loss_weight_on_a_layer_in_place_lasts(fuses, tmp_path, backend):
    text = inputs(x=(2, 3)) + dense("x", "y", 2) + layer("TanH", "y", "y", "loss_weight: 2")
    solver = twins(tmp_path, text)[not fuses]
    losses = []
    solver.progress.stepped = lambda iteration, loss: losses.append(loss)
    solver.step(3)
    assert_close(losses[-1], 2 * solver.net.blobs["y"].data.sum())


BLOBS = st.sampled_from(["data", "a", "b", "sum", "pooled", "scores", "prob"])
PARTS = st.sampled_from(["data", "diff"])
LAYERS = st.sampled_from(["a", "tanh_a", "b", "dropout_b", "sum", "scores"])
LEARNERS = st.sampled_from(["a", "b", "scores"])


class Twins(RuleBasedStateMachine):
    """Whatever is done to both, a net that fuses shows what one in layer mode does."""

    def __init__(self, text):
        super().__init__()
        with tempfile.TemporaryDirectory() as folder:
            self.solvers = twins(Path(folder), text, "iter_size: 2")
        self.nets = [solver.net for solver in self.solvers]
        self.kept = []
        self.step()

    @rule()
    def step(self):
        for solver in self.solvers:
            solver.step(1)

    @rule(blobs=st.lists(BLOBS, max_size=1))
    def forward(self, blobs):
        mine, theirs = (net.forward(blobs) for net in self.nets)
        for name in mine:
            assert_close(mine[name], theirs[name], 1e-3, name)

    @rule(name=LAYERS, side=st.sampled_from(["start", "end"]), backward=st.booleans())
    def run_some_layers(self, name, side, backward):
        for net in self.nets:
            (net.backward if backward else net.forward)(**{side: name})

    @rule()
    def backward(self):
        for net in self.nets:
            net.backward()

    @rule(name=BLOBS, part=PARTS)
    def look(self, name, part):
        assert_close(*(getattr(net.blobs[name], part) for net in self.nets), 1e-3)

    @rule(name=BLOBS, part=PARTS)
    def edit(self, name, part):
        for net in self.nets:
            getattr(net.blobs[name], part)[0] *= 0.5

    @rule(name=LEARNERS)
    def edit_weights(self, name):
        for net in self.nets:
            net.params[name][0].data[0] += 0.25

    @rule(name=BLOBS, part=PARTS)
    def keep_a_view(self, name, part):
        self.kept = [getattr(net.blobs[name], part)[:1] for net in self.nets]

    @rule()
    def use_the_view(self):
        if self.kept:
            assert_close(*self.kept, 1e-3)
        for view in self.kept:
            view *= 0.5

    @rule(batch=st.integers(2, 4), size=st.integers(2, 5), train=st.booleans())
    def reshape(self, batch, size, train):
        self.kept = []
        for net in self.nets:
            net.blobs["data"].reshape(batch, 2, size, size)
            net.blobs["label"].reshape(batch)
            net.reshape()
            feed(net, size)
        # What a resized blob holds before a pass reaches it is unspecified.
        if train:
            self.step()
        else:
            self.forward([])
            self.backward()

    def teardown(self):
        assert_same_blobs(*self.nets)
        for name in self.nets[0].params:
            for mine, theirs in zip(*(net.params[name] for net in self.nets), strict=True):
                assert_close(mine.data, theirs.data, 1e-3, mine.name)
                assert_close(mine.diff, theirs.diff, 1e-3, mine.name)


@pytest.mark.parametrize("text", [BRANCHED, CUT], ids=["branched", "cut"])
@pytest.mark.parametrize(
    ("device", "examples"),
    [("reference", 20), ("cpu", 4), pytest.param("gpu", 4, marks=pytest.mark.gpu)],
)
def test_any_sequence_of_uses(device, examples, text):
    with dg.device_scope(device):
        limits = settings(max_examples=examples, stateful_step_count=15)
        run_state_machine_as_test(lambda: Twins(text), settings=limits)
