"""Recomputing activations saves memory, and keeps every bit."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dragonlite as dg
from dragonlite import ops
from dragonlite.compiler import plan as planning
from dragonlite.compiler.plan import make_plans
from dragonlite.compiler.task import Task
from dragonlite.core.sizes import Sizes
from tests.support.graphs import MACHINES, cpu_backend, leaf
from tests.support.nets import conv, dense, inputs, layer, make_solver, weights


@pytest.fixture
def repeats(monkeypatch):
    """For each plan that was asked to recompute, how many kernels that added."""
    counts, recompute = [], planning.with_recomputation

    def counted(halves, *others):
        result = recompute(halves, *others)
        counts.append(sum(map(len, result)) - sum(map(len, halves)))
        return result

    monkeypatch.setattr(planning, "with_recomputation", counted)
    monkeypatch.setenv("DRAGONLITE_CACHE_LIMIT", "0")
    return counts


def test_a_deep_net_takes_under_half_the_memory_and_runs_no_kernel_thrice():
    x, matrices = leaf(4096, 32), [leaf(32, 32) for _ in range(30)]
    y = x
    for w in matrices:
        y = y + ops.tanh(y @ w)
    task = Task([x, *matrices], dg.grad(y, matrices))
    (whole,), (lean,) = (
        make_plans(replace(task, recomputes=each), cpu_backend(MACHINES[3]))
        for each in (False, True)
    )
    assert lean.arena.offsets(Sizes({}))[-1] < 0.5 * whole.arena.offsets(Sizes({}))[-1]
    assert len(whole.groups) < len(lean.groups) <= len(whole.groups) + len(matrices)


def residual_net():
    text, last = inputs(data=(4, 6, 10, 10), label=(4,)), "data"
    for n in range(8):
        text += conv(last, f"c{n}", 6, 3, "pad: 1")
        text += "".join(layer(kind, f"c{n}", f"c{n}") for kind in ("BatchNorm", "ReLU", "Dropout"))
        text, last = text + layer("Eltwise", f"{last} c{n}", f"sum{n}"), f"sum{n}"
    return text + dense(last, "scores", 3) + layer("SoftmaxWithLoss", "scores label", "loss")


def in_halves(solver):
    solver.net.forward()
    solver.net.backward()
    solver.apply_update()


@pytest.mark.parametrize(
    "step", [lambda solver: solver.step(1), in_halves], ids=["fused", "halves"]
)
def test_a_net_with_statistics_and_dropout_trains_to_the_same_bits(step, tmp_path, repeats):
    def trained(recompute):
        with dg.recompute_scope(recompute):
            solver = make_solver(tmp_path, residual_net())
        for _ in range(4):
            step(solver)
        return weights(solver.net)

    expected = trained(False)
    assert not repeats
    assert_array_equal(trained(True), expected)
    assert max(repeats) > 0


def test_a_function_with_a_loop_and_the_environment_variable(monkeypatch, repeats, rng):
    x, lstm = dg.Tensor(shape=(5, 64, 8)), dg.nn.LSTM(8, 8)
    y = x
    for n in range(12):
        y = lstm(y)[0] if n == 6 else ops.tanh(y - y.mean(1, keepdims=True))
    gradient, array = dg.grad(y * y, x), rng.standard_normal(x.shape, np.float32)
    expected = dg.function([x], gradient)(array)
    monkeypatch.setenv("DRAGONLITE_RECOMPUTE", "1")
    assert_array_equal(dg.function([x], gradient)(array), expected)
    assert max(repeats) > 0
    monkeypatch.setenv("DRAGONLITE_RECOMPUTE", "please")
    with pytest.raises(dg.Error, match="DRAGONLITE_RECOMPUTE"):
        dg.function([x], gradient)
