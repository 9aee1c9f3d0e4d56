"""The accuracy of the kernels' functions, and what they do at the edges."""

import itertools

import numpy as np
import pytest

from dragonlite import ops
from dragonlite.core.dtypes import dtypes_by_name
from tests.support.graphs import MACHINES, REFERENCE, Graph, cpu_backend, leaf, machine_id

DTYPES = list(dtypes_by_name())
SMALL = np.geomspace(1e-30, 1, 20_000)
SPECIAL = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.8, 200, -200, 3e38, -3e38], "f4")


def apply(function, backend, array):
    x = leaf(None, dtype=array.dtype)
    return Graph([x], [function(x)])(backend, array)[0]


@pytest.mark.parametrize("machine", MACHINES[::2], ids=machine_id)
@pytest.mark.parametrize(
    ("name", "points", "last_places"),
    [
        ("exp", [np.linspace(-87, 88.7, 50_001), SMALL], 2),
        ("log", [np.geomspace(2e-38, 3e38, 50_001), np.linspace(0.5, 2, 50_001)], 3),
        ("tanh", [np.linspace(-12, 12, 50_001), np.linspace(-1, 1, 50_001), SMALL], 6),
        ("sin", [np.linspace(-99, 99, 50_001), np.geomspace(1, 3e38, 5001), SMALL], 3),
        ("cos", [np.linspace(-99, 99, 50_001), np.geomspace(1, 3e38, 5001), SMALL], 3),
    ],
)
def test_accuracy(name, points, last_places, machine):
    x = np.concatenate(points).astype(np.float32)
    exact = getattr(np, name)(x.astype(np.float64))
    error = np.abs(apply(getattr(ops, name), cpu_backend(machine), x) - exact)
    assert (error / np.spacing(np.abs(exact).astype(np.float32))).max() <= last_places


@pytest.mark.parametrize(
    "name", ["exp", "log", "tanh", "sin", "cos", "sqrt", "sigmoid", "relu", "elu", "sign"]
)
def test_special_values(name, compiled):
    actual, expected = (apply(getattr(ops, name), b, SPECIAL) for b in (compiled, REFERENCE))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_remainders_are_exact_however_far_apart_the_operands(compiled, rng):
    a, b = (rng.choice([-1, 1], 3000) * np.exp2(rng.uniform(-30, 30, 3000)) for _ in range(2))
    a[:1000] = b[:1000].astype("f4") * rng.integers(-9, 9, 1000)
    x, y, a, b = leaf(3000), leaf(3000), a.astype("f4"), b.astype("f4")
    np.testing.assert_array_equal(Graph([x, y], [x % y])(compiled, a, b)[0], a % b)


def test_nan_wins_a_maximum_and_loses_in_pooling(compiled):
    x, array = leaf(1, 1, 2, 2), np.array([[[[1, np.nan], [3, 2]]]], np.float32)
    outputs = [x.max(), ops.maximum(x, 9).sum(), ops.minimum(0, x).sum(), ops.max_pool(x, 2).sum()]
    np.testing.assert_array_equal(Graph([x], outputs)(compiled, array), [np.nan] * 3 + [3])


def test_softmax_takes_extreme_scores(backend):
    scores = np.array([1e30, -1e30, -np.inf, 1e30], np.float32)
    assert apply(lambda x: ops.softmax(x, 0), backend, scores).tolist() == [0.5, 0, 0, 0.5]


@pytest.mark.parametrize("source", DTYPES)
def test_casts_between_all_types(source, compiled):
    floats = itertools.chain(SPECIAL, [0.9, -0.9, 255.5, 2**31, -(2**31), 2**32, 2**63])
    whole = [0, 1, -1, 255, 256, 2**31 - 1, -(2**31), 2**40 + 1]
    array = np.array(list(floats) if "float" in source else whole).astype(source)
    x = leaf(None, dtype=source)
    graph = Graph([x], [x.astype(target) for target in DTYPES])
    for actual, expected in zip(graph(compiled, array), graph(REFERENCE, array), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("machine", MACHINES, ids=machine_id)
def test_large_reductions_are_accurate(machine, rng):
    x = leaf(None, None, 3)
    graph = Graph([x], [x.sum(), x.sum((0, 1)), x.sum((0, 2)), x.max((1, 2)), x.sum(1)])
    for shape in [(1, 100_003, 3), (331, 257, 3), (20_011, 2, 3)]:
        graph.check(cpu_backend(machine), rng.random(shape, np.float32))
