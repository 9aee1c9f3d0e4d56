"""Scripts that would not do what they appear to. Each works, warns or raises."""

import copy
import functools
import math
import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dragonlite as dg
from dragonlite import Tensor, nn, ops, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_equality_is_a_mask_in_a_graph_and_identity_in_python(reference):
    a, b = Tensor("a"), Tensor("b")
    masks = dg.function([a, b], [a != 0, (a == b) * 2.0, np.float32([0, 2]) == a, (b != b).sum()])
    assert [x.tolist() for x in masks([0, 1], [0, np.nan])] == [[0, 1], [2, 0], [1, 0], 1]
    assert a == a and a != b and [a, b].index(b) == 1 and a not in (None, 0, "a", b)


@pytest.mark.parametrize("wide", [np.eye(2), dg.constant(np.eye(2)).T])
def test_a_float64_array_does_not_widen_in_silence(wide):
    x = Tensor(shape=(2, 2))
    for combine in (x.__add__, x.__matmul__):
        with pytest.warns(UserWarning, match="float64") as seen:
            combine(wide)
        assert seen[0].filename == __file__
    assert (x.astype("float64") + wide).dtype == np.float64


def test_a_layer_that_the_model_does_not_hold():
    stray = nn.Dense(2, 2, name="stray")
    model = nn.Sequential(nn.Dense(2, 2), lambda x: stray(x))
    with pytest.warns(UserWarning, match="stray/weight"):
        model(Tensor("x"))
    nn.Sequential(nn.Dense(2, 2))(stray(Tensor("x")))


def test_transposed_labels():
    batch, steps = Tensor(shape=(None, None)).shape
    scores = Tensor(shape=(batch, steps, 3))
    with pytest.warns(UserWarning, match="transpose"):
        ops.softmax_cross_entropy(scores, Tensor(shape=(steps, batch)), axis=-1)
    for shape in ((batch, steps), (batch * steps,), (batch, 1, steps), (None, None)):
        ops.softmax_cross_entropy(scores, Tensor(shape=shape), axis=-1)


@pytest.mark.parametrize(
    ("make", "name", "remedy"),
    [
        (dg.updaters.Adam, "lr", "base_lr"),
        (dg.updaters.Adam, "momentum", "beta1"),
        (lambda: nn.BatchNorm(2), "momentun", "momentum"),
        (lambda: nn.LSTM(2, 2), "training", "no setting"),
        (Tensor, "requires_grad", "lr_mult"),
    ],
)
def test_a_setting_that_does_not_exist(make, name, remedy):
    made = make()
    with pytest.warns(UserWarning, match=remedy):
        setattr(made, name, 0)
    assert getattr(made, name) == 0


def test_an_updater_that_trains_a_head_since_replaced(reference):
    x, body, old, new = Tensor("x"), *(nn.Dense(2, 2) for _ in range(3))
    cost, sgd = old(body(x)).sum(), dg.updaters.SGD()
    for w in (body.weight, old.weight):
        sgd.append((w, dg.grad(cost, w)))
    dg.function(x, body(x), updater=sgd)(np.ones((1, 2)))
    with pytest.warns(UserWarning, match="new updater"):
        dg.function(x, new(body(x)).sum(), updater=sgd)(np.ones((1, 2)))


def test_a_gradient_that_is_not_finite_changes_nothing(backend):
    w, count, x = dg.shared([0.0, 1.0], "w"), dg.shared(0), Tensor("x")
    cost, adam = ops.sqrt(w + x).sum(), dg.updaters.Adam(0.1)
    adam.append((w, dg.grad(cost, w)))
    step = dg.function(x, cost, updater=adam, updates={count: count + 1})
    with pytest.raises(FloatingPointError, match="gradient"):
        step([0, 0])
    assert (w.get_value().tolist(), count.get_value(), adam.iteration) == ([0, 1], 0, 0)
    step([1, 1])
    assert_allclose(w.get_value(), [-0.1, 0.9], 1e-5)


def batches(rng, width=4):
    return train.Batcher(rng.normal(size=(20, width)), rng.integers(3, size=20), 10)


def test_the_default_clip_warns_only_if_it_takes_over(rng, reference):
    train.run_data(nn.Dense(4, 3), dg.updaters.SGD(), batches(rng), trainable=True)
    large = functools.partial(train.run_data, nn.Dense(500, 3), dg.updaters.SGD(1e-4))
    with pytest.warns(UserWarning, match="grad_clip"):
        large(batches(rng, 500), trainable=True)
    large(batches(rng, 500), trainable=True, grad_clip=1)


def test_an_updater_without_trainable(rng, reference):
    model, sgd = nn.Dense(4, 3), dg.updaters.SGD()
    with pytest.warns(UserWarning, match="trainable=True"):
        train.run_data(model, sgd, batches(rng))
    train.run_data(model, sgd, batches(rng), trainable=True)
    train.run_data(model, sgd, batches(rng))


def test_the_accuracy_leaves_out_what_the_criterion_ignores(reference):
    criterion = functools.partial(ops.softmax_cross_entropy, ignore_label=-1)
    batcher = train.Batcher(np.eye(3)[[0, 1, 2, 2]], [0, 2, -1, -1], 4)
    assert train.run_data(nn.Sequential(ops.relu), None, batcher, criterion)[1] == 0.5


def test_a_copy_of_a_model_that_has_run_is_its_own(rng, reference):
    model, batcher = nn.Sequential(nn.Dense(4, 3), nn.BatchNorm(3)), batches(rng)
    before = train.run_data(model, None, batcher)
    twin = copy.deepcopy(model)
    train.run_data(model, dg.updaters.SGD(0.1), batcher, trainable=True, grad_clip=None)
    assert train.run_data(twin, None, batcher) == before != train.run_data(model, None, batcher)


@pytest.mark.parametrize(
    "formula",
    [
        *(lambda n: 1 / n, lambda n: n / 8, lambda n: 0.5 * n - 1.5, lambda n: n**-0.5),
        *(lambda n: n**2, lambda n: n % 3, lambda n: 9 % n, lambda n: n * np.int64(2)),
    ],
)
def test_arithmetic_on_a_free_size(formula, reference):
    x = Tensor(shape=(None,))
    assert_allclose(dg.function(x, x * formula(x.shape[0]))(np.ones(4)), formula(4))


@pytest.mark.parametrize("needs_a_number", [range, math.sqrt, int])
def test_a_free_size_is_no_python_number(needs_a_number):
    with pytest.raises(dg.Error, match="varies"):
        needs_a_number(Tensor(shape=(None,)).shape[0])


@pytest.mark.parametrize(
    "cut", [np.s_[1:-1], np.s_[::-1], np.s_[-300::], np.s_[1 : sys.maxsize : 2]]
)
def test_formulas_of_many_slices_stay_short(cut, reference, tmp_path):
    x = y = Tensor(shape=(None,))
    values = expected = np.arange(200, dtype=np.float32)
    for _ in range(40):
        y, expected = y[cut][1:], expected[cut][1:]
    assert len(str(y.shape)) < 500
    dg.function(x, y).save(tmp_path / "f")
    assert_array_equal(dg.load_function(tmp_path / "f")(values), expected)


def saver_after(root, model, *losses):
    saver = train.SaveManager(root)
    for loss in losses:
        model.bias.set_value([loss])
        saver.update(model, loss, None, loss, None)
    return saver


def test_restarts_keep_the_best_of_the_earlier_runs(tmp_path):
    root, model = f"{tmp_path}/run_", nn.Dense(1, 1)
    saver_after(root, model, 3, 1, 2)
    for losses in ([5, 4], [9]):
        with pytest.warns(UserWarning, match="run_previous_weights"):
            saver_after(root, model, *losses)
    earlier = train.SaveManager(f"{root}previous_")
    earlier.load(model)
    assert (earlier.vl, model.bias.get_value()) == ([3, 1, 2], 1)


@pytest.mark.parametrize("renames", range(5))
def test_a_kill_between_the_files_keeps_the_weights_with_their_loss(tmp_path, monkeypatch, renames):
    root, model = f"{tmp_path}/run_", nn.Dense(1, 1)
    saver, turns, replace = saver_after(root, model, 5), iter(range(renames)), os.replace
    model.bias.set_value([1])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            os, "replace", lambda *x: sys.exit() if next(turns, None) is None else replace(*x)
        )
        saver.update(model, 1, 0, 1, 0)
    resumed = train.SaveManager(root)
    resumed.load(model)
    assert min(resumed.vl) == model.bias.get_value() == (1 if renames else 5)


def test_a_log_can_go_on_after_a_row_that_was_cut_short(tmp_path):
    path = tmp_path / "log.csv"
    for step in (1, 2):
        with train.MetricLogger(["step", "file"], ["%d", "%s"], path, append=True) as log:
            log.log(step=step, file="caf\udce9")
        path.write_bytes(path.read_bytes().rstrip())
    assert path.read_text().split() == ["step,file", r"1,caf\udce9", r"2,caf\udce9"]
    with pytest.raises(dg.Error, match="columns"):
        train.MetricLogger(["loss"], ["%g"], path, append=True)
