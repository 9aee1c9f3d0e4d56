"""Arrays that are on the GPU already."""

import numpy as np
import pytest

import dragonlite as dg
from dragonlite.errors import DeviceError, DTypeError, ShapeError
from tests.support.nets import inputs, layer, make_net

pytestmark = pytest.mark.gpu

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def cupy(cuda):
    return cuda.gpu.cupy


def test_a_function_takes_and_gives_them_without_the_host(cupy):
    x = dg.Tensor(shape=(2, 3, 4))
    double = dg.function([x], x * 2)
    with cupy.cuda.Stream(non_blocking=True):  # the upload is still queued when the call comes
        results = [double(cupy.asarray(VALUES + n)) for n in range(3)]
        assert [y.get().tolist() for y in results] == [
            (2 * (VALUES + n)).tolist() for n in range(3)
        ]
    storages = *double._graph().arguments, *double._present_form().results
    assert all(x.memory._host is None for x in storages)
    assert isinstance(double(VALUES), np.ndarray)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.T, lambda x: x[:, ::-2, 1:], lambda x: x[:0], lambda x: x[1, 1, 1]],
)
def test_any_strides_are_fed_and_converted(view, dtype, cupy):
    w = dg.Tensor("w")
    dg.gpu.feed(w, view(cupy.asarray(VALUES.astype(dtype))))
    np.testing.assert_array_equal(dg.gpu.fetch(w).get(), view(VALUES), strict=True)
    np.testing.assert_array_equal(w.get_value(), view(VALUES), strict=True)


def test_a_net_takes_them_and_any_blob_can_be_fetched(cupy, tmp_path):
    text = inputs(data=VALUES.shape) + layer("Power", "data", "a", "power_param { shift: 1 }")
    net = make_net(tmp_path, text + layer("Power", "a", "b", "power_param { scale: 2 }"))
    np.testing.assert_array_equal(net.forward(data=cupy.asarray(VALUES))["b"], 2 * VALUES + 2)
    dg.gpu.feed(net.blobs["data"], cupy.asarray(-VALUES))
    net.forward()
    np.testing.assert_array_equal(dg.gpu.fetch(net.blobs["a"]).get(), 1 - VALUES)
    with pytest.raises(ShapeError, match=r"has shape \(3, 4\), but the blob"):
        net.forward(data=cupy.asarray(VALUES[0]))


def test_what_does_not_fit_is_refused(cupy):
    w, array = dg.shared(np.ones(3, np.int64)), cupy.asarray(np.arange(4))
    with pytest.raises(ShapeError, match=r"not \(4,\)"):
        dg.gpu.feed(w, array)
    for dtype in ("float32", "float16"):
        with pytest.raises(DTypeError, match=f"is {dtype} on the GPU"):
            dg.gpu.feed(w, cupy.asarray(np.ones(3, dtype)))
    with pytest.raises(DTypeError, match="not on a GPU"):
        dg.gpu.feed(w, np.arange(3))
    with pytest.raises(DTypeError, match="neither a tensor nor a blob"):
        dg.gpu.fetch("w")
    with pytest.raises(DeviceError, match=r"gpu\.feed"):
        w.set_value(array)
    assert w.get_value().tolist() == [1, 1, 1]


def test_pytorch_tensors_go_in_and_out(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    x = dg.Tensor(shape=(4, 3))
    y = dg.function([x], x + 1)(torch.tensor(VALUES[0], device="cuda").T)
    assert torch.from_dlpack(y).tolist() == (VALUES[0].T + 1).tolist()
