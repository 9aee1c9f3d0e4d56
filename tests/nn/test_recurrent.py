"""Recurrent nets against their formulas, and against PyTorch where that is installed."""

import itertools

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.errors import ArgumentError, ShapeError
from dragonlite.kernels.trace import statistics
from tests.support.graphs import assert_close, finite_differences, normal

KINDS = {"RNN": 1, "LSTM": 4, "GRU": 3}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(model, kind, layer_id, x, h, c):
    def sums(first, values):
        ids = range(first, first + KINDS[kind])
        get = model.get_param
        return [values @ get(layer_id, i, "matrix").T + get(layer_id, i, "bias") for i in ids]

    new, old = sums(0, x), sums(KINDS[kind], h)
    total = [a + b for a, b in zip(new, old, strict=True)]
    if kind == "RNN":
        return np.maximum(total[0], 0), c
    if kind == "GRU":
        r, z = sigmoid(total[0]), sigmoid(total[1])
        return (1 - z) * np.tanh(new[2] + r * old[2]) + z * h, c
    c = sigmoid(total[1]) * c + sigmoid(total[0]) * np.tanh(total[2])
    return sigmoid(total[3]) * np.tanh(c), c


def randomised(model, rng):
    model.weights.set_value(0.4 * normal(rng, *model.weights.shape))
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_two_bidirectional_layers_follow_the_formulas(kind, backend, rng):
    model = randomised(getattr(dg.nn, kind)(3, 5, num_layers=2, bidirectional=True), rng)
    x, hx = dg.Tensor("x"), dg.Tensor("hx")
    values, start = normal(rng, 4, 2, 3), normal(rng, 4, 2, 5)
    y, hy = dg.function([x, hx], model(x, hx))(values, start)

    for layer in range(2):
        outputs = np.zeros((4, 2, 2, 5))
        for direction in range(2):
            h, c = start[2 * layer + direction], 0
            for t in [range(4), reversed(range(4))][direction]:
                h, c = step(model, kind, 2 * layer + direction, values[t], h, c)
                outputs[t, :, direction] = h
            assert_close(hy[2 * layer + direction], h)
        values = outputs.reshape(4, 2, 10)
    assert_close(y, values)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match_finite_differences(kind, reference, rng):
    model = randomised(getattr(dg.nn, kind)(2, 2, bidirectional=True, dtype="float64"), rng)
    y, h = model(dg.constant(rng.standard_normal((3, 2, 2))))
    cost = (y * y).sum() + h.sum()
    run, weights = dg.function([], cost), model.weights.get_value()
    slope = dg.function([], dg.grad(cost, model.weights))()
    expected = finite_differences(
        lambda: (model.weights.set_value(weights), run())[1], weights, 1e-6
    )
    assert_close(slope, expected, 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_match_pytorch(kind, compiled, rng):
    torch = pytest.importorskip("torch")
    options = {"num_layers": 2, "bidirectional": True}
    options |= {"nonlinearity": "tanh"} if kind == "RNN" else {}
    torch.manual_seed(0)
    theirs, ours = getattr(torch.nn, kind)(7, 19, **options), getattr(dg.nn, kind)(7, 19, **options)
    gates, packed = KINDS[kind], []
    for (word, part), layer_id, (side, name) in itertools.product(
        [("weight", "matrix"), ("bias", "bias")], range(4), enumerate(["ih", "hh"])
    ):
        packed.append(
            getattr(theirs, f"{word}_{name}_l{layer_id // 2}" + "_reverse" * (layer_id % 2))
        )
        for gate, array in enumerate(np.split(packed[-1].detach().numpy(), gates)):
            ours.set_param(layer_id, side * gates + gate, part, array)

    arrays = [normal(rng, 6, 5, 7), *(normal(rng, 4, 5, 19) for _ in range(1 + (kind == "LSTM")))]
    inputs = [dg.Tensor(shape=(None, None, a.shape[2])) for a in arrays]
    outputs = ours(*inputs, required_cell=kind == "LSTM")
    slopes = dg.grad([y * y for y in outputs], [*inputs, ours.weights])
    actual = dg.function(inputs, outputs + slopes)(*arrays)

    x, *states = leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    y, final = theirs(x, tuple(states) if kind == "LSTM" else states[0])
    results = [y, *final] if kind == "LSTM" else [y, final]
    sum((r * r).sum() for r in results).backward()
    expected = [*results, *(x.grad for x in leaves), torch.cat([p.grad.ravel() for p in packed])]
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted.detach().numpy(), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cell_makes_one_step(kind, backend, rng):
    cell = randomised(getattr(dg.nn, f"{kind}Cell")(3, 4), rng)
    x, h, c = normal(rng, 2, 3), normal(rng, 2, 4), normal(rng, 2, 4)
    outputs = list(cell(x, h, c)) if kind == "LSTM" else [cell(x, h)]
    for found, wanted in zip(
        dg.function([], outputs)(), step(cell, kind, 0, x, h, c), strict=False
    ):
        assert_close(found, wanted)


def test_a_longer_sequence_compiles_nothing(rng):
    x, lstm = dg.Tensor("x", (None, None, 3)), dg.nn.LSTM(3, 4)
    run = dg.function(x, dg.grad(lstm(x, required_hidden=False), lstm.weights))
    run(normal(rng, 2, 2, 3))
    traced = statistics.traced
    assert np.isfinite(run(normal(rng, 500, 3, 3))).all()
    assert statistics.traced == traced


def test_a_cell_state_alone_is_not_taken_for_the_hidden_state(rng):
    lstm, x, c = dg.nn.LSTM(3, 4), normal(rng, 1, 2, 3), normal(rng, 1, 2, 4)
    y = lstm(x, cx=dg.constant(c), required_hidden=False)
    assert_close(dg.function([], y)()[0], step(lstm, "LSTM", 0, x[0], np.zeros((2, 4)), c[0])[0])


def test_dropout_acts_between_layers_in_training_only(rng):
    x = dg.constant(normal(rng, 3, 2, 4))
    y = dg.nn.GRU(4, 4, num_layers=2, dropout=0.5)(x, required_hidden=False)
    training = dg.function([], y)
    with dg.phase_scope("TEST"):
        testing = dg.function([], y)
    assert not np.allclose(training(), training())
    assert training().all()
    np.testing.assert_array_equal(testing(), testing())


def test_nets_start_orthogonal_and_different_and_leave_numpy_alone():
    np.random.seed(1)
    expected = np.random.RandomState(1).rand()
    first, second = (dg.nn.LSTM(4, 4).get_param(0, 5, "matrix") for _ in range(2))
    assert_close(first @ first.T, np.eye(4))
    assert not np.allclose(first, second)
    assert np.random.rand() == expected


def test_set_param_checks_casts_and_works_after_compiling(workspace):
    rnn = dg.nn.RNN(2, 3)
    run = dg.function([], rnn(np.ones((1, 1, 2), "float32"), required_hidden=False))
    run()
    names = workspace.names()
    rnn.set_param(layer_id=0, param_id=0, param_type="matrix", param=np.ones((3, 2), "float64"))
    assert run().tolist() == [[[2, 2, 2]]]
    assert workspace.names() == names
    with pytest.raises(ShapeError, match="transpose it"):
        rnn.set_param(0, 0, "matrix", np.ones((2, 3)))
    for key in [(1, 0, "matrix"), (0, 2, "bias"), (0, -1, "bias"), (0, 0, "weight")]:
        with pytest.raises(ArgumentError, match="param_id up to 1"):
            rnn.set_param(*key, np.ones((3, 2)))


def test_mistakes():
    with pytest.raises(ArgumentError, match="unknown nonlinearity 'gelu'"):
        dg.nn.RNN(2, 3, "gelu")
    with pytest.raises(ArgumentError, match="at least 1"):
        dg.nn.GRU(2, 3, num_layers=0)
    with pytest.raises(ShapeError, match=r"test_recurrent.py.*\(steps, batch, 2\), not \(5, 2\)"):
        dg.nn.GRU(2, 3)(np.ones((5, 2)))
    with pytest.raises(ShapeError, match=r"test_recurrent.py.*\(4, 3\).*\(1, 4, 3\)"):
        dg.nn.GRU(2, 3)(np.ones((5, 4, 2)), np.ones((4, 3)))
