"""Each compiled fork layer against its fork's formula, by finite differences, and compiled."""

import importlib

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.caffe.engine import registry
from dragonlite.caffe.engine.net import engine_of
from dragonlite.caffe.formats.dialects.index import BUILT_IN
from tests.support import fork_cases, forks
from tests.support.graphs import assert_close, finite_differences
from tests.support.nets import make_net

CASES, FORMULAS = fork_cases.CASES | forks.CASES, fork_cases.FORMULAS | forks.FORMULAS
WITHOUT_GRADIENT = ("PriorBox", "StopGradient", "Cast to integers", "Upsample with clashes")


def prepared(name, tmp_path):
    net = make_net(tmp_path, CASES[name].text)
    CASES[name].feed(net)
    rng = np.random.default_rng(1)
    for blob in net.layers[-1].blobs:
        blob.data[...] = rng.uniform(0.5, 1.5, blob.shape)
    return net


def arguments_of(net):
    blobs = [*(net.blobs[each] for each in net.inputs), *net.layers[-1].blobs]
    return [blob.data.astype(np.float64) for blob in blobs]


@pytest.fixture
def every_type():
    for fork in BUILT_IN.values():
        if fork.module:
            importlib.import_module(fork.module)
    return {
        (fork or "bvlc", name): kind
        for (fork, name), kind in registry._TYPES.items()
        if (fork or "bvlc") in BUILT_IN
    }


def test_the_index_has_the_types_that_the_forks_register(every_type):
    assert set(every_type) == {
        (fork.name, name) for fork in BUILT_IN.values() for name in fork.types
    }


def test_every_compiled_fork_layer_has_a_case(every_type):
    types = {
        name for (fork, name), kind in every_type.items() if kind.kind == "graph" and fork != "bvlc"
    }
    assert types - {name.split()[0] for name in CASES} == set()


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(name, tmp_path, reference):
    net = prepared(name, tmp_path)
    expected = FORMULAS[name](*arguments_of(net))
    assert_close(net.forward(blobs=["y"])["y"], np.array(expected), 1e-5)


@pytest.mark.parametrize("name", forks.DIFFS)
def test_the_forks_own_backward_pass(name, tmp_path, reference, rng):
    net = prepared(name, tmp_path)
    direction = rng.normal(size=net.blobs["y"].shape)
    expected = forks.DIFFS[name](direction, *arguments_of(net))
    net.forward()
    net.backward(y=direction)
    assert_close(net.blobs["x"].diff, expected, 1e-4)


@pytest.mark.parametrize(
    "name", [x for x in CASES if not x.startswith(WITHOUT_GRADIENT) and x not in forks.UNTRUE]
)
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


@pytest.mark.parametrize(
    "name",
    [
        *(x for x in fork_cases.CASES if " " not in x or "clashes" in x),
        *(pytest.param(x, marks=pytest.mark.slow) for x in forks.CASES),
    ],
)
def test_kernels_match_the_reference(name, tmp_path, compiled):
    def both_passes():
        dg.set_random_seed(1)
        net = prepared(name, tmp_path)
        net.forward(start=net._layer_names[-1])
        rng = np.random.default_rng(2)
        net.backward(**{top: rng.normal(size=net.blobs[top].shape) for top in net.outputs})
        blobs = [*net.blobs.values(), *net.layers[-1].blobs]
        return [array.copy() for blob in blobs for array in (blob.data, blob.diff)]

    actual = both_passes()
    with dg.device_scope("reference"):
        for mine, right in zip(actual, both_passes(), strict=True):
            assert_close(mine, right, 1e-4)
