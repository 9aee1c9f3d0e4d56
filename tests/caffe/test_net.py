"""Running a net, and what it says about a bad definition or a bad call."""

import copy
import pickle

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.errors import BadIndexError, NetError, ShapeError
from dragonlite.kernels.trace import statistics
from dragonlite.train import freeze_bn
from tests.support import formulas
from tests.support.graphs import assert_close, normal
from tests.support.nets import LENET, conv, dense, feed, inputs, layer, make_net, pool, weights


def test_fifty_new_sizes_trace_no_kernel(tmp_path, compiled, rng):
    text = (
        inputs(data=(1, 3, 12, 12))
        + conv("data", "a", 4, 3)
        + layer("ReLU", "a", "a")
        + pool("a", "b")
        + conv("b", "c", 2, 1)
        + layer("Softmax", "c", "prob")
    )
    net = make_net(tmp_path, text, caffe.TEST)
    net.forward()
    traced = statistics.traced
    first, second = ([blob.data for blob in net.params[name]] for name in "ac")
    for number in range(50):
        x = normal(rng, 1 + number % 3, 3, 4 + number % 7, 4 + number // 7)
        net.blobs["data"].reshape(*x.shape)
        hidden = formulas.pool(np.maximum(formulas.conv(x, *first), 0), "max", 2, 2)
        assert_close(net.forward(data=x)["prob"], formulas.softmax(formulas.conv(hidden, *second)))
    assert statistics.traced == traced


def test_a_run_from_the_middle_sees_an_edit(tmp_path, backend):
    net = make_net(tmp_path, LENET)
    feed(net)
    net.forward()
    net.blobs["ip1"].data[...] = 0
    scores = net.forward(start="ip2", end="ip2")["ip2"]
    assert_close(scores, np.tile(net.params["ip2"][1].data, (4, 1)))


def test_backward_adds_to_the_parameters_diffs(tmp_path, backend):
    net = make_net(tmp_path, LENET)
    feed(net)
    net.forward()
    net.backward()
    diff = net.params["conv1"][0].diff
    once = diff.copy()
    net.backward()
    assert once.any()
    assert_close(diff, 2 * once)
    net.clear_param_diffs()
    assert not diff.any()


@pytest.mark.parametrize("sample", [(3,), (1, 2, 3, 3)], ids=["vectors", "clips"])
@pytest.mark.parametrize(
    "before",
    ["", layer("DummyData", "", "k", "dummy_data_param { shape { dim: 1 } }")],
    ids=["input first", "input second"],
)
def test_forward_all_takes_a_ragged_last_batch(tmp_path, rng, sample, before):
    net = make_net(tmp_path, before + inputs(x=(4, *sample)) + layer("TanH", "x", "y"))
    x = normal(rng, 10, *sample)
    assert_close(net.forward_all(x=x)["y"], np.tanh(x))
    assert_close(net.forward_backward_all(x=x)[0]["y"], np.tanh(x))


@pytest.mark.parametrize(
    ("kind", "tops", "fact"),
    [
        ("Data", "a b c", "3 tops, but takes 1 to 2"),
        ("MemoryData", "a", "1 tops, but takes 2"),
        ("HDF5Data", "", "0 tops, but takes 1 or more"),
    ],
)
def test_a_data_layer_with_the_wrong_number_of_tops(tmp_path, kind, tops, fact):
    with pytest.raises(NetError, match=fact):
        make_net(tmp_path, layer(kind, "", tops, name="source"))


def test_a_replica_keeps_statistics_frozen(tmp_path):
    net = make_net(tmp_path, inputs(x=(2, 1)) + layer("BatchNorm", "x", "y", name="bn"))
    for blob, value in zip(net.params["bn"], (1, 4, 1), strict=True):
        blob.data[...] = value
    freeze_bn(net)
    assert_close(net.replica().forward(x=np.array([[3], [5]]))["y"], np.array([[1], [2]], "f"))
    assert [blob.data.item() for blob in net.params["bn"]] == [1, 4, 1]


@pytest.mark.parametrize("kept", ["", dense("x", "y", 2)], ids=["no layer", "some layers"])
def test_missing_weights_are_reported_at_the_callers_line(tmp_path, kept):
    make_net(tmp_path, inputs(x=(2, 3)) + dense("x", "y", 2)).save(tmp_path / "w")
    make_net(tmp_path, inputs(x=(2, 3)) + kept + dense("x", "z", 2))
    with pytest.warns(UserWarning, match="matched by name") as caught:
        caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=tmp_path / "w")
    assert [warning.filename for warning in caught] == [__file__]


def test_weights_survive_saving(tmp_path):
    net = make_net(tmp_path, LENET)
    net.save(tmp_path / "w.caffemodel")
    loaded = caffe.Net(tmp_path / "net.prototxt", caffe.TEST, weights=tmp_path / "w.caffemodel")
    np.testing.assert_array_equal(weights(loaded), weights(net))
    wider = make_net(tmp_path, LENET.replace("num_output: 3", "num_output: 5"))
    with pytest.raises(NetError, match=r"(?s)'ip2'.*\(5, 10\), but \(3, 10\).*rename it"):
        wider.copy_from(tmp_path / "w.caffemodel")


def test_errors_in_a_pass_name_the_layer_and_leave_the_net_usable(tmp_path, backend):
    net = make_net(tmp_path, LENET)
    net.blobs["label"].data[0] = 3
    with pytest.raises(BadIndexError, match=r"net\.prototxt:9: layer 'loss'.*label 3"):
        net.forward()
    net.blobs["data"].reshape(4, 1, 20, 20)
    with pytest.raises(ShapeError, match=r"net\.prototxt:6: layer 'ip1'.*\(10, 96\)"):
        net.forward()
    net.blobs["data"].reshape(4, 1, 12, 12)
    feed(net)
    loss = net.forward()["loss"]
    labels = net.blobs["label"].data.astype(int)
    assert_close(loss, formulas.cross_entropy(net.blobs["ip2"].data, labels))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda net: net.forward(end="conv_1"), ValueError, "did you mean 'conv1'"),
        (lambda net: net.forward(["pool_1"]), KeyError, "did you mean 'pool1'"),
        (lambda net: net.forward(data=0), NetError, "all of them, or none"),
        (lambda net: net.forward(data=np.ones((2, 2)), label=0), ShapeError, "reshape"),
        (lambda net: net.blobs["data"].reshape((1, 2)), TypeError, "one by one"),
        (lambda net: net.set_input_arrays(None, None), NetError, "no MemoryData"),
        (pickle.dumps, NetError, "replica"),
        (copy.deepcopy, NetError, "replica"),
    ],
)
def test_bad_calls(call, kind, message, tmp_path):
    with pytest.raises(kind, match=message) as caught:
        call(make_net(tmp_path, LENET))
    assert isinstance(caught.value, dg.Error)


#: The last line is a bad layer named y. Then what the error says, and its remedy.
BAD_LAYERS = [
    (layer("Relu", "data", "y"), "unknown layer type", "did you mean 'ReLU'"),
    (layer("ReLU", "date", "y"), "bottom 'date'", "did you mean 'data'"),
    (layer("ReLU", "data label", "y"), "2 bottoms", "remove a bottom"),
    (layer("ReLU", "data", "label", name="y"), "produced by layer 'input'", "rename it"),
    (layer("ReLU", "data", "y", "param {}"), "1 param blocks", "remove"),
    (layer("ReLU", "data", "y", "loss_weight: [1, 2]"), "2 loss weights", "one for each"),
    (layer("ReLU", "data", "y", "propagate_down: [1, 0]"), "2 propagate_down", "one for each"),
    (layer("Eltwise", "data label", "y"), "(2, 3, 4, 4) and (2,)", "crop"),
    (layer("Concat", "data label", "y"), "(2, 3, 4, 4) and (2,)", "axis"),
    (layer("Softmax", "label", "y"), "axis 1 is out of range", "from -1 to 0"),
    (layer("SoftmaxWithLoss", "data label", "y"), "need 32 labels", "one class number"),
    (layer("Dropout", "data", "y", "dropout_param { dropout_ratio: 1 }"), "ratio is 1", "below 1"),
    (layer("Convolution", "data", "y"), "no kernel_size", "set kernel_size"),
    (conv("data", "y", 2, 5), "does not fit", "more padding"),
    (conv("data", "y", 2, 3, "group: 2"), "3 channels", "divide"),
    (conv("data", "y", 2, 3, "stride: 0"), "stride is 0", "at least 1"),
    (conv("label", "y", 2, 3), "shape (2,)", "4 axes"),
    (conv("data", "data", 2, 3, name="y"), "cannot work in place", "name of its own"),
    (pool("data", "y", "kernel_size: 2 pad: 2"), "not smaller", "less padding"),
    (dense("data", "y", 0), "no outputs", "set num_output"),
    (dense("data", "y", 2).replace("xavier", "xavire"), "unknown filler", "'xavier'"),
    (
        layer("ReLU", "data", "h", "include { phase: TEST }") + layer("ReLU", "h", "y"),
        "bottom 'h'",
        "layer 'h' (line 2) makes it",
    ),
]


@pytest.mark.parametrize(("text", "cause", "remedy"), BAD_LAYERS, ids=[x[1] for x in BAD_LAYERS])
def test_a_bad_layer_gives_file_line_layer_and_remedy(text, cause, remedy, tmp_path):
    text = inputs(data=(2, 3, 4, 4), label=(2,)) + text
    with pytest.raises(dg.Error) as caught:
        make_net(tmp_path, text)
    error, line = caught.value, text.count("\n")
    assert str(error).startswith(f"{tmp_path / 'net.prototxt'}:{line}: layer 'y'")
    assert cause in error.message
    assert remedy in error.fix
