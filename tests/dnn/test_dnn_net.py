"""`dnn.Net`, against `caffe.Net` and against OpenCV 4."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dragonlite import dnn
from dragonlite.errors import Error
from tests.support.deploy import CLASSIFIER, DETECTOR, FEATURES, outputs, saved
from tests.support.nets import conv, inputs, layer


@pytest.fixture
def x(rng):
    return rng.normal(size=(2, 3, 8, 8)).astype(np.float32)


def run(net, blob, *names):
    net.setInput(blob)
    return net.forward(*names)


def test_it_gives_copies_of_what_a_caffe_net_gives(tmp_path, x):
    twin, *files = saved(tmp_path, CLASSIFIER)
    net = dnn.readNetFromCaffe(*files)
    first, second = run(net, x), run(net, -x)
    assert_allclose(first, outputs(twin, data=x)["prob"], atol=1e-6)
    assert_allclose(second, outputs(twin, data=-x)["prob"], atol=1e-6)
    assert (first.shape, first.dtype) == ((2, 5), np.float32)


def test_a_layer_gives_its_value_from_before_an_in_place_relu(tmp_path, x, backend):
    twin, *files = saved(tmp_path, FEATURES)
    net = dnn.readNetFromCaffe(*files)
    before, after, end = run(net, x, ["conv", "relu", "pool"])
    assert before.min() < 0
    assert_array_equal(after, np.maximum(before, 0))
    assert_allclose(net.forward("conv"), before, atol=1e-5)
    assert_allclose(end, outputs(twin, data=x)["pool"], atol=1e-5)


def test_an_input_may_be_uint8_of_a_new_size_with_a_mean_and_a_scale(tmp_path, rng):
    twin, *files = saved(tmp_path, FEATURES)
    net = dnn.readNetFromCaffe(*files)
    for shape in [(1, 3, 9, 14), (3, 3, 5, 6)]:
        pixels = rng.integers(256, size=shape, dtype=np.uint8)
        net.setInput(pixels, "data", 0.01, (100, 110, 120))
        scaled = (pixels - np.reshape([100, 110, 120], (3, 1, 1))) * 0.01
        assert_allclose(net.forward(), outputs(twin, data=scaled)["pool"], atol=1e-5)


def test_every_way_of_reading_gives_the_same_net(tmp_path, x):
    _, text, weights = saved(tmp_path, CLASSIFIER)
    expected = run(dnn.readNetFromCaffe(text, weights), x)
    for net in (
        dnn.readNetFromCaffe(Path(text), Path(weights)),
        dnn.readNetFromCaffe(Path(text).read_bytes(), np.fromfile(weights, np.uint8)),
        dnn.readNet(text, weights),
        dnn.readNet(weights, text),
        dnn.readNet("caffe", Path(weights).read_bytes(), Path(text).read_bytes()),
    ):
        assert_array_equal(run(net, x), expected)


def test_it_describes_its_layers(tmp_path, x):
    twin, *files = saved(tmp_path, CLASSIFIER)
    net = dnn.readNetFromCaffe(*files)
    assert dnn.Net().empty() and not net.empty()
    assert net.getLayerNames() == ("conv", "relu", "pool", "ip", "prob")
    assert (net.getLayerId("relu"), net.getLayerId("none")) == (2, -1)
    assert net.getUnconnectedOutLayers().tolist() == [5]
    assert net.getUnconnectedOutLayersNames() == ("prob",)
    assert_array_equal(net.getLayer(1).blobs[0], twin.params["conv"][0].data)
    run(net, x)
    total, ticks = net.getPerfProfile()
    assert len(ticks) == 5 and total == ticks.sum() > 0


def test_a_convolution_is_named_after_its_top(tmp_path, x):
    twin, *files = saved(tmp_path, inputs(data=x.shape) + conv("data", "maps", 2, 1, name="conv"))
    net = dnn.readNetFromCaffe(*files)
    assert net.getLayerNames() == net.getUnconnectedOutLayersNames() == ("maps",)
    for found in run(net, x, ["maps", "conv"]):
        assert_allclose(found, outputs(twin, data=x)["maps"], atol=1e-6)


def test_detections_come_by_image_and_score_and_then_zeros(tmp_path, x):
    twin, *files = saved(tmp_path, DETECTOR)
    found = run(dnn.readNetFromCaffe(*files), x)
    rows = sorted(outputs(twin, data=x)["boxes"][0, 0].tolist(), key=lambda r: (r[0], -r[2]))
    assert found.shape == (1, 1, 80, 7) and 2 < len(rows) < 80
    assert_allclose(found[0, 0, : len(rows)], rows, atol=1e-5)
    assert not found[0, 0, len(rows) :].any()


@pytest.mark.parametrize("text", [CLASSIFIER, DETECTOR], ids=["classifier", "detector"])
def test_opencv_gives_the_same_names_shapes_and_results(tmp_path, x, opencv4, text):
    _, *files = saved(tmp_path, text)
    ours, theirs = dnn.readNetFromCaffe(*files), opencv4.dnn.readNetFromCaffe(*files)
    assert ours.getLayerNames() == theirs.getLayerNames()
    assert_array_equal(ours.getUnconnectedOutLayers(), theirs.getUnconnectedOutLayers())
    for a, b in zip(ours.getLayer(1).blobs, theirs.getLayer(1).blobs, strict=True):
        assert_array_equal(a, b, strict=True)
    for blob in (x[:1], x):
        assert_allclose(run(ours, blob), run(theirs, blob), atol=1e-5)
    assert_allclose(ours.forward("conv"), theirs.forward("conv"), atol=1e-5)


def test_blobs_are_set_by_hand_as_in_colorization(x, rng):
    text = (
        inputs(data=(1, 3, 8, 8))
        + layer("Scale", "data", "sharp", "scale_param { bias_term: false }")
        + conv("sharp", "ab", 2, 1)
        + layer("Silence", "ab", "", name="hush")
    )
    net, points = dnn.readNetFromCaffe(text.encode()), rng.normal(size=(2, 3))
    net.getLayer(net.getLayerId("ab")).blobs = [points.reshape(2, 3, 1, 1).astype("float32")]
    for factor in (2.606, 1):  # the second is set after a pass
        net.getLayer("sharp").blobs = [np.full([1, 3], factor, "float32")]
        assert_allclose(run(net, x), np.einsum("oc,nchw->nohw", points, x) * factor, atol=1e-5)


class CentreCrop:
    def __init__(self, params, blobs):
        self.window = None

    def getMemoryShapes(self, inputs):
        (n, c, rows, columns), (_, _, height, width) = inputs
        top, left = (rows - height) // 2, (columns - width) // 2
        self.window = np.s_[..., top : top + height, left : left + width]
        return [[n, c, height, width]]

    def forward(self, inputs):
        return [inputs[0][self.window]]


@pytest.mark.parametrize("module", ["dragonlite.dnn", "cv2"])
def test_a_registered_crop_replaces_ours_as_in_hed(tmp_path, rng, module):
    owner = pytest.importorskip(module)
    text = inputs(data=(1, 3, 8, 8)) + conv("data", "wide", 2, 1, "pad: 2")
    text += layer("Crop", "wide data", "cut") + layer("Sigmoid", "cut", "edges")
    _, *files = saved(tmp_path, text)
    net = dnn.readNetFromCaffe(*files)
    owner.dnn_registerLayer("Crop", CentreCrop)
    try:
        for shape in [(1, 3, 8, 8), (2, 3, 5, 11)]:
            blob = rng.normal(size=shape)
            wide, edges = run(net, blob, ["wide", "edges"])
            assert_allclose(edges, 1 / (1 + np.exp(-wide[..., 2:-2, 2:-2])), atol=1e-6)
    finally:
        owner.dnn_unregisterLayer("Crop")
    assert_array_equal(run(dnn.readNetFromCaffe(*files), blob, "cut"), wide[..., :5, :11])


def test_a_registered_class_gets_a_block_that_we_do_not_know(x):
    class Times:
        def __init__(self, params, blobs):
            self.getMemoryShapes = list
            self.forward = lambda inputs: [inputs[0] * float(params["by"])]

    text = inputs(data=x.shape) + layer("Times", "data", "y", "times_param { by: -2.5 }")
    net = dnn.readNetFromCaffe(text.encode())
    with pytest.raises(Error, match="times_param"):
        run(net, x)
    dnn.registerLayer("Times", Times)
    try:
        assert_allclose(run(net, x), x * -2.5)
    finally:
        dnn.unregisterLayer("Times")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net, x: net.forward(), "input 'data' has not been set"),
        (lambda net, x: net.setInput(x, "image"), "no input named 'image'"),
        (lambda net, x: run(net, x, "prop"), "did you mean 'prob'"),
        (lambda net, x: run(net, x, 2.5), "a list of names"),
        (lambda net, x: run(net, x[:, :1]), "layer 'conv'.*its weights have shapes"),
        (lambda net, x: run(net, x[..., :5]), "layer 'ip'.*its weights have shapes"),
        (lambda net, x: (run(net, x), run(net, x[..., :5])), "layer 'ip'"),
        (lambda net, x: net.getLayer(6), "no layer 6"),
        (lambda net, x: setattr(net.getLayer(1), "blobs", x), "a list of arrays"),
        (lambda net, x: net.setPreferableTarget(99), "none of the DNN_TARGET_"),
    ],
)
def test_a_mistake_is_explained_and_the_net_still_works(tmp_path, x, mistake, message):
    twin, *files = saved(tmp_path, CLASSIFIER)
    net = dnn.readNetFromCaffe(*files)
    with pytest.raises(Error, match=message):
        mistake(net, x)
    assert_allclose(run(net, x), outputs(twin, data=x)["prob"], atol=1e-6)


def test_wrong_files_are_explained(tmp_path, x):
    _, text, weights = saved(tmp_path, CLASSIFIER)
    with pytest.raises(Error, match="the prototxt comes first"):
        dnn.readNetFromCaffe(weights, text)
    with pytest.raises(Error, match="has only weights"):
        dnn.readNet(weights)
    with pytest.raises(Error, match=r"layer 'conv'.*it has no weights"):
        run(dnn.readNetFromCaffe(text), x)


def test_an_image_in_place_of_a_blob_is_refused(tmp_path):
    _, *files = saved(tmp_path, CLASSIFIER)
    with pytest.raises(Error, match="give blobFromImage"):
        dnn.readNetFromCaffe(*files).setInput(np.zeros((8, 8, 3), np.uint8))


def test_a_replica_has_input_shapes_of_its_own(tmp_path):
    _, *files = saved(tmp_path, FEATURES)
    net = dnn.readNetFromCaffe(*files)
    declared = dict(net.wiring.declared)
    net.replica().setInputShape("data", (5, 3, 20, 20))
    assert net.wiring.declared == declared
