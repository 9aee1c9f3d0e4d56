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

WIDTH = 8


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
