"""Top-k and scatters along long axes, against the reference."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops
from dragonlite.core.sizes import symbol
from tests.support.graphs import leaf

pytestmark = pytest.mark.gpu


def assert_same_as_the_reference(inputs, outputs, *batches):
    ours = dg.function(inputs, outputs)
    with dg.device_scope("reference"):
        reference = dg.function(inputs, outputs)
    for batch in batches:
        np.testing.assert_equal(ours(*batch), reference(*batch))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_top_k_and_sort_with_ties_at_any_length(dtype, cuda, rng, capsys):
    x = leaf(symbol("length", 600), 2, dtype=dtype)
    lowest = -np.inf if dtype == "float32" else -(2**63)
    choices = np.array([lowest, 0, 1, 2, 3, np.nan if dtype == "float32" else 9], dtype)
    outputs = [ops.top_k(x, 40, 0)[1], ops.argsort(x, 0)]
    assert_same_as_the_reference(
        [x], outputs, *([rng.choice(choices, (n, 2))] for n in (600, 41, 1100))
    )
    dg.function(x, outputs).explain()
    assert "MergeRuns" in capsys.readouterr().out


def test_an_embeddings_gradient_and_a_last_write(cuda, rng):
    rows, indices = leaf(700, 3), leaf(700, dtype="int64")
    table = ops.fill((900, 3))
    outputs = [
        ops.index_add(table, indices, rows),
        ops.put_along_axis(table, indices[:, None], rows, 0),
    ]
    batch = rng.standard_normal((700, 3), np.float32), rng.integers(0, 30, 700) ** 2
    assert_same_as_the_reference([rows, indices], outputs, batch)
