"""grad_check, time_grads, clipping and the finite-difference check."""

import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops, train
from dragonlite.errors import ArgumentError, GraphError
from tests.support.graphs import assert_close, normal
from tests.support.nets import FILLERS, dense, inputs, layer, make_net


def store_gradients(case, data):
    """In the phase TRAIN, as each kind of model is used by hand."""
    x, y = (array[:4] for array in data)
    if case.kind == "caffe":
        case.net.forward(data=x, label=y)
        case.net.backward()
    else:
        loss = ops.softmax_cross_entropy(case.net(x), dg.constant(y))
        dg.grad(loss, list(case.net.parameters().values()))
        dg.function([], loss)()
    return {name: x.workspace[f"{name}_grad"] for name, x in case.net.parameters().items()}


def test_grad_check_gives_each_gradient_its_name_and_leaves_no_trace(case, data):
    case.epoch()
    before = case.values()
    train.grad_check(case.net, train.Batcher(*data, 7))
    found = train.grad_check(case.net, train.Batcher(*data, 4))
    np.testing.assert_array_equal(case.values(), before)
    train.freeze_bn(case.net)
    expected = store_gradients(case, data)
    assert list(found) == list(expected)
    for name, gradient in expected.items():
        assert_close(found[name], gradient.get_value())


def test_clipping_the_global_norm(case, data):
    gradients = list(store_gradients(case, data).values())

    def flat():
        return np.concatenate([gradient.get_value().ravel() for gradient in gradients])

    before = flat()
    norm = train.clip_global_norm(case.net, 1e6)
    assert (norm, type(norm)) == (pytest.approx(np.linalg.norm(before)), float)
    assert train.clip_global_norm(case.net, norm / 4) == norm
    assert_close(flat(), before / 4)

    gradients[-1].set_value([np.inf, 1, 1])
    before = flat()
    with pytest.warns(UserWarning, match="not clipped"):
        assert train.clip_global_norm(case.net, 1e-3) == np.inf
    np.testing.assert_array_equal(flat(), before)


def test_parameters_without_a_gradient_are_skipped():
    model = nn.Dense(2, 2)
    assert train.clip_global_norm(nn.Sequential(), 1) == 0
    with pytest.raises(GraphError, match="has a stored gradient"):
        train.clip_global_norm(model, 1)
    cost = (model.bias * np.array([3, 4], "float32")).sum()
    slope = dg.grad(cost, model.bias)
    dg.function([], cost)()
    assert train.clip_global_norm(model, 1) == 5
    assert_close(slope.get_value(), [0.6, 0.8])


class Fused(nn.Model):
    def __init__(self, cell, width=3):
        self.cell, self.out = cell, nn.Dense(width, 4, axis=-1)

    def build(self, x):
        return self.out(self.cell(x.transpose((1, 0, 2)))[0].transpose((1, 0, 2)))


class Unrolled(Fused):
    def build(self, x):
        h, states = None, []
        for t in range(x.shape[1]):
            states.append(h := self.cell(x[:, t], h))
        return self.out(ops.stack(states, 1))


def back_through_time(x, labels, from_input, recurrent, bias, head):
    """dL/dh of a tanh RNN, for batch-first x. `head` gives the last h's gradient."""
    states = [np.zeros((len(x), len(recurrent)))]
    for step in x.transpose(1, 0, 2):
        states.append(np.tanh(step @ from_input.T + states[-1] @ recurrent.T + bias))
    slopes = [head(states[-1], np.eye(4)[labels[:, -1]])]
    for h in states[:1:-1]:
        slopes.insert(0, (slopes[0] * (1 - h**2)) @ recurrent)
    return slopes


def softmax_slope(scores, truth):
    return (np.exp(scores) / np.exp(scores).sum(1, keepdims=True) - truth) / len(scores)


@pytest.fixture
def sequences(rng):
    return normal(rng, 2, 5, 2), rng.integers(4, size=(2, 5))


@pytest.mark.parametrize("kind", [(Fused, nn.RNN), (Unrolled, nn.RNNCell)], ids=["fused", "cell"])
def test_time_grads_of_a_scripted_model(kind, sequences, backend):
    model = kind[0](kind[1](2, 3, "tanh"))
    w = model.out.weight.get_value()
    matrices = [model.cell.get_param(0, i, "matrix") for i in range(2)]
    expected = back_through_time(
        *sequences, *matrices, 0, lambda h, t: softmax_slope(h @ w.T, t) @ w
    )
    found = train.time_grads(model, model.cell, train.Batcher(*sequences, 2))
    assert_close(np.array(found), np.array(expected))
    assert model.cell._probes is None


def test_an_unrolled_model_takes_several_lengths(sequences):
    model = Unrolled(nn.GRUCell(2, 3))
    for steps in (5, 3, 4, 5):
        batcher = train.Batcher(*(x[:, :steps] for x in sequences), 2)
        assert len(train.time_grads(model, model.cell, batcher)) == steps


def test_time_grads_of_a_caffe_layer(tmp_path, sequences):
    text = inputs(x=(1, 1, 2), cont=(1, 1), label=(1, 1))
    text += layer("RNN", "x cont", "o", f"recurrent_param {{ num_output: 3 {FILLERS} }}")
    text += dense("o", "y", 4, "axis: 2")
    net = make_net(
        tmp_path, text + layer("SoftmaxWithLoss", "y label", "loss", "softmax_param { axis: 2 }")
    )
    from_input, bias, recurrent, to_o, o_bias, w, b = (x.get_value() for x in net.state().values())

    def head(h, truth):
        o = np.tanh(h @ to_o.T + o_bias)
        return (softmax_slope(o @ w.T + b, truth) @ w * (1 - o**2)) @ to_o

    x, labels = sequences
    batch = (x.transpose(1, 0, 2), np.ones((5, 2))), labels.T
    batcher = SimpleNamespace(batches=1, next=lambda: batch)
    expected = back_through_time(x, labels, from_input, recurrent, bias, head)
    assert_close(np.array(train.time_grads(net, net.layer_dict["o"], batcher)), np.array(expected))
    assert not any(blob.diff.any() for blobs in net.params.values() for blob in blobs)


def test_time_grads_of_the_last_of_two_bidirectional_layers(sequences):
    model, batcher = Fused(nn.LSTM(2, 3, 2, True), 6), train.Batcher(*sequences, 2)
    found = np.array(train.time_grads(model, model.cell, batcher))
    last = train.run_minibatch(model, batcher)[0][:, -1]
    slope = softmax_slope(last, np.eye(4)[sequences[1][:, -1]]) @ model.out.weight.get_value()
    assert_close(found[-1], slope)
    # The backward direction starts at the last step, so none of its other states is used.
    assert (found[:-1, :, :3].all(), found[:-1, :, 3:].any()) == (True, False)
    with pytest.raises(ArgumentError, match="never calls this GRU"):
        train.time_grads(model, nn.GRU(1, 1), batcher)


def test_finite_differences_pass_a_model_and_leave_it_alone(case, data):
    before, arguments = case.values(), data if case.kind == "caffe" else data[:1]
    errors = train.finite_difference_check(case.net, *arguments, phase="TRAIN", samples=4)
    assert errors.keys() == {"input 0", *case.net.parameters()}
    np.testing.assert_array_equal(case.values(), before)


def test_finite_differences_of_a_function(rng):
    x = rng.normal(size=(3, 4))
    x[0, 0] = 1e-3  # nearer to the kink than the first step

    def noisy(x):
        return ops.dropout(ops.relu(x), 0.1)

    assert train.finite_difference_check(noisy, x, phase="TRAIN")["input 0"] < 1e-6
    wrong = ops.python_operator(lambda a: a**3, lambda dy, a: 2.9 * a**2 * dy)
    with pytest.raises(GraphError, match=r"gradient of input 0 at \[\d, \d\] is .* but finite"):
        train.finite_difference_check(wrong, x)
    with pytest.raises(GraphError, match="nothing to check"):
        train.finite_difference_check(ops.stop_gradient, x)


def test_finite_differences_find_a_python_layers_mistake(tmp_path, monkeypatch, rng):
    source = """
        import caffe
        class Gain(caffe.Layer):
            slip = 1
            def setup(self, bottom, top):
                self.blobs.add_blob(1)
                self.blobs[0].data[...] = 3
            def reshape(self, bottom, top):
                top[0].reshape(*bottom[0].shape)
            def forward(self, bottom, top):
                top[0].data[...] = bottom[0].data * self.blobs[0].data
            def backward(self, top, propagate_down, bottom):
                self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum() * self.slip
                bottom[0].diff[...] = top[0].diff * self.blobs[0].data
    """
    (tmp_path / "checked_layer.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "checked_layer", raising=False)
    settings = 'python_param { module: "checked_layer" layer: "Gain" }'
    net = make_net(tmp_path, inputs(x=(2, 3)) + layer("Python", "x", "y", settings))
    gain, x = net.layer_dict["y"], normal(rng, 2, 3)
    assert list(train.finite_difference_check(gain, x)) == ["input 0", "y/param:0"]
    gain.slip = 0
    with pytest.raises(GraphError, match=r"gradient of y/param:0 at \[0\] is -?0,"):
        train.finite_difference_check(net, x)
    assert gain.blobs[0].data == 3
