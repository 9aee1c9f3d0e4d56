"""The compiled bipartite matching, against its reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dragonlite.core.sizes import symbol
from dragonlite.graph.primitives.matching import GreedyPicks
from tests.support.graphs import MACHINES, Graph, cpu_backend, leaf


@settings(max_examples=20)
@given(
    machine=st.sampled_from(MACHINES),
    rows=st.integers(0, 9),
    count=st.integers(1, 6),
    seed=st.integers(0, 99),
)
def test_any_candidates(machine, rows, count, seed):
    rng, sizes = np.random.default_rng(seed), (symbol("rows"), symbol("count"))
    table = rng.integers(4, size=(rows, 6)).astype(np.float32)  # with many ties
    candidates = np.argsort(-table, 1, kind="stable")[:, :count]
    inputs = leaf(*sizes), leaf(*sizes, dtype="int64"), leaf(sizes[0], dtype="int64")
    arrays = np.take_along_axis(table, candidates, 1), candidates, rng.integers(2, size=rows)
    Graph(inputs, [GreedyPicks(2)(*inputs)]).check(cpu_backend(machine), *arrays)


@pytest.mark.parametrize("rows", [0, 7, 300])
def test_on_each_device(compiled, rng, rows):
    table = rng.integers(4, size=(rows, 6)).astype(np.float32)
    candidates = np.argsort(-table, 1, kind="stable")
    inputs = leaf(rows, 6), leaf(rows, 6, dtype="int64"), leaf(rows, dtype="int64")
    groups = np.minimum(rng.integers(3, size=rows) + np.arange(rows) % 280 // 9 * 2, 3)
    arrays = np.take_along_axis(table, candidates, 1), candidates, groups
    Graph(inputs, [GreedyPicks(4)(*inputs)]).check(compiled, *arrays)
