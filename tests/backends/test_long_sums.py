"""A sum of many equal terms is the worst case for rounding, since every error has one sign."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import ops

MANY = 1 << 20


def filter_gradient(*shape, group=1):
    def build(x):
        w = dg.shared(np.ones(shape, np.float32))
        return dg.grad(ops.conv2d(x, w, group=group).mean((0, 2, 3)).sum(), w)

    return build


@pytest.mark.parametrize(
    ("shape", "mean"),
    [
        ((8 * MANY,), lambda x: x.mean()),
        ((MANY, 3), lambda x: x.mean(0)),
        ((4, 3, 512, 512), lambda x: x.mean((0, 2, 3))),
        ((MANY,), lambda x: x @ (x * 10) / MANY),
        ((2, MANY), lambda x: x @ (x * 10).T / MANY),
        ((MANY, 5), lambda x: x.T @ (x * 10) / MANY),
        ((1, 2, 700, 700), lambda x: ops.avg_pool(x, 700)),
        ((8, 3, 258, 258), filter_gradient(4, 3, 3, 3)),
        ((8, 4, 258, 258), filter_gradient(4, 1, 3, 3, group=4)),
    ],
)
def test_a_long_sum_does_not_drift(shape, mean):
    x = dg.Tensor("x")
    np.testing.assert_allclose(dg.function(x, mean(x))(np.full(shape, 0.1, "f")), 0.1, rtol=1e-4)
