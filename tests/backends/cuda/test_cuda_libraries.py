"""Products and convolutions by each route, and what happens when a library is wrong."""

from functools import partial
from unittest.mock import Mock, patch

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite import ops
from dragonlite.backends.cuda.backend import CudaBackend
from dragonlite.backends.cuda.graphs import Queue
from dragonlite.backends.cuda.libraries import choice, cublas, im2col
from dragonlite.backends.cuda.libraries.loading import LibraryError
from dragonlite.errors import DeviceError, FallbackWarning
from tests.support.nets import conv, inputs, layer, make_net

pytestmark = pytest.mark.gpu

CONVOLUTIONS = {
    "strided": (partial(ops.conv, stride=2, pad=1), (3, 4, 8, 7), (8, 4, 3, 3), (8,)),
    "grouped": (partial(ops.conv, dilation=2, group=2), (2, 4, 7, 6), (6, 2, 2, 3)),
    "pointwise": (ops.conv, (2, 4, 3, 3), (4, 4, 1, 1)),
    "3-d": (partial(ops.conv, pad=1), (2, 2, 3, 4, 3), (4, 2, 2, 3, 2)),
}


@pytest.fixture
def chosen(cuda, monkeypatch):
    """The counts of each kind of routine, in a back end that has chosen none yet."""
    monkeypatch.setattr(cuda, "libraries", choice.Libraries(cuda.gpu))
    return cuda.libraries.chosen


def use(route):
    if route == "cuDNN" and not dg.gpu.configure().cudnn:
        pytest.skip("cuDNN is off; on the simulated GPU, set CUDA_ON_HOST_CUDNN=1")
    dg.gpu.configure(cudnn=route == "cuDNN", cublas=route != "plain")


def assert_matches_reference(formula, *shapes, dtype="float32", gradients=True):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape) for shape in shapes]

    def on(device):
        with dg.device_scope(device):
            inputs = [dg.Tensor(shape=shape, dtype=dtype) for shape in shapes]
            y = formula(*inputs)
            slopes = dg.grad((y * y).sum(), inputs) if gradients else []
            return dg.function(inputs, [y, *slopes])(*values)

    for found, expected in zip(on("gpu"), on("reference"), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("route", ["cuDNN", "im2col", "plain"])
def test_the_three_passes_of_a_convolution(route, name, chosen):
    use(route)
    assert_matches_reference(*CONVOLUTIONS[name])
    assert chosen == {route: 3}


def test_im2col_takes_a_large_batch_in_parts(chosen, monkeypatch):
    use("im2col")
    monkeypatch.setattr(im2col, "COLUMN_BYTES", 5000)  # two of the three images
    assert_matches_reference(*CONVOLUTIONS["strided"])


def test_cudnn_fuses_the_bias_and_relu(chosen, monkeypatch):
    use("cuDNN")
    monkeypatch.setattr(choice, "TIMED_FROM", 0)

    def formula(x, w, bias):
        return ops.max_pool(ops.relu(ops.conv(x, w, bias)), 2)

    assert_matches_reference(formula, (2, 8, 6, 6), (8, 8, 3, 3), (8,), gradients=False)
    assert chosen == {"cuDNN with bias and ReLU": 1}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("route", ["cuBLAS", "plain"])
def test_products_transposed_and_in_stacks(route, dtype, chosen):
    use(route)

    def formula(a, b, c):
        return (a.T @ b).reshape((2, 3, 4)) @ c

    assert_matches_reference(formula, (5, 6), (5, 4), (2, 4, 7), dtype=dtype)
    assert chosen == {route: 6}


def product_function():
    a, b = dg.Tensor(shape=(None, 128)), dg.Tensor(shape=(128, 128))
    return dg.function([a, b], a @ b)


def test_the_precision_applies_to_a_function_that_has_already_run(chosen, rng):
    multiply, a = product_function(), rng.normal(size=(128, 128)).astype(np.float32)
    errors = {}
    for precision in ("float32", "tf32"):
        dg.gpu.configure(precision=precision)
        errors[precision] = max(np.abs(multiply(a, a) - a @ a).max() for _ in range(3))
    assert errors["float32"] < 1e-3 < errors["tf32"] < 0.2
    assert chosen == {"cuBLAS": 2}  # each is checked once


def test_a_precision_scope_overrides_the_setting(chosen, rng):
    a = rng.normal(size=(128, 128)).astype(np.float32)
    for scope, setting in (("exact", "tf32"), ("float32", "tf32"), ("tf32", "float32")):
        with dg.precision_scope(scope):
            multiply = product_function()
        dg.gpu.configure(precision=setting)
        assert (np.abs(multiply(a, a) - a @ a).max() > 1e-3) == (scope == "tf32")


def mix_up(multiply, self, dtype, precision, sizes, a, b, c):
    multiply(self, dtype, precision, sizes, a, b._replace(transposed=True), c)


def leave_a_row(multiply, self, dtype, precision, sizes, *matrices):
    multiply(self, dtype, precision, (sizes[0], sizes[1] - 1, *sizes[2:]), *matrices)


def refuse(*arguments):
    raise LibraryError("it is not supported")


@pytest.mark.parametrize(
    ("fault", "words"),
    [(mix_up, "the plain kernel gives"), (leave_a_row, "128 elements"), (refuse, "not supported")],
)
def test_a_wrong_library_is_refused_or_replaced(fault, words, chosen, monkeypatch, rng):
    multiply = cublas.Cublas.multiply
    monkeypatch.setattr(cublas.Cublas, "multiply", lambda *given: fault(multiply, *given))
    run, b = product_function(), rng.normal(size=(128, 128))
    with pytest.raises(DeviceError, match=rf"cuBLAS \d+ fails on .*\(3, 128\).*{words}"):
        run(b[:3], b)
    monkeypatch.setenv("DRAGONLITE_STRICT", "0")
    with pytest.warns(FallbackWarning, match=words):
        np.testing.assert_allclose(run(b[:3], b), b[:3] @ b, atol=1e-3)
    assert chosen == {"plain": 1}


def test_without_cudnn_convolutions_use_im2col(chosen, monkeypatch):
    monkeypatch.setattr("dragonlite.backends.cuda.libraries.cudnn_api.load", refuse)
    dg.gpu.configure(cudnn=True)
    with pytest.raises(DeviceError, match="cuDNN does not start") as caught:
        assert_matches_reference(*CONVOLUTIONS["pointwise"])
    assert "pip install" in caught.value.fix
    monkeypatch.setenv("DRAGONLITE_STRICT", "0")
    with pytest.warns(FallbackWarning, match="will use im2col") as warned:
        assert_matches_reference(*CONVOLUTIONS["pointwise"])
    assert (len(warned), chosen) == (1, {"im2col": 3})


def test_work_that_cannot_be_captured_is_launched_kernel_by_kernel(cuda, monkeypatch):
    fresh = CudaBackend(0)
    monkeypatch.setattr("dragonlite.runtime.function.backend_for", lambda device: fresh)
    multiply, stream = cublas.Cublas.multiply, fresh.gpu.stream

    def waiting(*given):
        stream.synchronize()
        multiply(*given)

    monkeypatch.setattr(cublas.Cublas, "multiply", waiting)
    monkeypatch.setenv("DRAGONLITE_STRICT", "0")
    x = dg.Tensor(shape=(2, 2))
    cube = dg.function([x], x @ x @ x)
    with pytest.warns(FallbackWarning, match="cannot be captured"):
        assert [cube(n * np.eye(2))[0, 0] for n in range(4)] == [0, 1, 8, 27]
    assert fresh.gpu.queue.graph_launches == 0


@pytest.mark.parametrize("route", ["cuDNN", "im2col"])
def test_new_sizes_are_neither_searched_for_nor_tried_again(route, chosen, monkeypatch, rng):
    use(route)
    monkeypatch.setattr(choice, "Trial", Mock(wraps=choice.Trial))
    x, w = (
        dg.Tensor(shape=(None, 8, None, None)),
        dg.shared(rng.normal(size=(8, 8, 3, 3)).astype("f")),
    )
    convolve = dg.function(x, ops.conv(x, w))
    for side in range(14, 18):
        found = convolve(np.ones((2, 8, side, side)))
        np.testing.assert_allclose(found[1, :, -1, -1], w.get_value().sum((1, 2, 3)), atol=1e-4)
    assert (chosen, choice.Trial.call_count) == ({route: 4}, 1)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_row_major_tensors_fall_back_through_copies(name, cuda, chosen, monkeypatch):
    dg.gpu.configure(cudnn=True)
    monkeypatch.setattr(cuda.libraries, "cudnn", lambda settings: None)
    assert_matches_reference(*CONVOLUTIONS[name])
    assert chosen == {"im2col": 3}


def test_a_deployed_net_folds_its_batch_norm_and_prepares_its_filters_once(cuda, rng, tmp_path):
    layers = conv("data", "conv", 8, 3) + layer("BatchNorm", "conv", "conv")
    layers += layer("Scale", "conv", "conv", "scale_param { bias_term: true }", name="scale")
    layers += layer("ReLU", "conv", "out")
    net = make_net(tmp_path, inputs(data=(2, 4, 6, 6)) + layers, phase=caffe.TEST)
    for blob in (blob for blobs in net.params.values() for blob in blobs):
        blob.data[...] = rng.uniform(0.5, 1, blob.data.shape)
    data = rng.normal(size=(2, 4, 6, 6))
    found = net.forward(data=data)["out"].copy()
    with patch.object(Queue, "submit", autospec=True, side_effect=Queue.submit) as submit:
        net.forward(data=data)
    (work,) = [call.args[1] for call in submit.call_args_list]
    # Without cuDNN, the input is transposed, and the bias and the ReLU ride on the way back.
    assert len(work.launches) == (1 if dg.gpu.configure().cudnn else 3)
    caffe.set_mode_cpu()
    np.testing.assert_allclose(found, net.forward(data=data)["out"], atol=1e-4)
