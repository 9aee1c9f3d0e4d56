"""Every layer's gradient, by finite differences, and its kernels in both ways of running."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.caffe.engine import registry
from dragonlite.caffe.engine.net import engine_of
from tests.support.graphs import assert_close, finite_differences
from tests.support.layer_cases import CASES
from tests.support.nets import layer, make_net, make_solver

every_case = pytest.mark.parametrize("name", CASES)


def test_every_bvlc_layer_with_a_gradient_has_a_case():
    bvlc = {
        name
        for (fork, name), entry in registry._TYPES.items()
        if entry.kind == "graph" and not fork
    }
    assert bvlc - {name.split()[0] for name in CASES} == {"Accuracy", "ArgMax", "Threshold"}


@every_case
def test_gradient(name, tmp_path, reference, rng):
    case = CASES[name]
    net = make_net(tmp_path, case.text)
    case.feed(net)
    directions = {top: rng.normal(size=y.shape) for top, y in net.forward().items()}

    def cost():
        dg.set_random_seed(1)
        return sum(np.sum(y * directions[top]) for top, y in net.forward().items())

    cost()
    net.backward(**directions)
    learned = [p.blob for p in engine_of(net).parameters if p.differentiable]
    blobs = [*(net.blobs[name] for name in case.varied), *learned]
    assert blobs
    for blob in blobs:
        numeric = finite_differences(cost, blob.data, 2e-3)
        assert numeric.any(), blob.name
        assert_close(blob.diff, numeric, 3e-3, blob.name)


@every_case
def test_a_compiled_step_matches_the_reference(name, tmp_path, compiled):
    """The step is fused, and looking at every blob replays it in layer mode."""
    case = CASES[name]
    with dg.device_scope("reference"):
        tops = make_net(tmp_path, case.text).outputs
    text = case.text + "".join(layer("TanH", y, f"{y}_cost", "loss_weight: 0.5") for y in tops)

    def step():
        solver = make_solver(tmp_path, text)
        net = solver.net
        case.feed(net)
        solver.step(1)
        blobs = [*net.blobs.values(), *(blob for each in net.layers for blob in each.blobs)]
        return [(blob.name, blob.data.copy(), blob.diff.copy()) for blob in blobs]

    actual = step()
    with dg.device_scope("reference"):
        expected = step()
    for (label, data, diff), (_, right_data, right_diff) in zip(actual, expected, strict=True):
        assert_close(data, right_data, 1e-4, label)
        assert_close(diff, right_diff, 1e-4, label)
