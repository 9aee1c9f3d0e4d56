"""bfloat16 through each library and our own kernels, against the reference's rounding."""

import os

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops
from dragonlite.backends.cuda import skeletons
from tests.support.graphs import normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("route", ["cuDNN", "im2col", "plain"])
def test_a_nets_values_and_gradients(route, cuda, rng, monkeypatch):
    if (
        route == "cuDNN"
        and os.environ.get("CUDA_ON_HOST")
        and not os.environ.get("CUDA_ON_HOST_CUDNN")
    ):
        pytest.skip("the simulated GPU has no cuDNN")
    dg.gpu.configure(cudnn=route == "cuDNN", cublas=route != "plain")
    monkeypatch.setattr(skeletons, "LEAST_FOR_VECTORS", 0 if route == "im2col" else 2**62)
    first, second = nn.Conv2d(8, 8, 3, pad=1), nn.Conv2d(8, 8, 3)
    model = nn.Sequential(first, ops.tanh, nn.AvgPool(2), second, ops.tanh, nn.Dense(32, 4))
    x, batch = dg.Tensor("x", (3, 8, 8, 8)), normal(rng, 3, 8, 8, 8)
    y = model(x)
    outputs = [y, *dg.grad(y * y, [x, *model.parameters().values()])]

    def results(device, precision):
        with dg.device_scope(device), dg.precision_scope(precision):
            return dg.function(x, outputs)(batch)

    before = cuda.libraries.chosen[route]
    found = results("gpu", "bfloat16")
    assert cuda.libraries.chosen[route] >= before + 5
    for actual, rounded, exact in zip(
        found, results("reference", "bfloat16"), results("reference", "float32"), strict=True
    ):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - rounded) < 0.02 * np.linalg.norm(exact)
        assert np.linalg.norm(actual - exact) > 1e-4 * np.linalg.norm(exact)
