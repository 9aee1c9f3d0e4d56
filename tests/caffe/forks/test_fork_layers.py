"""Each compiled fork layer against its fork's formula, by finite differences, and compiled."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.caffe.engine import registry
from dragonlite.caffe.engine.net import engine_of
from tests.support.fork_cases import CASES, FORMULAS
from tests.support.graphs import assert_close, finite_differences
from tests.support.nets import make_net

WITHOUT_GRADIENT = ("PriorBox", "StopGradient", "Cast to integers", "Upsample with clashes")


def prepared(name, tmp_path):
    net = make_net(tmp_path, CASES[name].text)
    CASES[name].feed(net)
    rng = np.random.default_rng(1)
    for blob in net.layers[-1].blobs:
        blob.data[...] = rng.uniform(0.5, 1.5, blob.shape)
    return net


def test_every_compiled_fork_layer_has_a_case():
    types = {
        name
        for name, entry in registry._TYPES.items()
        if entry.kind == "graph" and ".forks" in entry.build.__module__
    }
    assert types - {name.split()[0] for name in CASES} == set()


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(name, tmp_path, reference):
    net = prepared(name, tmp_path)
    blobs = [*(net.blobs[each] for each in net.inputs), *net.layers[-1].blobs]
    expected = FORMULAS[name](*(blob.data.astype(np.float64) for blob in blobs))
    assert_close(net.forward()["y"], expected, 1e-5)


@pytest.mark.parametrize("name", [x for x in CASES if not x.startswith(WITHOUT_GRADIENT)])
def test_gradient(name, tmp_path, reference, rng):
    net = prepared(name, tmp_path)
    direction = rng.normal(size=net.blobs["y"].shape)

    def cost():
        dg.set_random_seed(1)
        return np.sum(net.forward()["y"] * direction)

    cost()
    net.backward(y=direction)
    learned = [p.blob for p in engine_of(net).parameters if p.differentiable]
    for blob in (*(net.blobs[each] for each in CASES[name].varied), *learned):
        numeric = finite_differences(cost, blob.data, 2e-3)
        assert numeric.any(), blob.name
        assert_close(blob.diff, numeric, 3e-3, blob.name)


@pytest.mark.parametrize("name", [x for x in CASES if " " not in x or "clashes" in x])
def test_kernels_match_the_reference(name, tmp_path, compiled):
    def both_passes():
        dg.set_random_seed(1)
        net = prepared(name, tmp_path)
        net.forward(start=net._layer_names[-1])
        net.backward(y=np.random.default_rng(2).normal(size=net.blobs["y"].shape))
        blobs = [*net.blobs.values(), *net.layers[-1].blobs]
        return [array.copy() for blob in blobs for array in (blob.data, blob.diff)]

    actual = both_passes()
    with dg.device_scope("reference"):
        for mine, right in zip(actual, both_passes(), strict=True):
            assert_close(mine, right, 1e-4)
