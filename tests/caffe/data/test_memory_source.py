import numpy as np
import pytest

from dragonlite.caffe.data import MemorySource
from dragonlite.errors import NetError
from dragonlite.proto import caffe_pb2

DATA = np.arange(24, dtype=np.float32).reshape(4, 1, 2, 3)
LABELS = np.arange(4, dtype=np.float32)


@pytest.fixture
def source():
    sizes = {"batch_size": 2, "channels": 1, "height": 2, "width": 3}
    return MemorySource(caffe_pb2.LayerParameter(top=["x", "y"], memory_data_param=sizes))


@pytest.mark.parametrize("label_shape", [(4,), (4, 1, 1, 1)])
def test_batches_wrap_around_and_reset_starts_again(source, label_shape):
    assert source.shapes == [(2, 1, 2, 3), (2,)]
    source.reset(DATA, LABELS.reshape(label_shape))
    assert [source.next_batch()[1].ravel().tolist() for _ in range(3)] == [[0, 1], [2, 3], [0, 1]]
    source.reset(DATA, LABELS)
    np.testing.assert_array_equal(source.next_batch()[0], DATA[:2])


def test_writes_to_the_arrays_show_in_later_batches_only(source):
    data, labels = DATA.copy(), LABELS.copy()
    source.reset(data, labels)
    earlier = source.next_batch()
    data[...] = labels[...] = -1
    assert all((top == -1).all() for top in source.next_batch())
    np.testing.assert_array_equal(earlier[0], DATA[:2])


@pytest.mark.parametrize(
    ("data", "labels", "fact"),
    [
        (DATA.astype(np.float64), LABELS, "data array must be float32"),
        (DATA, [0, 1, 2, 3], "labels array must be float32"),
        (DATA[..., ::-1], LABELS, "contiguous"),
        (DATA.reshape(4, 2, 3, 1), LABELS, r"\(1, 2, 3\).*\(4, 2, 3, 1\)"),
        (DATA, LABELS[:2], r"\(4,\).*\(2,\)"),
        (DATA[:3], LABELS[:3], "multiple of batch size"),
    ],
)
def test_arrays_that_do_not_fit(source, data, labels, fact):
    with pytest.raises(NetError, match=fact):
        source.reset(data, labels)


def test_reading_before_reset(source):
    with pytest.raises(NetError, match="set_input_arrays"):
        source.next_batch()
