"""Scripts, from declaring tensors to fetching results."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.errors import (
    BadIndexError,
    DeviceError,
    DTypeError,
    GraphError,
    NonFiniteError,
    ShapeError,
)
from dragonlite.kernels.trace import statistics
from tests.support import formulas
from tests.support.graphs import assert_close, normal


def this_line():
    return inspect.currentframe().f_back.f_lineno


def test_softmax_regression_from_start_to_finish(backend, rng):
    images, targets = normal(rng, 6, 784), rng.integers(10, size=6)
    runs = backend.runs

    x = dg.Tensor("x").Variable()
    labels = dg.Tensor("labels", dtype="int64").Variable()
    w = dg.Tensor("w", shape=(784, 10)).Normal(0, 0.01)
    b = dg.Tensor("b", shape=(10,)).Constant(0)
    loss = dg.ops.softmax_cross_entropy(x @ w + b, labels)
    dw, db = dg.grad(loss, [w, b])

    sgd = dg.updaters.SGD(base_lr=0.1, momentum=0.9)
    sgd.append((w, dw))
    sgd.append((b, db), decay_mult=0)
    step = dg.function([x, labels], loss, updater=sgd)
    start = w.get_value()
    value = step(images, targets)

    errors = (formulas.softmax(images @ start) - np.eye(10)[targets]) / 6
    assert backend.runs > runs
    assert (dw.name, db.name) == ("w_grad", "b_grad")
    assert_close(value, formulas.cross_entropy(images @ start, targets))
    assert_close(dg.Tensor.Ref("w_grad").get_value(), images.T @ errors)
    assert_close(dg.Tensor.Ref("w").get_value(), start - 0.1 * images.T @ errors)
    assert_close(b.get_value(), -0.1 * errors.sum(0))


def test_named_gradients_are_those_of_the_last_call(backend):
    x, w = dg.Tensor("x"), dg.Tensor("w", (2,)).Constant(3)
    cost = (x * w * w).sum()
    dg.grad(cost, [w, x])
    run = dg.function(x, cost)
    run([5, 5])
    run([1, 2])
    w.set_value([0, 0])
    assert dg.Tensor.Ref("w_grad").get_value().tolist() == [6, 12]
    assert dg.Tensor.Ref("x_grad").get_value().tolist() == [9, 9]


@pytest.mark.parametrize("shape", [None, (None, 2)])
def test_any_tensor_can_be_an_input(shape, backend):
    x = dg.Tensor("x", shape)
    early, late = dg.Tensor("early", (2, 2)).Constant(1), dg.Tensor("late", (2,)).Constant(3)
    hidden = ops.tanh(x @ early)
    cost = (hidden * late).sum()
    _, late_grad = dg.grad(cost, [early, late])
    assert dg.function(hidden, cost)([[1, 2]]) == 9
    assert late_grad.get_value().tolist() == [1, 2]
    assert dg.function([hidden, late], dg.grad(cost, hidden))([[1, 2]], [4, 5]).tolist() == [[4, 5]]


def test_an_input_hides_the_weights_behind_it(backend):
    w = dg.Tensor("w").set_value([1, 2])
    hidden = w * 2
    cost = (hidden * hidden).sum()
    dg.grad(cost, w)
    assert dg.function(hidden, cost)([3, 4]) == 25


def test_results_are_copies_and_follow_the_form_of_the_outputs(backend):
    x = dg.Tensor("x")
    run = dg.function(x, [x, x + 1])
    first = run([1])
    run([5])
    assert [value.tolist() for value in first] == [[1], [2]]
    assert dg.function(x)([1]) is None


def test_ranks_channels_and_broadcasting_may_change_between_calls(backend, rng):
    a, b = dg.Tensor("a"), dg.Tensor("b")
    run = dg.function([a, b], a * b)
    for shapes in [[(2, 3)] * 2, [(2, 5)] * 2, [(4,), ()], [(1, 3), (2, 1)], [(0, 3), (3,)]]:
        left, right = (normal(rng, *shape) for shape in shapes)
        assert_close(run(left, right), left * right)


def test_new_sizes_trace_no_kernel(compiled, rng):
    x, w = dg.Tensor("x"), dg.Tensor("w", (2, 3, 3, 3)).Normal()
    run = dg.function(x, ops.conv2d(x, w))
    run(normal(rng, 1, 3, 5, 5))
    traced = statistics.traced
    for size in range(3, 8):
        array = normal(rng, size - 2, 3, size, 11 - size)
        assert_close(run(array), formulas.conv(array, w.get_value()))
    assert statistics.traced == traced


def test_one_function_serves_several_threads():
    x = dg.Tensor("x")
    run = dg.function(x, x * 2)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: run(np.full(50_000 + n, n)), range(60)))
    assert [set(result.tolist()) for result in results] == [{2 * n} for n in range(60)]


def test_the_device_comes_from_the_scope_and_then_the_environment(monkeypatch):
    x = dg.Tensor("x")
    with dg.device_scope("reference"):
        scoped = x + 1
    assert dg.function(x, scoped).backend.name == "reference"
    assert dg.function(x, x + 1).backend.name == "cpu"
    monkeypatch.setenv("DRAGONLITE_DEVICE", "reference")
    assert dg.function(x, x + 1).backend.name == "reference"
    monkeypatch.setenv("DRAGONLITE_DEVICE", "gpu:first")
    with pytest.raises(DeviceError, match="DRAGONLITE_DEVICE"):
        dg.function(x, x + 1)


def test_values_follow_a_tensor_from_device_to_device(compiled):
    w = dg.Tensor("w", (2,)).Constant(1)
    sgd = dg.updaters.SGD(1, momentum=0)
    sgd.append((w, dg.grad(w.sum(), w)))
    here = dg.function(updater=sgd)
    with dg.device_scope("reference"):
        there = dg.function(updater=sgd)
    for step in (here, there, here, here, there):
        step()
    assert w.get_value().tolist() == [-4, -4]


def two_dropout_draws():
    dg.set_random_seed(7)
    x = dg.Tensor("x")
    run = dg.function(x, ops.dropout(x, 0.25))
    return np.array([run(np.full((9, 5, 41), 3)) for _ in range(2)])


def test_dropout_draws_the_same_on_every_back_end(compiled):
    draws = two_dropout_draws()
    with dg.device_scope("reference"):
        np.testing.assert_array_equal(draws, two_dropout_draws())
    assert set(draws.ravel()) == {0, 4}
    assert (draws == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (draws == 0).all(0).mean() == pytest.approx(0.25**2, abs=0.02)


def test_a_gradient_fetched_later_has_the_mask_of_its_call(backend):
    x = dg.Tensor("x")
    y = ops.dropout(x)
    slope = dg.grad(y, x)
    np.testing.assert_array_equal(dg.function(x, y)(np.ones(50)), slope.get_value())


def test_dropout_does_nothing_in_the_test_phase():
    x = dg.Tensor("x")
    with dg.phase_scope("TEST"):
        assert ops.dropout(x) is x


def classifier(name="w", returns_loss=True):
    x, labels, w = dg.Tensor("x"), dg.Tensor("labels"), dg.Tensor(name, (2, 3)).Constant(1)
    loss = ops.softmax_cross_entropy(x @ w, labels)
    sgd = dg.updaters.SGD(0.1)
    sgd.append((w, dg.grad(loss, w)))
    return w, dg.function([x, labels], loss if returns_loss else None, updater=sgd)


@pytest.mark.parametrize(
    ("label", "message"),
    [(3, "label 3 is out"), (-1, "label -1 is out"), (1e20, r"1e\+20"), (np.nan, "not a finite")],
)
def test_a_bad_label_stops_the_update(label, message, backend):
    w, step = classifier()
    with pytest.raises(BadIndexError, match=rf"test_function\.py:\d+: .*{message}.*3 classes"):
        step(np.ones((2, 2)), [0, label])
    assert (w.get_value() == 1).all()
    assert step(np.ones((2, 2)), [0, 2]) == pytest.approx(np.log(3))


@pytest.mark.parametrize("options", [{}, {"name": None}, {"returns_loss": False}], ids=str)
def test_a_nan_loss_leaves_the_weights_alone(options, backend):
    w, step = classifier(**options)
    with pytest.raises(NonFiniteError, match="not updated"):
        step([[np.nan, 1]], [0])
    assert (w.get_value() == 1).all()
    step([[1, 1]], [0])
    assert_close(w.get_value()[0], 1 + 0.1 * (np.array([1, 0, 0]) - 1 / 3))


@pytest.mark.parametrize("shape", [None, (2,)])
def test_a_disconnected_gradient_names_the_tensor(shape):
    x, w = dg.Tensor("x", shape), dg.Tensor("w", (2,)).Constant()
    with pytest.raises(GraphError, match="does not depend on tensor 'w'"):
        dg.function(x, dg.grad(x + ops.stop_gradient(w), w))([1, 2])


def test_integers_have_no_gradient():
    n = dg.Tensor("n", (2,), "int32")
    with pytest.raises(DTypeError, match="'n' has dtype int32"):
        dg.grad(n * 0.5, n)


@pytest.mark.parametrize("shape", [None, (None, None)])
def test_a_shape_error_at_a_call_gives_the_line_that_built_the_node(shape):
    x, w = dg.Tensor("x", shape), dg.Tensor("w", (3, 2)).Constant(1)
    y, line = x @ w, this_line()
    run = dg.function(x, y + 1)
    with pytest.raises(ShapeError, match=rf"function\.py:{line}: .*\(5, 4\) and \(3, 2\)"):
        run(np.ones((5, 4)))
    assert run(np.ones((1, 3))).tolist() == [[4, 4]]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: dg.function(x, x)(), DTypeError, r"takes 1 arguments \(x\), got 0"),
        (lambda x: dg.function(x, x)([1]), ShapeError, r"'x' has shape \(1,\).*\(2,\)"),
        (lambda x: dg.function(x, x)(["a", "b"]), DTypeError, "array of numbers"),
        (lambda x: dg.function([], x + 1)(), GraphError, "'x' has no value"),
        (
            lambda x: dg.function(x, x * dg.Tensor("z", (None,)).shape[0])([1, 2]),
            GraphError,
            r"do not determine the size z\.shape\[0\]",
        ),
        (lambda x: dg.function([x, x], x), GraphError, "listed twice"),
        (lambda x: dg.function(x, [1]), DTypeError, "must be tensors"),
    ],
)
def test_mistakes_in_a_call(call, kind, message):
    with pytest.raises(kind, match=message):
        call(dg.Tensor("x", (2,)))


@pytest.mark.parametrize("shape", [None, (None, 2), (3, 2)])
def test_givens_replace_tensors_after_differentiation(shape, backend):
    x, w = dg.Tensor("x", shape), dg.Tensor("w", (2,)).Constant(2)
    cost = (x * w).mean(0).sum()
    data = dg.constant(np.arange(6.0).reshape(3, 2))
    value, slope = dg.function([], [cost, dg.grad(cost, w)], givens={x: data * w})()
    assert_close(value, 20.0)
    assert_close(slope, [4.0, 6.0])


def test_a_given_of_another_shape_is_refused():
    x = dg.Tensor("x", (None, 2))
    with pytest.raises(ShapeError, match=r"shape \(3,\) cannot stand for"):
        dg.function([], x + 1, givens=[(x, dg.constant([1, 2, 3]))])()
    with pytest.raises(GraphError, match="computed from itself"):
        dg.function([], x + 1, givens=[(x, x * 2)])()


def test_updates_all_read_the_old_values(backend):
    a, b = dg.Tensor("a", (), "int64").Constant(0), dg.Tensor("b").set_value(1)
    x = dg.Tensor("x")
    step = dg.function(x, a, updates={a: b, b: a + b + x})
    assert [step(0) for _ in range(7)] == [0, 1, 1, 2, 3, 5, 8]
    with pytest.raises(ShapeError, match=r"shape \(\) cannot be updated with .* \(2,\)"):
        step([1, 2])
    with pytest.raises(GraphError, match="not a variable"):
        dg.function(x, updates={a + 1: a})(0)


def test_several_costs_are_summed_and_a_second_gradient_gets_a_name_of_its_own(backend):
    w = dg.Tensor("w", (2,)).Constant(3)
    squares, doubled = w * w, (w * 2).sum()
    both, one = dg.grad([squares, doubled], w), dg.grad(doubled, (w,))
    assert (both.name, one[0].name, type(one)) == ("w_grad", "w_grad_1", tuple)
    dg.function([], doubled)()
    assert (both.get_value().tolist(), one[0].get_value().tolist()) == ([8, 8], [2, 2])


def test_an_array_operand_of_a_tensor_with_no_shape(backend):
    x = dg.Tensor("x")
    assert dg.function(x, x + np.array([1, 2]))([1, 1]).tolist() == [2, 3]


def test_a_gradient_penalty_through_convolutions_trains(backend, rng):
    x = dg.Tensor("x")
    filters = [dg.Tensor(f"w{i}", (4, c, 3, 3)).Normal(0, 0.5) for i, c in enumerate([2, 4])]
    score = ops.conv2d(ops.tanh(ops.conv2d(x, filters[0], pad=1)), filters[1], stride=2)
    slope = dg.grad(score, x)
    excess = ops.sqrt((slope * slope).sum((1, 2, 3))) - 1
    penalty = (excess * excess).mean()
    adam = dg.updaters.Adam(0.03)
    for pair in zip(filters, dg.grad(penalty, filters), strict=True):
        adam.append(pair)
    step, images = dg.function(x, penalty, updater=adam), normal(rng, 3, 2, 5, 5)
    first, *_, last = (step(images) for _ in range(30))
    assert last < first / 10
