"""Loops on the GPU: their values, and how many launches each step takes."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops
from dragonlite.backends.cuda import recurrence, skeletons
from dragonlite.backends.cuda.launches import running_order
from dragonlite.backends.cuda.lowering import GpuTarget
from dragonlite.core.sizes import Sizes
from dragonlite.ops.array import full
from dragonlite.ops.recurrent import lstm_step
from dragonlite.ops.scan import scan
from tests.support.graphs import Graph, leaf, normal, plan_of
from tests.support.random_loops import WIDTH, random_loop


def caffes_lstm(x):
    """With the marks that restart a stream."""
    into, around = (
        dg.shared(normal(np.random.default_rng(n), WIDTH, 4 * WIDTH) / 4) for n in (0, 1)
    )

    def step(sums, cont, hidden, cell):
        return lstm_step((hidden * cont) @ around + sums, cell * cont, "ifog")

    marks, start = (x[:, :, :1] > -1).astype("float32"), full(0, x.shape[1:], x.dtype)
    return scan(step, [x @ into, marks], [start, start]).after_each_step(0), [into, around]


def layer(kind, **options):
    def build(x, **arguments):
        model = kind(WIDTH, WIDTH, **options)
        return model(x, **arguments)[0], list(model.parameters().values())

    return build


def with_lengths(x):
    return layer(nn.LSTM)(x, lengths=ops.arange(x.shape[1]) % x.shape[0] + 1)


LOOPS = {
    "caffe": caffes_lstm,
    "lstm": layer(nn.LSTM),
    "lengths": with_lengths,
    "gru": layer(nn.GRU, bidirectional=True),
    "rnn": layer(nn.RNN),
}


def passes(name, steps, batch):
    x = leaf(steps, batch, WIDTH)
    y, weights = LOOPS[name](x)
    return [x], [y, *dg.grad((y * y).sum(), [x, *weights])]


@pytest.mark.gpu
@pytest.mark.parametrize("small", [True, False], ids=["sums", "cuBLAS"])
@pytest.mark.parametrize("name", LOOPS)
def test_values_and_gradients(name, small, cuda, rng, monkeypatch):
    monkeypatch.setattr(recurrence, "SMALL_PRODUCT", 2**30 * small)
    monkeypatch.setattr(skeletons, "LEAST_FOR_VECTORS", 0 if name in ("caffe", "gru") else 2**62)
    graph = Graph(*passes(name, None, None))
    for steps, batch in [(5, 3), (1, 4), (2, 1)]:
        graph.check(cuda, normal(rng, steps, batch, WIDTH))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_random_loops(seed, cuda, rng, monkeypatch):
    monkeypatch.setattr(recurrence, "SMALL_PRODUCT", 2**30 * (seed % 2))
    graph, square = Graph(*random_loop(seed)), (WIDTH, WIDTH)
    for steps in (3, 1):
        arrays = normal(rng, steps, *square), normal(rng, *square), normal(rng, *square)
        graph.check(cuda, *arrays, tolerance=3e-4)


@pytest.mark.gpu
def test_a_step_may_read_a_concatenated_state_before_and_after(cuda, rng):
    def step(x, old, other):
        gates = ops.tanh(x + other)
        total = gates.sum(1, keepdims=True)
        new = ops.concat([gates[:, 4:] * total, gates[:, :4] - total], 1)
        return new, new * old * gates

    x, start = leaf(5, 3, WIDTH), leaf(3, WIDTH)
    graph = Graph([x, start], [scan(step, [x], [start, start * 2]).after_each_step(1)])
    graph.check(cuda, normal(rng, 5, 3, WIDTH), normal(rng, 3, WIDTH))


def test_a_value_with_several_users_is_sliced_once():
    def step(x, state):
        for _ in range(40):  # 2 ** 40 paths lead back to `x`
            x = x + ops.tanh(x)
        return [state * x[:, :WIDTH]]

    x, start = leaf(5, 3, 2 * WIDTH), leaf(3, WIDTH)
    assert plan_of([x, start], [scan(step, [x], [start]).after_each_step(0)], GpuTarget(132)).groups


@pytest.mark.parametrize(("small", "launches"), [(True, 2), (False, 4)], ids=["sums", "cuBLAS"])
@pytest.mark.parametrize("name", ["caffe", "lstm", "lengths"])
def test_a_step_of_an_lstm_is_at_most_a_product_and_a_cell_each_way(
    name, small, launches, monkeypatch
):
    monkeypatch.setattr(recurrence, "SMALL_PRODUCT", 2**30 * small)

    def count(steps):
        plan = plan_of(*passes(name, steps, 4), GpuTarget(132))
        return len(list(running_order(plan, Sizes({}))))

    assert count(20) - count(10) == 10 * launches
