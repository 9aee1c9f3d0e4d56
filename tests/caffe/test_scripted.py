"""Nets in scripted graphs, and hooks and multipliers on nets that have run before."""

import sys
import textwrap

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import ops, train
from dragonlite.errors import NetError
from tests.support.graphs import assert_close, normal
from tests.support.hooks import hook
from tests.support.nets import LENET, dense, feed, inputs, layer, make_net, make_solver, weights

FORCED = "force_backward: true\n"
MLP = inputs(data=(2, 3)) + dense("data", "ip1", 4) + layer("TanH", "ip1", "ip1")
MLP += dense("ip1", "ip2", 2)


def test_a_saliency_map_through_blob_tensors(tmp_path, backend, rng):
    net = make_net(tmp_path, FORCED + LENET, caffe.TEST)
    feed(net)
    data, score = net.blobs["data"].tensor, net.blobs["ip2"].tensor
    saliency = dg.function([data], dg.grad(ops.sum(score * np.eye(3, dtype="f")[1]), data))
    net.forward()
    net.blobs["ip2"].diff[...] = [0, 1, 0]
    expected = net.backward(start="ip2")["data"]
    assert_close(saliency(net.blobs["data"].data), expected)
    assert_close(saliency(net.blobs["data"].data[:1]), expected[:1])


def test_a_blob_and_its_tensor_have_one_value(tmp_path, backend):
    net = make_net(tmp_path, MLP)
    data, hidden, weight = (
        b.tensor for b in (*map(net.blobs.get, ["data", "ip1"]), net.params["ip1"][0])
    )
    assert (weight, hidden) == (net.workspace["ip1/param:0"], net.workspace["ip1"])
    data.set_value(np.ones((2, 3)))
    net.params["ip1"][0].data[...] = 0.5
    net.forward()
    expected = np.tile(np.tanh(1.5 + net.params["ip1"][1].data), (2, 1))
    assert_close(hidden.get_value(), expected)
    assert_close(dg.function([], hidden)(), expected)
    hidden.set_value(np.zeros((2, 4)))
    assert not net.blobs["ip1"].data.any()


@pytest.mark.parametrize("shape", [None, (None, 3)])
def test_a_net_on_scripted_tensors_trains_with_them(shape, tmp_path, backend, rng):
    net, batch = make_net(tmp_path, MLP), normal(rng, 5, 3)
    x, gain = dg.Tensor("x", shape), dg.Tensor("gain", (3,)).Constant(2)
    (w1, b1), (w2, b2) = ([b.data.copy() for b in net.params[name]] for name in ("ip1", "ip2"))
    cost, sgd = net(x * gain).sum(), dg.updaters.SGD(1, momentum=0)
    trained = [gain, *net.parameters().values()]
    for pair in zip(trained, dg.grad(cost, trained), strict=True):
        sgd.append(pair)
    hidden = np.tanh(2 * batch @ w1.T + b1)
    assert_close(dg.function(x, cost, updater=sgd)(batch), (hidden @ w2.T + b2).sum())
    assert_close(net.params["ip2"][1].data, b2 - 5)
    assert_close(gain.get_value(), 2 - (((1 - hidden**2) * w2.sum(0)) @ w1 * batch).sum(0))

    middle = dg.Tensor("middle", (None, 4))
    (y,) = net(ip1=middle, outputs=["ip2"])
    assert_close(dg.function(middle, y)(np.zeros((1, 4)))[0], b2 - 5)
    with pytest.raises(NetError, match=r"tensors for \['data'\]"):
        net(x, x)


def test_a_net_in_a_graph_keeps_statistics_and_follows_the_phase(tmp_path, backend, rng):
    net = make_net(tmp_path, inputs(data=(8, 3)) + layer("BatchNorm", "data", "bn"))
    x, batch = dg.Tensor("x"), normal(rng, 8, 3) + 4
    y = net(x)
    dg.function(x, y)(batch)
    assert_close(net.params["bn"][0].data, batch.mean(0))
    with dg.phase_scope("TEST"):
        tested = dg.function(x, y)(batch[:1])
    assert_close(tested, (batch[:1] - batch.mean(0)) / batch.std(0, ddof=1), 1e-4)
    assert net.params["bn"][2].data == 1
    assert (list(net.parameters()), len(net.state())) == ([], 3)


def test_a_python_layer_in_a_graph(tmp_path, monkeypatch, rng):
    source = """
        import caffe
        class Gain(caffe.Layer):
            def setup(self, bottom, top):
                self.blobs.add_blob(1)
                self.blobs[0].data[...] = 3
            def reshape(self, bottom, top):
                top[0].reshape(*bottom[0].shape)
            def forward(self, bottom, top):
                top[0].data[...] = bottom[0].data * self.blobs[0].data
            def backward(self, top, propagate_down, bottom):
                self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum()
                if propagate_down[0]:
                    bottom[0].diff[...] = top[0].diff * self.blobs[0].data
    """
    (tmp_path / "gain_layer.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gain_layer", raising=False)
    settings = 'python_param { module: "gain_layer" layer: "Gain" }'
    net = make_net(tmp_path, inputs(data=(2, 3)) + layer("Python", "data", "y", settings))
    x, y, batch = net.blobs["data"].tensor, net.blobs["y"].tensor, normal(rng, 5, 3)
    slopes = dg.function(x, dg.grad(y * y, [x, net.params["y"][0].tensor]))(batch)
    assert_close(slopes[0], 18 * batch)
    assert_close(slopes[1], [6 * (batch**2).sum()])


def test_two_nets_in_one_workspace_keep_their_own_weights(tmp_path, workspace):
    (tmp_path / "net.prototxt").write_text(MLP)
    nets = [caffe.Net(tmp_path / "net.prototxt", caffe.TEST, workspace=workspace) for _ in "ab"]
    assert workspace["ip1/param:0"] is nets[0].params["ip1"][0].tensor
    assert not np.allclose(weights(nets[0]), weights(nets[1]))


def test_hooks_see_a_layer_of_a_solver_that_has_run(tmp_path, backend):
    solver, plain, seen = make_solver(tmp_path), make_solver(tmp_path), {}
    solver.step(1)
    handles = [
        hook(moment, lambda layer, *arrays, m=moment: seen.update({m: arrays})).register(
            solver.net.layer_dict["ip1"]
        )
        for moment in ("forward_pre", "forward", "backward")
    ]
    solver.step(1)
    plain.step(2)
    assert_close(weights(solver.net), weights(plain.net))
    (bottom,), (top,) = seen["forward"]
    assert_close(bottom, plain.net.blobs["pool2"].data)
    assert top.min() < 0  # from before the ReLU that works in place
    assert_close(np.maximum(top, 0), plain.net.blobs["ip1"].data)
    assert_close(seen["backward"][0][0], plain.net.blobs["pool2"].diff)
    seen.clear()
    for handle in handles:
        handle.remove()
    solver.step(1)
    assert not seen


def test_a_replaced_bottom_changes_one_layer_only(tmp_path, backend):
    text = FORCED + inputs(x=(3,)) + layer("Sigmoid", "x", "a") + layer("TanH", "x", "b")
    net, x = make_net(tmp_path, text), np.array([0.5, 1, 2], "float32")
    hook("forward_pre", lambda layer, bottoms: -bottoms[0]).register(net.layer_dict["a"])
    hook("forward", lambda layer, bottoms, tops: tops[0] + 1).register(net.layer_dict["a"])
    hook("forward", lambda net, bottoms, tops: [tops[0], 2 * tops[1]]).register(net)
    outputs, a = net.forward(x=x), 1 / (1 + np.exp(x))
    assert_close(outputs["a"], a + 1)
    assert_close(outputs["b"], 2 * np.tanh(x))
    assert_close(net.backward(a=np.ones(3), b=np.zeros(3))["x"], a * (1 - a))
    assert list(net.children()) == ["input", "a", "b"]


def test_weight_norm_clipping_on_a_layer(tmp_path):
    solver = make_solver(tmp_path)
    train.WeightNormClipHook(max_norm=0.5).register(solver.net.layer_dict["ip1"])
    solver.net.forward()
    assert np.linalg.norm(solver.net.params["ip1"][0].data) == pytest.approx(0.5, 1e-4)


def test_lr_mult_freezes_and_thaws_a_solver_that_has_run(tmp_path, backend):
    frozen = LENET.replace('top: "conv1"', 'top: "conv1" param { lr_mult: 0 } param { lr_mult: 0 }')
    solver = make_solver(tmp_path, frozen)
    first, last = (solver.net.params[name][0] for name in ("conv1", "ip2"))
    solver.step(1)
    seen = solver.net.blobs["pool1"].data.copy()
    before = first.data.copy(), last.data.copy()
    first.tensor.lr_mult, last.tensor.lr_mult = 1, 0
    solver.step(1)
    assert not np.array_equal(first.data, before[0])
    np.testing.assert_array_equal(last.data, before[1])
    assert_close(solver.net.blobs["pool1"].data, seen)
