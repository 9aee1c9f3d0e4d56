"""Uses that are unusual but fair, where the parts of a function meet."""

import collections
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.errors import BadIndexError, DTypeError, GraphError, NonFiniteError, ShapeError
from tests.support.graphs import assert_close, normal
from tests.support.hooks import hook


def test_a_chain_of_thousands_of_operators_needs_no_recursion():
    def chain(y):
        for number in range(1000):
            y = -(y.T + 0.5).copy() if number % 100 else y * np.float32([1, 1.5])
        return y

    x = dg.Tensor("x")
    y = chain(x)
    value, slope = dg.function(x, [y, dg.grad(y, x)])([1, 1])
    assert_close(value, chain(np.ones(2, np.float32)))
    assert_close(slope, [1, 1.5**10])


def test_a_given_is_read_in_place_of_a_variable_that_is_still_updated(backend):
    early, w = dg.Tensor.Ref("other"), dg.shared(1.0, "w")
    run = dg.function([], w * 2, givens={dg.Tensor.Ref("w"): early}, updates={w: w + 1})
    dg.shared(5.0, "other")
    assert (run(), w.get_value()) == (10, 6)


def test_an_accumulated_gradient_is_applied_before_it_is_cleared(backend):
    w, total, sgd = dg.shared([1.0]), dg.shared([4.0]), dg.updaters.SGD(1, momentum=0)
    sgd.append((w, total))
    dg.function(updater=sgd, updates={total: total * 0})()
    assert (w.get_value(), total.get_value()) == (-3, 0)


@pytest.mark.parametrize(
    ("value", "label", "kind"), [(1, 5, BadIndexError), (np.nan, 0, NonFiniteError)]
)
def test_a_bad_batch_changes_no_state(value, label, kind, backend):
    x, labels, count = dg.Tensor("x"), dg.Tensor("labels"), dg.shared(0)
    norm, sgd = dg.nn.BatchNorm(2), dg.updaters.SGD()
    loss = ops.softmax_cross_entropy(norm(x), labels)
    sgd.append((norm.bias, dg.grad(loss, norm.bias)))
    step = dg.function([x, labels], loss, updater=sgd, updates={count: count + 1})
    with pytest.raises(kind):
        step([[value, 2], [3, 4]], [label, 0])
    assert (count.get_value(), norm.mean.get_value().tolist()) == (0, [0, 0])
    step([[1, 2], [3, 4]], [1, 0])
    assert count.get_value() == 1
    assert_close(norm.mean.get_value(), [0.2, 0.3])


def test_inputs_whose_sizes_contradict_each_other_are_refused(backend):
    x, w = dg.Tensor("x", (None, 1, None, None)), dg.Tensor("w", (1, 1, 3, 3)).Constant(1)
    y = ops.conv2d(x, w, stride=2)
    run = dg.function([x, y], y + ops.conv2d(x, w * 2, stride=2))
    assert (run(np.ones((1, 1, 5, 5)), np.ones((1, 1, 2, 2))) == 19).all()
    with pytest.raises(ShapeError, match=r"has shape \(1, 1, 9, 9\)"):
        run(np.ones((1, 1, 5, 5)), np.ones((1, 1, 9, 9)))


def test_a_python_operator_between_two_calls_of_a_batch_norm_runs_once(rng, reference):
    calls, norm, x = [], dg.nn.BatchNorm(2, momentum=0.5), dg.Tensor("x")
    shift = ops.python_operator(lambda a: calls.append(a) or a + 4)
    batch = normal(rng, 6, 2)
    dg.function(x, norm(shift(norm(x))))(batch)
    assert len(calls) == 1
    assert_close(norm.mean.get_value(), batch.mean(0) / 4 + 2)


def test_a_result_that_only_python_reads_is_checked_too():
    x = dg.Tensor("x", (None,))
    first, total = ops.python_operator(lambda a: a[:1]), ops.python_operator(np.sum, shape=())
    with pytest.raises(ShapeError, match=r"result of Python operator <lambda>.*\(1,\)"):
        dg.function(x, total(first(x)))([1, 2])


def test_gradients_mirror_a_dict(reference):
    model, x = dg.nn.Dense(2, 1, name="dense"), dg.constant([[1.0, 2.0]])
    slopes = dg.grad(model(x), model.parameters())
    assert list(slopes) == ["dense/weight", "dense/bias"]
    assert dg.function([], slopes["dense/weight"])().tolist() == [[1, 2]]
    assert len(dg.grad(model(x), model.parameters().values())) == 2


def test_a_deep_copy_of_a_model_has_weights_of_its_own(backend):
    model, x = dg.nn.Dense(2, 1, name="dense"), dg.constant([[1.0, 2.0]])
    model.weight.set_value([[1, 1]])
    assert dg.function([], model(x))() == 3
    twin = copy.deepcopy(model)
    twin.weight.set_value([[0, 1]])
    assert dg.function([], [model(x), twin(x)])() == [3, 2]
    assert dg.Tensor.Ref("dense/weight_1") is twin.weight
    with pytest.raises(GraphError, match="is computed, so it cannot be copied"):
        copy.deepcopy(x + 1)


def test_pickling_a_model_says_how_to_save_it():
    with pytest.raises(TypeError, match="SaveManager"):
        pickle.dumps(dg.nn.Dense(2, 1))


def test_hooks_see_a_named_tuple(reference):
    Pair = collections.namedtuple("Pair", "low high")

    class Bounds(dg.nn.Model):
        def build(self, x):
            return Pair(x - 1, x + 1)

    model, x = Bounds(), dg.Tensor("x")
    run = dg.function(x, model(x).high)
    hook("forward", lambda model, bottoms, tops: tops[::-1]).register(model)
    assert run([5]) == 4


def test_each_call_of_a_graph_model_has_its_own_dropout_mask(reference):
    x = dg.Tensor("x", (None,))
    model = dg.nn.Graph(x, ops.dropout(x))
    first, second = dg.function(x, [model(x), model(x)])(np.ones(64))
    assert (first != second).any()


@pytest.mark.parametrize("kind", [dg.nn.LSTM, dg.nn.GRU])
def test_a_gradient_penalty_through_a_hooked_recurrent_net(kind, backend, rng):
    rnn, x = kind(2, 3, dtype="float64"), dg.Tensor("x", dtype="float64")
    penalty = (dg.grad(rnn(x)[0] ** 2, x) ** 2).sum()
    run, moments = dg.function(x, [penalty, dg.grad(penalty, rnn.weights)]), []
    for moment in ("forward_pre", "forward"):
        hook(moment, lambda *_, moment=moment: moments.append(moment)).register(rnn)
    sequence, start = rng.standard_normal((3, 2, 2)), rnn.weights.get_value()
    direction, slope = rng.standard_normal(start.shape), run(sequence)[1]
    assert moments == ["forward_pre", "forward"]
    costs = []
    for distance in (1e-6, -1e-6):
        rnn.weights.set_value(start + distance * direction)
        costs.append(run(sequence)[0])
    assert slope @ direction == pytest.approx((costs[0] - costs[1]) / 2e-6, rel=1e-5)


def test_threads_train_in_workspaces_of_their_own():
    def train(target):
        with dg.Workspace().as_default():
            x, w, sgd = dg.Tensor("x"), dg.shared([0.0], "w"), dg.updaters.SGD(0.25, momentum=0)
            cost = ((w - x) ** 2).sum()
            sgd.append((w, dg.grad(cost, w)))
            step = dg.function(x, cost, updater=sgd)
            for _ in range(40):
                step([target])
            return dg.Tensor.Ref("w").get_value().item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(train, range(8))) == pytest.approx(range(8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dg.function(x, x, updater=dg.updaters.SGD), "updater cannot be <class"),
        (lambda x: dg.function(x, x, updates=x), "must be pairs of tensors"),
        (lambda x: dg.nn.LSTM(1.5, 3), "input_size must be a whole number"),
        (lambda x: dg.nn.LSTM(1, 3)([[[1.0]]]), "input of LSTM must be a tensor"),
        (lambda x: dg.nn.LSTM(1, 1)(x, (x, x)), "each tensor as an argument of its own"),
    ],
)
def test_arguments_of_the_wrong_type(call, message):
    with pytest.raises(DTypeError, match=message):
        call(dg.Tensor("x", (1, 1, 1)))
