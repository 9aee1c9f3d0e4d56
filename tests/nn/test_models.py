"""Models, hooks and Python operators in scripted graphs."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops, train
from dragonlite.errors import ArgumentError, GraphError, ShapeError, UnknownNameError
from tests.support.graphs import assert_close, normal
from tests.support.hooks import hook


class Linear(dg.nn.Model):
    def __init__(self, inputs, outputs, name=None):
        self.weight = dg.Tensor(name, (inputs, outputs)).Normal()

    def build(self, x):
        return ops.tanh(x @ self.weight)


class Stack(dg.nn.Model):
    def __init__(self):
        self.layers = [Linear(3, 4, "first"), Linear(4, 2)]
        self.again = self.layers[0]

    def build(self, x):
        return self.layers[1](self.layers[0](x))


@pytest.fixture(params=[None, (None, 3)], ids=["no shape", "shaped"])
def x(request):
    return dg.Tensor("x", request.param)


def test_state_has_each_variable_once():
    model = Stack()
    model.offset = dg.constant([1.0])
    model.count = dg.Tensor("count", (1,)).Constant()
    model.count.trainable = False
    assert list(model.state()) == ["count", "first", "layers/1/weight"]
    assert list(model.parameters()) == ["first", "layers/1/weight"]
    assert list(model.children()) == ["layers/0", "layers/1", "again"]


def test_hooks_reach_a_function_that_was_compiled_before(x, backend, rng):
    model, batch, seen = Stack(), normal(rng, 5, 3), []
    first, second = (layer.weight for layer in model.layers)
    y = model(x)
    run = dg.function(x, [y, *dg.grad(y, [x, first, second])])
    plain = run(batch)

    def note(layer, *arrays):
        seen.append((layer, *arrays))

    moments = ["backward", "forward", "forward_pre"]
    handles = [hook(moment, note).register(model.layers[0]) for moment in moments]
    for hooked, expected in zip(run(batch), plain, strict=True):
        assert_close(hooked, expected)
    (_, (bottom,)), (layer, _, (top,)), (_, (bottom_diff,), (top_diff,)) = seen
    assert layer is model.layers[0]
    assert_close(bottom, batch)
    assert_close(top, np.tanh(batch @ first.get_value()))
    assert_close(top_diff, (1 - plain[0] ** 2) @ second.get_value().T)
    assert_close(bottom_diff, plain[1])

    for handle in handles:
        handle.remove()
    run(batch)
    assert len(seen) == 3


def test_what_hooks_return_replaces_the_arrays(x, backend, rng):
    model, batch = Linear(3, 2), normal(rng, 4, 3)
    y = model(x)
    run, w = dg.function(x, [y, dg.grad(y, x)]), model.weight.get_value()
    hook("forward_pre", lambda layer, bottoms: bottoms[0] * 2).register(model)
    hook("forward", lambda layer, bottoms, tops: tops[0] + 1).register(model)
    hook("forward", lambda layer, bottoms, tops: (tops[0] * 3,)).register(model)
    hook("backward", lambda layer, diffs, top_diffs: -diffs[0]).register(model)
    inner = np.tanh(2 * batch @ w)
    value, slope = run(batch)
    assert_close(value, (inner + 1) * 3)
    assert_close(slope, -(1 - inner**2) @ w.T)
    with (
        hook("forward", lambda *_: np.zeros(1)).register(model),
        pytest.raises(ShapeError, match=r"returned arrays of shapes \[\(1,\)\]"),
    ):
        run(batch)


def test_nested_backward_hooks_fire_once_each_though_the_input_needs_no_gradient(x, rng):
    model, fired = Stack(), []
    y = model(x)
    run = dg.function(x, dg.grad(y, model.layers[0].weight))
    batch = normal(rng, 2, 3)
    plain = run(batch)
    for name, target in [("whole", model), ("first", model.layers[0]), ("last", model.layers[1])]:
        hook("backward", lambda *_, name=name: fired.append(name)).register(target)
        fired.clear()
        assert_close(run(batch), plain)
    assert fired == ["last", "first", "whole"]


def test_a_hook_on_a_tensor(x):
    hidden, diffs = x * 2, []
    cost = (hidden * hidden).sum()
    run = dg.function(x, [cost, dg.grad(cost, x)])
    hook("forward", lambda tensor, bottoms, tops: tops[0] + 1).register(hidden)
    hook("backward", lambda tensor, _, top_diffs: diffs.extend(top_diffs)).register(hidden)
    value, slope = run([[0, 1, 2]])
    assert (value, slope.tolist(), diffs[0].tolist()) == (35, [[4, 12, 20]], [[2, 6, 10]])


def test_weight_norm_clipping(x, backend, rng):
    model, batch = Linear(3, 2), normal(rng, 4, 3)
    w = model.weight.set_value(np.full((3, 2), 5)).get_value()
    with pytest.raises(UnknownNameError, match="did you mean 'weight'"):
        train.WeightNormClipHook(1, "weigth").register(model)
    train.WeightNormClipHook(2, ("weight",)).register(model)
    assert_close(dg.function(x, model(x))(batch), np.tanh(batch @ (2 * w / np.linalg.norm(w))))
    assert np.linalg.norm(model.weight.get_value()) == pytest.approx(2)

    model.weight.set_value([[np.inf, 1]] * 3)
    with pytest.warns(UserWarning, match="not finite"):
        dg.function(x, model(x))(batch)
    assert model.weight.get_value().tolist() == [[np.inf, 1]] * 3


def test_a_bad_hook_is_refused_at_once():
    with pytest.raises(ArgumentError, match="hook_type is 'after'"):
        hook("after", print).register(Linear(1, 1))
    with pytest.raises(TypeError, match="cannot be registered on str"):
        hook("forward", print).register("conv1")


def test_a_plain_graph_as_a_model(x, backend, rng):
    w = dg.Tensor("w", (3, 2)).Normal()
    model = dg.nn.Graph(x, ops.dropout(x) @ w + dg.constant([1.0, 2.0]))
    assert model.state() == {"w": w}
    batch, other = normal(rng, 4, 3), dg.Tensor("other", (4, 3))
    with dg.phase_scope("TEST"):
        y = model(other * 2)
    value, slope = dg.function(other, [y, dg.grad(y, other)])(batch)
    assert_close(value, 2 * batch @ w.get_value() + [1, 2])
    assert_close(slope, np.tile(2 * w.get_value().sum(1), (4, 1)))


def test_a_function_gives_its_phase_to_what_was_built_without_one(x):
    y = ops.dropout(x)
    slope = dg.grad(y, x)
    with dg.phase_scope("TEST"):
        evaluate = dg.function(x, [y, slope])
    batch = np.full((50, 3), 3)
    assert [set(values.ravel()) for values in evaluate(batch)] == [{3}, {1}]
    assert set(dg.function(x, y)(batch).ravel()) == {0, 6}


def test_lr_mult_freezes_and_thaws_a_compiled_step(backend):
    w, b = dg.Tensor("w", (1,)).Constant(0), dg.Tensor("b", (1,)).Constant(0)
    sgd = dg.updaters.SGD(1, momentum=0.5, weight_decay=0.25)
    for pair in zip([w, b], dg.grad((w + b).sum(), [w, b]), strict=True):
        sgd.append(pair)
    step = dg.function(updater=sgd)
    step()
    w.lr_mult = 0
    step()
    assert (w.get_value(), b.get_value()) == (-1, -2.25)
    w.lr_mult = 2
    step()
    assert w.get_value() == -1 - (0.5 + 2 * 0.75)


def test_a_python_operator_with_a_gradient(x, backend, rng):
    calls = []

    def cube(a):
        calls.append(a)
        return a**3

    operator = ops.python_operator(cube, lambda dy, a: 3 * a**2 * dy)
    cost = (operator(x * 2) * x).sum()
    slope, batch = dg.grad(cost, x), normal(rng, 4, 3)
    assert_close(dg.function(x, cost)(batch), 8 * (batch**4).sum())
    assert_close(slope.get_value(), 32 * batch**3)
    assert len(calls) == 1


def test_a_python_operator_whose_sizes_depend_on_values(x, backend):
    distinct = ops.python_operator(
        lambda a: np.unique(a, return_counts=True),
        shape=[(None,), (None,)],
        dtype=["float32", "int64"],
        outputs=2,
    )
    values, counts = distinct(x)
    run = dg.function(x, [values * counts, counts.sum() + x.mean()])
    assert [y.tolist() for y in run([[1, 4, 1]])] == [[2, 4], 5]
    assert [y.tolist() for y in run([[0, 1, 2], [3, 3, 3]])] == [[0, 1, 2, 9], 8]
    with pytest.raises(GraphError, match="has no gradient"):
        dg.function(x, dg.grad(values, x))([[1, 2, 3]])


def test_a_python_operator_that_breaks_its_word(x):
    def shorter(a):
        return a[:1]

    with pytest.raises(ShapeError, match=r"result of Python operator shorter.*\(1, 3\)"):
        dg.function(x, ops.python_operator(shorter)(x) + 1)(np.ones((2, 3)))
