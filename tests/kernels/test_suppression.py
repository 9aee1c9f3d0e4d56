"""The compiled non-maximum suppression, against its reference and the host's own."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dragonlite.core.sizes import symbol
from dragonlite.graph.primitives.suppression import Survivors
from dragonlite.ops.suppression import suppress_adaptively
from tests.support.graphs import MACHINES, Graph, cpu_backend, leaf


@pytest.mark.parametrize("count", [0, 40, 600])
@pytest.mark.parametrize(
    "op", [Survivors(0.3, 9), Survivors(0.9, 999, 0.97)], ids=["few", "adaptive"]
)
def test_on_each_device(compiled, rng, op, count):
    corners = rng.random((2, count, 2), np.float32)
    inputs = leaf(2, count, 4), leaf(2, count)
    scores = np.where(rng.random((2, count)) < 0.2, -np.inf, 1).astype(np.float32)
    Graph(inputs, [op(*inputs)]).check(
        compiled, np.concatenate([corners, corners + 0.4], 2), scores
    )


@settings(max_examples=20)
@given(
    machine=st.sampled_from(MACHINES),
    shape=st.tuples(st.integers(0, 3), st.integers(0, 70)),
    op=st.builds(
        Survivors,
        st.sampled_from([0.1, 0.8]),
        st.sampled_from([0, 3, 99]),
        st.sampled_from([1.0, 0.9]),
    ),
)
def test_any_boxes(machine, shape, op):
    rng, sizes = np.random.default_rng(0), (symbol("groups"), symbol("count"))
    corners = rng.random((*shape, 2), np.float32)
    boxes = np.concatenate([corners, corners + rng.random((*shape, 2), np.float32).round(1)], 2)
    scores = np.where(rng.random(shape) < 0.2, -np.inf, 1).astype(np.float32)
    inputs = leaf(*sizes, 4), leaf(*sizes)
    graph = Graph(inputs, [op(*inputs)])
    graph.check(cpu_backend(machine), boxes, scores)
    for group, mask in enumerate(graph(cpu_backend(machine), boxes, scores)[0]):
        (places,) = np.isfinite(scores[group]).nonzero()
        with np.errstate(all="ignore"):
            kept = suppress_adaptively(boxes[group, places].T, op.max_overlap, op.eta)
        assert mask.nonzero()[0].tolist() == places[kept][: op.limit].tolist()
