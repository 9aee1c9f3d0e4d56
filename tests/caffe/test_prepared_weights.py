"""A deployed net packs and folds its weights once. Every way of changing them must still count."""

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import ops
from dragonlite.backends.cpu.run.program import CpuProgram
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.task import Task
from tests.support.graphs import MACHINES, assert_close, cpu_backend, leaf, normal
from tests.support.nets import conv, dense, inputs, layer, make_net

NET = (
    inputs(data=(9, 20, 12, 12))
    + conv("data", "conv", 24, 3)
    + layer("BatchNorm", "conv", "conv")
    + layer("Scale", "conv", "conv", "scale_param { bias_term: true }")
    + layer("ReLU", "conv", "conv")
    + dense("conv", "scores", 5)
)


def blobs_of(net):
    return [blob for blobs in net.params.values() for blob in blobs]


@pytest.fixture
def twins(tmp_path, rng):
    """A net on the CPU, and a check of its output against the reference's for the same weights."""
    net, data = make_net(tmp_path, NET, caffe.TEST), normal(rng, 9, 20, 12, 12)
    for blob in blobs_of(net):
        blob.data[...] = rng.uniform(0.5, 1, blob.data.shape)

    def check():
        actual = net.forward(data=data)["scores"].copy()
        net.save(tmp_path / "weights")
        with dg.device_scope("reference"):
            twin = caffe.Net(tmp_path / "net.prototxt", tmp_path / "weights", caffe.TEST)
            assert_close(actual, twin.forward(data=data)["scores"], 1e-4)
        for _ in range(2):  # until the net is sure that nothing changes
            np.testing.assert_array_equal(net.forward(data=data)["scores"], actual)
        return actual

    return net, check


def test_each_blob_may_be_edited_between_passes(twins):
    net, check = twins
    before = check()
    for blob in blobs_of(net):
        blob.data[...] *= 1.5
        assert not np.array_equal(before, before := check())


def test_a_view_may_be_kept_and_written_later(twins):
    net, check = twins
    view = net.params["conv"][0].data[:12]
    before = check()
    view *= 2
    assert not np.array_equal(before, before := check())
    view *= 2
    del view
    assert not np.array_equal(before, check())


def test_other_weights_may_be_loaded(twins, tmp_path):
    net, check = twins
    other = make_net(tmp_path, NET, caffe.TEST)
    other.save(tmp_path / "other")
    before = check()
    net.copy_from(tmp_path / "other")
    assert not np.array_equal(before, check())


def test_other_weights_may_be_shared_and_then_restored(twins, tmp_path, rng):
    net, check = twins
    other, before = make_net(tmp_path, NET, caffe.TEST), check()
    net.share_with(other)
    shared = check()
    assert not np.array_equal(before, shared)
    storage = other.params["scores"][1].data_storage
    kept = storage.snapshot()
    check()
    storage.write(normal(rng, 5))  # the snapshot keeps the memory, and the storage takes another
    assert not np.array_equal(shared, check())
    storage.restore(kept)
    np.testing.assert_array_equal(check(), shared)


def test_only_constant_weights_are_prepared():
    x, w, cpu = leaf(None, 20, 12, 12), leaf(24, 20, 3, 3), cpu_backend(MACHINES[3])
    y = ops.conv2d(x, w)
    assert len(make_plans(Task([x, w], [y]), cpu)) == 1
    preparation, _ = make_plans(Task([x], [y], constants=[w]), cpu)
    assert preparation.ports.takes == [0]


def test_weights_may_become_another_nets(twins, tmp_path, rng):
    net, check = twins
    other = make_net(tmp_path, NET, caffe.TEST)
    before = check()
    net.share_with(other)
    assert not np.array_equal(before, before := check())
    other.params["scores"][1].data[...] += 1
    assert not np.array_equal(before, check())


def test_a_dropped_blob_shows_the_weights_of_its_own_pass(twins):
    net, _ = twins
    net.blobs["data"].data[...] = 1
    gains = net.params["scale_conv"]
    for shift in (1e3, 2e3):
        gains[0].data[...], gains[1].data[...] = 0, shift
        for _ in range(3):
            net.forward()
        gains[1].data[...] = 5
        assert np.unique(net.blobs["conv"].data).tolist() == [shift]


@pytest.fixture
def preparations(monkeypatch):
    """Gains an entry whenever a preparation runs on the CPU."""
    runs, bind = [], CpuProgram.bind

    def counting(program, sizes):
        run = bind(program, sizes)
        return (lambda *memories: runs.append(run(*memories))) if program.ports.recipe else run

    monkeypatch.setattr(CpuProgram, "bind", counting)
    return runs


def test_plans_and_nets_that_share_weights_prepare_them_once(tmp_path, preparations):
    net, other = (make_net(tmp_path, NET, caffe.TEST) for _ in range(2))
    net.forward()
    assert (once := len(preparations))
    net.forward(end="relu_conv")
    other.share_with(net)
    other.forward()
    assert len(preparations) == once


def test_a_held_view_is_prepared_again_only_after_a_write(tmp_path, preparations):
    net = make_net(tmp_path, NET, caffe.TEST)
    view = net.params["conv"][0].data
    net.forward()
    everything = len(preparations)
    net.forward()
    assert len(preparations) == everything
    view[0, 0, 0, 0] += 1
    net.forward()
    assert everything < len(preparations) < 2 * everything


def test_a_function_prepares_its_weights_once(rng, preparations):
    x, w = dg.Tensor("x"), dg.shared(normal(rng, 24, 20, 3, 3))
    function, image = dg.function(x, ops.conv2d(x, w)), normal(rng, 2, 20, 12, 12)
    before = function(image)
    function(image)
    assert len(preparations) == 1
    w.set_value(2 * w.get_value())
    assert_close(function(image), 2 * before)
    assert len(preparations) == 2
