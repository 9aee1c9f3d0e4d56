"""`scan`, `cond`, `while_loop`, `custom_gradient`, and slices whose bounds are tensors."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops
from tests.support.graphs import assert_close, normal

either_way = pytest.mark.parametrize("declared", [True, False])


@either_way
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_is_its_unrolled_loop(declared, reverse, backend, rng):
    def step(state, item):
        h = ops.tanh(layer(state["h"]) + item)
        return {"h": h, "n": state["n"] + 1}, h * state["n"]

    layer, values = nn.Linear(3, 3), normal(rng, 4, 2, 3)
    x = dg.Tensor("x", (None, 2, 3) if declared else None)
    state = {"h": x[0], "n": 1}
    last, stack = dg.scan(step, state, x, reverse=reverse)
    outputs = [None] * 4
    for t in range(4)[:: -1 if reverse else 1]:
        state, outputs[t] = step(state, x[t])
    actual, expected = (
        dg.function(x, [y, *dg.grad([y, h], [x, layer.weight])])(values)
        for y, h in ((stack, last["h"]), (ops.stack(outputs), state["h"]))
    )
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-5)


def test_each_step_and_each_call_draws_afresh(backend):
    _, draws = dg.scan(lambda s, _: (s, ops.random_uniform((3,))), None, length=4)
    call = dg.function([], draws)
    assert len(np.unique([call(), call()])) == 24


def test_a_step_updates_variables_and_checks_indices(backend):
    total, table, i = dg.shared(0.0), dg.constant([1.0, 2.0]), dg.Tensor("i", (None,), "int64")
    _, sums = dg.scan(lambda s, i: (s, ops.accumulate(total, ops.take(table, i))), None, i)
    call = dg.function(i, sums)
    assert (call([1, 0, 1]).tolist(), call([0]).tolist()) == ([2, 3, 5], [6])
    with pytest.raises(dg.Error, match="2"):
        call([0, 2])
    assert total.get_value() == 6


@either_way
def test_the_other_branch_has_no_effect(declared, backend):
    x, count = dg.Tensor("x", () if declared else None), dg.shared(0.0)
    y = dg.cond(x > 0, ops.sqrt, lambda x: x * ops.accumulate(count, x * 0 + 1), x)
    call = dg.function(x, [y, dg.grad(y, x)])
    assert [call(4), call(-3), call(9)[0], call(-1)] == [[2, 0.25], [-3, 1], 3, [-2, 2]]


def test_a_branch_guards_an_index(backend):
    i, table = dg.Tensor("i", (), "int64"), dg.constant([1.0, 2.0])
    call = dg.function(i, dg.cond(i < 2, lambda: ops.take(table, i), lambda: -1.0))
    assert [call(1), call(7)] == [2, -1]


@either_way
@pytest.mark.parametrize("max_steps", [None, 9])
def test_a_while_loop_and_its_gradient(declared, max_steps, backend):
    x = dg.Tensor("x", () if declared else None)
    y, n = dg.while_loop(lambda s: s[0] < 20, lambda s: (s[0] * x, s[1] + 1), (x, 1), max_steps)
    call = dg.function(x, [y, n, dg.grad(y, x)])
    assert [call(2), call(3), call(30)] == [[32, 5, 80], [27, 3, 27], [30, 1, 1]]


@either_way
def test_a_custom_gradient(declared, backend):
    @dg.custom_gradient
    def rounded(x, scale):
        return ops.round(x * scale), lambda dy: (dy * scale * (abs(x) < 2), None)

    x = dg.Tensor("x", (None,) if declared else None)
    y = rounded(x, dg.constant(2.0))
    np.testing.assert_equal(dg.function(x, [y, dg.grad(y * y, x)])([0.7, 3]), [[1, 6], [4, 0]])


def test_slices_between_tensors_are_numpys(backend):
    x, start, stop = np.arange(7.0), dg.Tensor("a", (), "int64"), dg.Tensor("b", (), "int64")
    call = dg.function([start, stop], dg.constant(x)[start:stop:2])
    for a, b in (1, 6), (-3, 99), (5, 2), (-99, -1):
        assert call(a, b).tolist() == x[a:b:2].tolist()


def test_loops_and_custom_gradients_are_saved(tmp_path, reference):
    x = dg.Tensor("x", (None,))
    last, _ = dg.scan(lambda s, x: (dg.cond(x > 0, lambda: s + x, lambda: s), None), 0.0, x)
    y = dg.custom_gradient(lambda x: (x * 2, lambda dy: dy * 5))(last)
    dg.function(x, [y, dg.grad(y, x)]).save(tmp_path / "saved")
    np.testing.assert_equal(dg.load_function(tmp_path / "saved")([1, -2, 3]), [8, [5, 0, 5]])


@pytest.mark.parametrize(
    ("build", "told"),
    [
        (lambda x: dg.scan(lambda s, x: s, 0.0, x), "did not give a pair"),
        (lambda x: dg.scan(lambda s, x: (s + x, None), 0, x), "start it as a float"),
        (lambda x: dg.scan(lambda s, _: (s[:1], None), x, length=2), "keep each state's shape"),
        (lambda x: dg.cond(x > 0, lambda: x, lambda: x), "use ops.where"),
        (lambda x: dg.cond(x[0] > 0, lambda: x, lambda: (x, x)), "two branches"),
        (lambda x: dg.custom_gradient(lambda x: x)(x), "return y, backward"),
    ],
)
def test_mistakes_are_told(build, told):
    with pytest.raises(dg.Error, match=told):
        build(dg.Tensor("x", (3,)))


def test_a_loop_inside_a_loop_is_refused():
    def outer(total, row):
        return dg.scan(lambda inner, x: (inner + x, x), total, row)

    with pytest.raises(dg.Error, match="a loop's body has another loop"):
        dg.scan(outer, dg.Tensor(shape=()), dg.Tensor(shape=(3, 4)))
