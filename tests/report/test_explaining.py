import numpy as np
import pytest

import dragonlite as dg
from dragonlite.backends.cpu.backend import CpuBackend
from dragonlite.backends.cpu.run.timing import TimingBackend
from dragonlite.graph.walk import ancestors


def test_the_plan_shows_what_was_fused_and_the_update(capsys):
    with dg.device_scope("cpu"):
        x, w = dg.Tensor("x", (None, 3)).Variable(), dg.Tensor("w", (3,)).Constant(1)
        y = dg.ops.exp(dg.ops.relu(x))
        dg.function(x, y).explain()
        lines = capsys.readouterr().out.splitlines()
        assert lines[2].split() == [
            "1",
            "?x3",
            f"test_explaining.py:{y.origin.line}",
            "Relu,",
            "Exp",
        ]
        assert lines[3:] == ["Operators: 2. Kernels: 1."]

        loss, sgd = dg.ops.sum(x * w), dg.updaters.SGD(0.1)
        sgd.append((w, dg.grad(loss, w)))
        step = dg.function(x, loss, updater=sgd)
        step(np.ones((5, 3)))
        step.explain()
    main, update = capsys.readouterr().out.split("The update:")
    assert "5x3" in main
    assert "Temporary memory" in main
    assert "Subtract" in update


@pytest.mark.parametrize(("device", "word"), [("cpu", "Relu"), ("reference", "no plan")])
def test_python_splits_the_plan(capsys, device, word):
    with dg.device_scope(device):
        x = dg.Tensor("x", (4,)).Variable()
        dg.function(x, dg.ops.relu(x[x > 0])).explain()
    assert word in capsys.readouterr().out.split("In Python: TruePlaces, from test_explaining")[1]


def test_a_convolution_and_each_of_its_gradients_cost_the_same():
    x, w = dg.Tensor("x", (2, 6, 8, 8)).Variable(), dg.Tensor("w", (4, 3, 3, 3)).Constant(1)
    gradients = dg.grad(dg.ops.sum(dg.ops.conv2d(x, w, group=2)), [x, w])
    passes = [node for node in ancestors(gradients) if type(node.op).__name__.startswith("Conv")]
    assert {type(node.op).__name__ for node in passes} >= {"ConvDataGrad", "ConvFilterGrad"}
    assert {x.flops for x in passes} == {2 * (2 * 4 * 6 * 6) * (3 * 3 * 3)}


def test_timing_a_loop_covers_every_kernel_and_changes_no_value():
    with dg.device_scope("cpu"):
        x = dg.Tensor("x", (None, 2, 3)).Variable()
        function = dg.function(x, dg.nn.RNN(3, 4)(x)[0])
    steps = np.linspace(-1, 1, 30, dtype=np.float32).reshape(5, 2, 3)
    expected = function(steps)
    form, timer = function._present_form(), TimingBackend(CpuBackend())
    form.results[0].zero()
    form.run(timer)
    np.testing.assert_array_equal(form.results[0].read(), expected)
    groups = list(timer.timings[-1].seconds)
    assert any(group.loop for group in groups)
    assert len(set(groups)) == len(groups) > 1
