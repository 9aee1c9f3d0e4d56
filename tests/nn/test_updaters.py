"""Updaters against their formulas."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.errors import GraphError, ShapeError
from dragonlite.kernels.trace import statistics
from tests.support.graphs import assert_close, normal


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1},
        {"weight_decay": 0.1, "regularization": "L1"},
        {"clip_gradient": 3.5, "scale_gradient": 0.5, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_sgd(options, backend, rng):
    values, multiples = [normal(rng, 3, 7), normal(rng, 5), normal(rng)], [(1, 1), (2, 0), (0.5, 3)]
    weights = [dg.Tensor("w", np.shape(value)).set_value(value) for value in values]
    cost = sum((w * w).sum() for w in weights) / 2
    sgd = dg.updaters.SGD(0.1, 0.8, **options)
    for w, multiple in zip(weights, multiples, strict=True):
        sgd.append((w, dg.grad(cost, w)), *multiple)
    step, history = dg.function([], cost, updater=sgd), [0, 0, 0]

    for _ in range(20):
        norm = np.sqrt(sum(np.sum(value**2) for value in values))
        assert_close(step(), norm**2 / 2)
        scale = min(options.get("clip_gradient", norm) / norm, 1) * options.get("scale_gradient", 1)
        for i, (value, (lr_mult, decay_mult)) in enumerate(zip(values, multiples, strict=True)):
            decay = np.sign(value) if "regularization" in options else value
            slope = value * scale + options.get("weight_decay", 0) * decay_mult * decay
            history[i] = 0.8 * history[i] + 0.1 * lr_mult * slope
            values[i] = value - history[i]
            assert_close(weights[i].get_value(), values[i])


def nesterov(w, g, h, t):
    h[0] = 0.8 * h[0] + 0.1 * g
    return w - (0.8 * h[0] + 0.1 * g)


def adagrad(w, g, h, t):
    h[0] += g**2
    return w - 0.1 * g / (np.sqrt(h[0]) + 1e-3)


def rmsprop(w, g, h, t):
    h[0] = 0.7 * h[0] + 0.3 * g**2
    return w - 0.1 * g / (np.sqrt(h[0]) + 1e-3)


def adadelta(w, g, h, t):
    h[0] = 0.7 * h[0] + 0.3 * g**2
    step = g * np.sqrt(h[1] + 1e-3) / np.sqrt(h[0] + 1e-3)
    h[1] = 0.7 * h[1] + 0.3 * step**2
    return w - 0.1 * step


def adam(w, g, h, t):
    h[:] = 0.8 * h[0] + 0.2 * g, 0.9 * h[1] + 0.1 * g**2
    return w - 0.1 * np.sqrt(1 - 0.9**t) / (1 - 0.8**t) * h[0] / (np.sqrt(h[1]) + 1e-3)


RULES = {
    "Nesterov": (nesterov, 0.8),
    "AdaGrad": (adagrad, 1e-3),
    "RMSProp": (rmsprop, 0.7, 1e-3),
    "AdaDelta": (adadelta, 0.7, 1e-3),
    "Adam": (adam, 0.8, 0.9, 1e-3),
    "AdamW": (adam, 0.8, 0.9, 1e-3),
}


@pytest.mark.parametrize("name", RULES)
def test_twenty_steps_of_each_other_rule(name, backend, rng):
    (formula, *settings), value, history = RULES[name], normal(rng, 3, 7), np.zeros((2, 3, 7))
    w, slope = dg.Tensor("w", (3, 7)).set_value(value), dg.Tensor("slope", (3, 7))
    updater = getattr(dg.updaters, name)(0.1, *settings, weight_decay=0.2)
    updater.append((w, dg.grad(w * slope, w)))
    step = dg.function(slope, updater=updater)
    for t in range(1, 21):
        step(g := normal(rng, 3, 7))
        if name == "AdamW":
            value = formula(value * (1 - 0.1 * 0.2), g, history, t)
        else:
            value = formula(value, g + 0.2 * value, history, t)
        assert_close(w.get_value(), value)


@pytest.fixture
def descent():
    """A weight whose gradient is 1, and its updater."""
    w, sgd = dg.Tensor("w", (1,)).Constant(0), dg.updaters.SGD(1, momentum=0)
    sgd.append((w, dg.grad(w.sum(), w)))
    return w, sgd


def test_a_new_rate_needs_no_compiling(descent):
    w, sgd = descent
    step = dg.function(updater=sgd)
    step()
    traced, sgd.base_lr = statistics.traced, 10
    step()
    assert (w.get_value(), statistics.traced) == (-11, traced)


def test_a_new_rate_reaches_every_function_of_the_updater(descent):
    w, sgd = descent
    steps = [dg.function(updater=sgd) for _ in range(2)]
    for sgd.base_lr in (1, 10):
        for step in steps:
            step()
    assert w.get_value() == -22


def test_clipping_and_regularization_can_be_changed_between_steps(descent):
    w, sgd = descent
    step = dg.function(updater=sgd)
    step()
    sgd.clip_gradient = 0.25
    step()
    assert w.get_value() == -1.25
    sgd.regularization, sgd.weight_decay = "L1", 1
    step()
    assert w.get_value() == -0.5


def test_a_weight_appended_later_is_trained_too(descent):
    w, sgd = descent
    step = dg.function(updater=sgd)
    step()
    late = dg.Tensor("late", (1,)).Constant(0)
    sgd.append((late, dg.grad(late * 3, late)))
    step()
    assert (w.get_value(), late.get_value()) == (-2, -3)


def test_mistakes(descent):
    w, sgd = descent
    with pytest.raises(GraphError, match="already"):
        sgd.append((w, w))
    with pytest.raises(GraphError, match="one pair"):
        sgd.append(w)
    sgd.append((dg.Tensor("wide", (2,)).Constant(), w * 1))
    with pytest.raises(ShapeError, match="its own gradient"):
        dg.function(updater=sgd)()


@pytest.mark.parametrize("container", [dict, dict.values, list])
def test_weights_given_in_place_of_the_rate_are_refused(container):
    with pytest.raises(GraphError, match="first argument is its rate"):
        dg.updaters.Adam(container(dg.nn.Dense(2, 3).parameters()))


def test_another_librarys_option_gets_the_list_of_ours():
    with pytest.raises(TypeError, match=r"(?s)Adam has no option 'lr'.*base_lr, beta1"):
        dg.updaters.Adam(lr=0.1)


def test_an_updater_with_nothing_to_train_warns(reference):
    step = dg.function([], dg.shared(2.0) ** 2, updater=dg.updaters.SGD(0.1))
    with pytest.warns(UserWarning, match="nothing to train") as caught:
        assert step() == 4
    assert caught[0].filename == __file__
