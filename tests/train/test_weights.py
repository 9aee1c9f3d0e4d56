"""Freezing, redrawing, repairing and counting a model's state."""

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import nn, ops, train
from dragonlite.errors import ArgumentError, DTypeError
from tests.support.graphs import assert_close, normal
from tests.support.nets import dense, inputs, layer, make_net


def test_lr_mult_0_stops_decay_and_momentum_in_a_compiled_epoch(case, capsys):
    case.epoch()
    assert train.set_lr_mult(case.net, "conv", 0, verbose=True) is case.net
    assert capsys.readouterr().out.splitlines()[0] == f"Set lr_mult of {case.filters.name} to 0.0"
    filters, matrix = case.filters.get_value(), case.matrix.get_value()
    case.epoch()
    np.testing.assert_array_equal(case.filters.get_value(), filters)
    assert (case.matrix.get_value() != matrix).all()
    train.set_lr_mult(case.net, "conv1/weight", 2)
    case.epoch()
    assert (case.filters.get_value() != filters).all()


def test_lr_mult_is_assigned_and_never_to_statistics(case):
    for _ in range(2):
        train.set_lr_mult(case.net, "", 3)
    assert (case.bias.lr_mult, case.mean.lr_mult) == (3, None)
    with pytest.warns(UserWarning, match="did you mean 'conv1'"):
        train.set_lr_mult(case.net, "onv1", 0)
    with pytest.raises(ArgumentError, match="not a regular expression"):
        train.set_lr_mult(case.net, "*weight", 0)
    with pytest.raises(DTypeError, match=r"solver\.net"):
        train.set_lr_mult(case.opt, "conv1", 0)


def test_freeze_bn_reaches_a_compiled_epoch_and_can_be_undone(case, data):
    def scores(trainable):
        return train.run_minibatch(case.net, train.Batcher(*data, 4), trainable)[0]

    case.epoch()
    assert not np.allclose(scores(True), scores(False))
    assert train.freeze_bn(case.net) is case.net
    mean, gamma, filters = (x.get_value() for x in (case.mean, case.gamma, case.filters))
    case.epoch()
    assert_close(scores(True), scores(False))
    np.testing.assert_array_equal(case.mean.get_value(), mean)
    assert (case.gamma.get_value() != gamma).all()
    assert (case.filters.get_value() != filters).all()

    train.freeze_bn(case.net, False)
    case.epoch(trainable=False)
    np.testing.assert_array_equal(case.mean.get_value(), mean)
    case.epoch()
    assert (case.mean.get_value() != mean).all()


@pytest.mark.parametrize("kind", ["BatchNorm", "BN"])
@pytest.mark.parametrize("phase", [caffe.TRAIN, caffe.TEST])
def test_freezing_and_thawing_overrule_a_prototxt(tmp_path, rng, kind, phase):
    settings = "batch_norm_param { use_global_stats: false }"
    net = make_net(tmp_path, inputs(x=(4, 2)) + layer(kind, "x", "y", settings), phase)
    with pytest.warns(UserWarning, match="^y: no statistics"):
        train.freeze_bn(net)
    x = normal(rng, 4, 2)
    assert_close(net.forward(x=x)["y"], x / np.sqrt(1e-5))
    train.freeze_bn(net, False)
    net.forward(x=x)
    assert net.params["y"][0].data.any() == (phase == caffe.TRAIN)


def test_freezing_a_graph_of_plain_operators(rng):
    x, mean, variance = dg.Tensor("x"), *(dg.Tensor(n, (2,)).Constant(4) for n in "mv")
    model = nn.Graph(x, ops.batch_norm(x, mean, variance=variance, eps=0))
    assert (list(model.state()), model.parameters()) == (["m", "v"], {})
    batch = normal(rng, 5, 2)
    batcher = train.Batcher(batch, np.zeros(5, int), 5)
    assert_close(train.run_minibatch(train.freeze_bn(model), batcher, True)[0], (batch - 4) / 2)


def test_purging_works_in_place_on_weights_and_statistics(case, capsys):
    view, filters = np.from_dlpack(case.bias), case.filters.get_value()
    case.bias.set_value([np.nan, np.inf, -np.inf])
    case.mean.set_value([1, np.nan, 2])
    assert train.purge_model_nan(case.net, 5, 6, 7, verbose=True) is None
    assert (view.tolist(), case.mean.get_value().tolist()) == ([5, 6, 7], [1, 5, 2])
    np.testing.assert_array_equal(case.filters.get_value(), filters)
    assert capsys.readouterr().out.splitlines() == [
        f"{case.mean.name} : Overwritten 1 values...",
        f"{case.bias.name} : Overwritten 3 values...",
    ]


@pytest.mark.parametrize("scheme", ["orthogonal", "normal", "xavier"])
def test_init_weights_redraws_only_matrices_that_train(case, scheme):
    train.set_lr_mult(case.net, "fc/weight", 0)
    kept = {x: x.get_value() for x in (case.matrix, case.bias, case.gamma, case.mean)}
    filters = case.filters.get_value()
    train.init_weights(case.net, scheme)
    for x, value in kept.items():
        np.testing.assert_array_equal(x.get_value(), value)
    assert (case.filters.get_value() != filters).all()
    with pytest.raises(ArgumentError, match="'orthogonal', 'normal', 'xavier'"):
        train.init_weights(case.net, "he")


def test_the_schemes():
    model = nn.Conv2d(30, 50, 3)
    for scheme, std in [("normal", 0.01), ("xavier", np.sqrt(2 / (270 + 450)))]:
        train.init_weights(model, scheme)
        assert model.weight.get_value().std() == pytest.approx(std, 0.03)
    train.init_weights(model)
    rows = model.weight.get_value().reshape(50, -1)
    assert_close(rows @ rows.T, np.eye(50))


def test_packed_weights_are_drawn_gate_by_gate_and_a_forks_scales_stay(tmp_path):
    lstm = nn.LSTM(3, 3)
    lstm.weights.Constant(1)
    train.init_weights(lstm)
    for gate in range(8):
        matrix = lstm.get_param(0, gate, "matrix")
        assert_close(matrix @ matrix.T, np.eye(3))
        assert (lstm.get_param(0, gate, "bias") == 1).all()
    settings = "bn_param { slope_filler { value: 1 } }"
    net = make_net(tmp_path, inputs(x=(1, 2, 3, 3)) + layer("BN", "x", "y", settings))
    train.init_weights(net, "normal")
    assert (net.params["y"][0].data == 1).all()


def test_counts_and_the_listing(case, tmp_path, capsys):
    learnable, statistics = 57 + 6 + 39, 7 if case.kind == "caffe" else 6
    total = train.total_param_num(case.net)
    assert (total, type(total)) == (learnable + statistics, int)
    assert train.model_size(case.net) == learnable
    assert train.model_size(train.set_lr_mult(case.net, "fc", 0)) == learnable - 39
    train.model_size(nn.Dense(100, 29))
    assert capsys.readouterr().out.splitlines()[-1] == "Network has  2 K params"

    text = train.net_info(case.net, tmp_path / "info.txt")
    first = f"Total Param Number: {total}\nParams:\n\t{case.filters.name}: (3, 2, 3, 3), 54\n"
    assert text.startswith(first)
    assert text.endswith(str(case.net))
    assert "\n  conv1: Conv" in text
    assert (tmp_path / "info.txt").read_text() == text


def test_a_variable_with_no_value_is_not_passed_over_in_silence():
    model = nn.Dense(2, 3)
    model.late = dg.Tensor("late")
    train.purge_model_nan(model)
    with pytest.warns(UserWarning, match="not counted.*late"):
        assert train.total_param_num(model) == 9


def test_a_walk_visits_each_part_once_at_any_depth():
    shared, seen = nn.Dense(1, 1), []
    inner = nn.Sequential(shared, ops.relu)
    model = outer = nn.Sequential(inner, shared)
    train.recursive_visit(model, lambda part, into: into.append(part), into=seen)
    assert seen == [model, inner, shared]
    for _ in range(2000):
        outer = nn.Sequential(outer)
    train.recursive_visit(outer, seen.append)
    assert len(seen) == 2006


def test_a_subclass_may_shadow_public_names_and_splits_are_no_parts(tmp_path):
    class Shadowing(caffe.Net):
        state = parameters = children = __call__ = None

    shared = 'param { name: "w" }'
    text = inputs(x=(1, 2)) + dense("x", "a", 2, outside=shared)
    (tmp_path / "net.prototxt").write_text(text + dense("x", "b", 2, outside=shared))
    net, seen = Shadowing(tmp_path / "net.prototxt", caffe.TEST), []
    train.recursive_visit(net, seen.append)
    assert seen == [net, *map(net.layer_dict.get, ["input", "a", "b"])]
    assert train.total_param_num(net) == 8
    assert train.set_lr_mult(net, "b/weight", 0).params["a"][0].tensor.lr_mult == 0
    scores, _ = train.run_minibatch(net, train.Batcher([[0.0, 0.0]], [0], 1))
    assert_close(scores[0], net.params["a"][1].data)
