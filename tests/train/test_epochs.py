"""run_data, run_minibatch and batchers."""

from types import SimpleNamespace

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops, train
from dragonlite.errors import (
    ArgumentError,
    BadIndexError,
    DTypeError,
    NetError,
    NonFiniteError,
    ShapeError,
)
from dragonlite.kernels.trace import statistics
from tests.support.graphs import assert_close, normal
from tests.support.hooks import hook
from tests.support.nets import dense, inputs, layer, make_net, make_solver, weights


def judged(scores, labels):
    logs = scores - np.log(np.exp(scores).sum(-1, keepdims=True))
    loss = -np.take_along_axis(logs, labels[..., None], -1).mean()
    return loss, np.mean(scores.argmax(-1) == labels)


def listed(*batches):
    return SimpleNamespace(batches=len(batches), next=iter(batches).__next__)


def test_training_learns_and_later_epochs_build_nothing(case, backend):
    first, _ = case.epoch(size=6)
    case.epoch(False)
    traced, serial = statistics.traced, dg.Tensor().serial
    *_, (loss, accuracy) = (case.epoch(size=6) for _ in range(12))
    case.epoch(False, size=3)
    assert (statistics.traced, dg.Tensor().serial) == (traced, serial + 1)
    assert (loss < first / 4, accuracy) == (True, 1)


def test_a_short_batch_weighs_less_and_evaluation_changes_nothing(case, data):
    case.epoch()
    before = case.values()
    scores, labels = train.run_minibatch(case.net, train.Batcher(*data, 10))
    assert_close(np.array(case.epoch(False, size=7)), judged(scores, labels))
    np.testing.assert_array_equal(case.values(), before)
    assert train.run_data(case.net, None, listed()) == (0.0, 0.0)


@pytest.mark.parametrize("limit", [0.5, 1e6, None])
def test_the_l1_norm_of_all_gradients_is_clipped(case, data, limit):
    train.run_minibatch(case.net, train.Batcher(*data, 10), trainable=True)
    parameters = train.freeze_bn(case.net).parameters()
    slopes = train.grad_check(case.net, train.Batcher(*data, 10))
    norm = sum(np.abs(slope).sum() for slope in slopes.values())
    before = {name: x.get_value() for name, x in parameters.items()}
    case.epoch(size=10, grad_clip=limit)
    scale = 0.5 / norm if limit == 0.5 else 1
    for name, old in before.items():
        assert_close(parameters[name].get_value(), old - 0.1 * (scale * slopes[name] + 0.01 * old))


def test_a_solver_advances_as_in_its_own_steps(tmp_path, rng):
    text = (
        inputs(x=(4, 3), label=(4,))
        + dense("x", "h", 5, outside="param { lr_mult: 2 decay_mult: 0 } param { lr_mult: 0 }")
        + dense("h", "y", 3)
        + layer("SoftmaxWithLoss", "y label", "loss", "loss_weight: 2")
        + dense("h", "extra", 1, outside="loss_weight: -0.25 propagate_down: false")
    )
    settings = 'type: "Adam" base_lr: 0.1 momentum: 0.9 weight_decay: 0.1 clip_gradients: 1 '
    settings += 'lr_policy: "multistep" stepvalue: 2 gamma: 0.5'
    ours, plain = make_solver(tmp_path, text, settings), make_solver(tmp_path, text, settings)
    ours.step(1)
    plain.step(1)
    batches, losses = [(normal(rng, 4, 3), rng.integers(3, size=4)) for _ in range(3)], []
    blobs = plain.net.blobs
    for blobs["x"].data[...], blobs["label"].data[...] in batches:
        plain.step(1)
        losses.append(2 * blobs["loss"].data - blobs["extra"].data.sum() / 4)
    loss, _ = train.run_data(ours.net, ours, listed(*batches), trainable=True, grad_clip=None)
    assert (ours.iter, ours.lr, loss) == (4, plain.lr, pytest.approx(np.mean(losses), 1e-5))
    ours.net.blobs["x"].data[...], ours.net.blobs["label"].data[...] = batches[-1]
    ours.step(1)
    plain.step(1)
    assert_close(weights(ours.net), weights(plain.net))


def test_an_updater_keeps_the_multipliers_of_a_prototxt_or_of_its_user(tmp_path, rng):
    batch = normal(rng, 4, 3), rng.integers(2, size=4)
    net = make_net(tmp_path, inputs(x=(1, 3)) + dense("x", "y", 2, outside="param { lr_mult: 0 }"))
    model, sgd = nn.Dense(3, 2), dg.updaters.SGD()
    sgd.append((model.bias, dg.grad(model(dg.Tensor("x")), model.bias)))
    for target, opt in [(net, dg.updaters.SGD()), (model, sgd)]:
        before = {x: x.get_value() for x in target.parameters().values()}
        train.run_data(target, opt, listed(batch), trainable=True)
        assert [(x.get_value() != old).any() for x, old in before.items()] == [False, True]


def test_a_nets_class_axis_and_ignored_label(tmp_path, rng):
    text = inputs(x=(1, 3, 2, 2), label=(1, 1, 2, 2))
    text += layer("SoftmaxWithLoss", "x label", "loss", "loss_param { ignore_label: 3 }")
    x, y = normal(rng, 5, 3, 2, 2), rng.integers(4, size=(5, 1, 2, 2))
    found = train.run_data(make_net(tmp_path, text), None, train.Batcher(x, y, 3))
    assert_close(np.array(found), judged(x.transpose(0, 2, 3, 1)[y[:, 0] < 3], y[y < 3]))


def test_a_criterion_for_regression(case, data, rng):
    case.epoch()
    batch = data[0], rng.normal(size=(10, 3))
    loss, accuracy = train.run_data(case.net, None, listed(batch), lambda y, t: (y - t) ** 2)
    scores, _ = train.run_minibatch(case.net, listed(data))
    assert (loss, np.isnan(accuracy)) == (pytest.approx(np.mean((scores - batch[1]) ** 2)), True)


def test_min_context_drops_steps_in_evaluation_only(rng):
    model, sgd = nn.Dense(2, 3, axis=-1), dg.updaters.SGD(0)
    batches = [(normal(rng, 2, steps, 2), rng.integers(3, size=(2, steps))) for steps in (3, 5, 4)]
    scores = [train.run_minibatch(model, listed(batch))[0] for batch in batches]
    for trainable, start in [(False, 2), (True, 0)]:
        found = train.run_data(model, sgd, listed(*batches), trainable=trainable, min_context=2)
        labels = np.hstack([y[:, start:] for _, y in batches])
        assert_close(np.array(found), judged(np.hstack([x[:, start:] for x in scores]), labels))
    short = normal(rng, 2, 2, 2), np.zeros((2, 2), int)
    for fresh_or_not in (model, nn.Dense(2, 3, axis=-1)):
        with pytest.raises(ShapeError, match="min_context is 2, but the batch has only 2"):
            train.run_data(fresh_or_not, None, listed(short), min_context=2)


def test_a_hook_or_a_layer_that_comes_later_is_followed(data):
    model, sgd, fired = nn.Sequential(nn.Dense(32, 3), ops.tanh), dg.updaters.SGD(), []
    train.run_data(model, sgd, listed(data), trainable=True)
    with hook("backward", lambda *_: fired.append(1)).register(model.layers[0]):
        train.run_data(model, sgd, listed(data), trainable=True)
    assert fired == [1]
    train.run_minibatch(model, listed(data))
    model.layers[0] = nn.Dense(32, 5)
    assert train.run_minibatch(model, listed(data))[0].shape == (10, 5)
    model.layers[1] = ops.relu
    assert train.run_minibatch(model, listed(data))[0].min() == 0


def test_a_new_head_is_trained_too(data):
    model, sgd = nn.Sequential(nn.Dense(32, 4), nn.Dense(4, 3)), dg.updaters.SGD()
    train.run_data(model, sgd, listed(data), trainable=True)
    model.layers[1] = head = nn.Dense(4, 3)
    train.run_data(model, sgd, listed(data), trainable=True)
    assert head.bias.get_value().all()


@pytest.mark.parametrize("shape", [None, (None, 3)])
def test_a_graph_of_plain_tensors(shape, rng):
    x, (scores, labels) = dg.Tensor("x", shape), (normal(rng, 7, 3), rng.integers(3, size=7))
    found = train.run_data(nn.Graph(x, ops.dropout(x)), None, train.Batcher(scores, labels, 3))
    assert_close(np.array(found), judged(scores, labels))
    with pytest.raises(BadIndexError, match="label 3"):
        train.run_data(nn.Graph(x, x * 2), None, listed((scores, labels + 1)))


def test_one_target_for_each_item_does_not_broadcast(rng):
    model, x, y = nn.Dense(2, 1), normal(rng, 5, 2), normal(rng, 5)
    loss, _ = train.run_data(model, None, listed((x, y)), lambda a, b: (a - b) ** 2)
    assert loss == pytest.approx(np.mean((x @ model.weight.get_value()[0] - y) ** 2))


@pytest.mark.parametrize("count", [1, 3, 25])
def test_ten_marks_for_any_number_of_batches(data, count, capsys):
    train.run_data(nn.Dense(32, 3), None, listed(*[data] * count), verbose=True)
    assert capsys.readouterr().out == "#" * 10 + "\n"


def test_a_nan_loss_leaves_the_weights_alone(case, data):
    data[0][0] = np.nan
    before = case.matrix.get_value()
    with pytest.raises(NonFiniteError):
        case.epoch()
    np.testing.assert_array_equal(case.matrix.get_value(), before)


def test_a_batcher_gives_each_row_once_an_epoch():
    batcher = train.Batcher(np.arange(20) * 2, np.arange(20), 8, shuffle=True)
    first, second = (np.hstack([batcher.next() for _ in range(batcher.batches)]) for _ in "12")
    assert sorted(first[1]) == sorted(second[1]) == list(range(20))
    assert ((first[0] == 2 * first[1]).all(), (first != second).any()) == (True, True)
    with pytest.raises(ShapeError, match="same number of rows"):
        train.Batcher([1, 2], [1], 1)


def test_mistakes(case, data, tmp_path):
    case.epoch()
    with pytest.raises(DTypeError, match=r"train\.Batcher"):
        train.run_data(case.net, None, data[0])
    with pytest.raises(DTypeError, match="an updater or a solver"):
        train.run_data(case.net, None, listed(data), trainable=True)
    with pytest.raises(ArgumentError, match="none of this model's"):
        train.run_data(nn.Dense(32, 3), case.opt, listed(data), trainable=True)
    with pytest.raises(ArgumentError, match="grad_clip is 0"):
        case.epoch(grad_clip=0)
    with pytest.raises(ShapeError, match="no time steps"):
        case.epoch(False, min_context=1)
    with pytest.raises(ShapeError):
        train.run_data(case.net, None, listed((data[0], data[1][:3])))
    solver = make_solver(tmp_path, settings='base_lr: 1 lr_policy: "fixed" iter_size: 2')
    with pytest.raises(NetError, match="set iter_size to 1"):
        train.run_data(solver.net, solver, listed(data), trainable=True)
    with pytest.raises(NetError, match=r"the net takes \['data', 'label'\]"):
        train.run_data(solver.net, None, listed(((data[0],) * 3, data[1])))
