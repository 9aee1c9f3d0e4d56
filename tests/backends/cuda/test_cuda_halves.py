"""16-bit floats through each library and our own kernels, and the loss scale that float16 needs."""

import os

import numpy as np
import pytest

import dragonlite as dg
from dragonlite import nn, ops
from dragonlite.backends.cuda import skeletons
from dragonlite.errors import NonFiniteError
from dragonlite.runtime import loss_scaling
from tests.support.graphs import Graph, leaf, normal

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 0.02), ("float16", 0.003)])
@pytest.mark.parametrize("route", ["cuDNN", "im2col", "plain"])
def test_a_nets_values_and_gradients(route, precision, error, cuda, rng, monkeypatch):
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
    found = results("gpu", precision)
    assert cuda.libraries.chosen[route] >= before + 5
    for actual, rounded, exact in zip(
        found, results("reference", precision), results("reference", "float32"), strict=True
    ):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - rounded) < error * np.linalg.norm(exact)
        assert np.linalg.norm(actual - exact) > error / 200 * np.linalg.norm(exact)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("contract", "shape"),
    [(lambda x, w: x @ w, (8, 8)), (lambda x, w: ops.conv(x, w, pad=1), (4, 4, 3, 3))],
    ids=["product", "convolution"],
)
def test_a_float32_layer_may_feed_one_in_16_bits(contract, shape, precision, cuda, rng):
    x, w = leaf(*shape), leaf(*shape)
    hidden = ops.relu(contract(x, w))
    with dg.precision_scope(precision):
        y = contract(hidden, w)
    Graph([x, w], [y]).check(cuda, normal(rng, *shape), normal(rng, *shape), tolerance=0.02)


class Training:
    """A small convnet, trained on `gain` times its loss, at a rate that makes up for that."""

    def __init__(self, precision, gain):
        dg.set_random_seed(0)
        with dg.precision_scope(precision):
            model = nn.Sequential(
                nn.Conv2d(4, 8, 3), nn.BatchNorm(8), ops.relu, nn.Conv2d(8, 4, 1), nn.Dense(16, 3)
            )
            x, labels = dg.Tensor(shape=(6, 4, 4, 4)), dg.Tensor(shape=(6,), dtype="int64")
            loss = ops.softmax_cross_entropy(model(x), labels)
            self.weights = list(model.parameters().values())
            sgd = dg.updaters.SGD(0.1 / gain, momentum=0.9).minimize(loss * gain, self.weights)
            self._step = dg.function([x, labels], loss, updater=sgd)
        self._batch = normal(np.random.default_rng(0), *x.shape), np.arange(6) % 3

    def __call__(self, steps):
        return [float(self._step(*self._batch)) for _ in range(steps)]

    @property
    def scale(self):
        return float(self._step._step._scale.factor.read())


def test_gradients_too_small_for_float16_still_train(cuda):
    expected = Training("float32", 2.0**-22)(6)
    assert expected[-1] < 0.7 * expected[0]
    train = Training("float16", 2.0**-22)
    np.testing.assert_allclose(train(6), expected, rtol=0.03)
    assert train.scale == loss_scaling.LARGEST


def test_a_step_that_overflows_is_skipped_and_halves_the_scale(cuda):
    expected, train = Training("float32", 4096)(4), Training("float16", 4096)
    losses = train(14)
    skipped = losses.count(losses[0]) - 1
    assert (skipped > 2, train.scale) == (True, loss_scaling.INITIAL / 2**skipped)
    np.testing.assert_allclose(losses[skipped:][:4], expected, rtol=0.01)


def test_the_scale_grows_after_a_run_of_good_steps(cuda, monkeypatch):
    monkeypatch.setattr(loss_scaling, "GROWTH_INTERVAL", 2)
    train = Training("float16", 4)
    train(5)
    assert train.scale == 4 * loss_scaling.INITIAL


def test_a_gradient_that_no_scale_mends_raises(cuda):
    with dg.precision_scope("float16"):
        x, w = dg.Tensor(shape=(2, 2)), dg.shared(np.zeros((2, 2), np.float32), name="w")
        loss = ops.sqrt(x @ w).sum()
        step = dg.function(x, loss, updater=dg.updaters.SGD(0.1).minimize(loss, w))
    for _ in range(10):
        step(np.ones((2, 2)))
    with pytest.raises(NonFiniteError, match=r"gradient of .*w"):
        step(np.ones((2, 2)))
    assert not w.get_value().any()
