"""The `Model` classes, and a net's rarer calls, against OpenCV 4."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dragonlite import dnn
from dragonlite.errors import Error
from tests.support.deploy import CLASSIFIER, DETECTOR, FEATURES, saved
from tests.support.nets import layer

HALVES = FEATURES + layer(
    "Slice", "pool", "first second", "slice_param { slice_point: 1 }", name="halves"
)
SHAPE = (2, 3, 8, 8)


@pytest.fixture
def frame(rng):
    return rng.integers(256, size=(30, 41, 3), dtype=np.uint8)


def assert_same(found, expected):
    if isinstance(expected, tuple):
        assert isinstance(found, tuple) and len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    else:
        assert type(found) is type(expected)
        assert found == (pytest.approx(expected, 1e-4) if type(found) is float else expected)


def scaled(model):
    model.setInputScale((0.01,) * 3).setInputMean((100, 110, 120)).setInputSwapRB(True)
    return model


def with_params(model):
    model.setInputParams(0.02, (12, 9), (90, 100, 110), crop=True)
    return model


MODEL_CALLS = {
    "predict": ("Model", FEATURES, lambda m, x: scaled(m).setInputSize(9, 7).predict(x)),
    "predict with params": ("Model", FEATURES, lambda m, x: with_params(m).predict(frame=x)),
    "one scale": ("Model", FEATURES, lambda m, x: m.setInputScale(0.01).predict(x)),
    "outputs": ("Model", CLASSIFIER, lambda m, x: scaled(m).setOutputNames(["ip"]).predict(x)),
    "classify": ("ClassificationModel", CLASSIFIER, lambda m, x: scaled(m).classify(x)),
    "classify with softmax": (
        "ClassificationModel",
        CLASSIFIER,
        lambda m, x: scaled(m).setEnableSoftmaxPostProcessing(True).classify(x),
    ),
    "segment": ("SegmentationModel", FEATURES, lambda m, x: with_params(m).segment(x)),
    "estimate": ("KeypointsModel", FEATURES, lambda m, x: with_params(m).estimate(x, 0.3)),
    "detect": ("DetectionModel", DETECTOR, lambda m, x: with_params(m).detect(x, 0.35)),
    "detect with NMS": (
        "DetectionModel",
        DETECTOR,
        lambda m, x: with_params(m).detect(x, 0.3, 0.1),
    ),
    "detect nothing": ("DetectionModel", DETECTOR, lambda m, x: with_params(m).detect(x, 2)),
}


@pytest.mark.parametrize("name", MODEL_CALLS)
def test_a_model_gives_what_opencvs_gives(tmp_path, opencv4, frame, name):
    kind, text, call = MODEL_CALLS[name]
    _, *files = saved(tmp_path, text)
    theirs = getattr(opencv4.dnn, kind)(*files)
    expected = call(theirs, frame)
    for arguments in (files, files[::-1], [dnn.readNet(*files)]):
        assert_same(call(getattr(dnn, kind)(*arguments), frame), expected)


NET_CALLS = {
    "all tops": lambda net: net.forward([], "halves"),
    "all tops of the last": lambda net: net.forward([]),
    "all tops by keyword": lambda net: net.forward(outputBlobs=[], outputName="halves"),
    "all tops after None": lambda net: net.forward(None, "halves"),
    "names": lambda net: net.forward(outBlobNames=("pool", "halves"), outputBlobs=None),
    "names and arrays": lambda net: net.forward(["halves"], []),
    "no name": lambda net: net.forward(""),
    "retrieve": lambda net: net.forwardAndRetrieve(["halves"]),
    "flops": lambda net: (net.getFLOPS(SHAPE), net.getFLOPS(netInputShapes=[SHAPE])),
    "flops of a layer": lambda net: (net.getFLOPS(1, SHAPE), net.getFLOPS(3, [(1, 3, 9, 9)])),
    "shapes": lambda net: net.getLayersShapes(SHAPE),
    "memory": lambda net: (net.getMemoryConsumption(SHAPE), net.getMemoryConsumption(1, SHAPE)),
    "a parameter": lambda net: (net.getParam(layerName="conv", numParam=1), net.getParam(1)),
    "inputs' places": lambda net: tuple(map(net.getLayer(0).outputNameToIndex, ["data", "info"])),
    "types": lambda net: (net.getLayerTypes(), net.getLayersCount("ReLU")),
    "a layer by name": lambda net: net.getLayer(layerName="pool").type,
}


@pytest.mark.parametrize("name", NET_CALLS)
def test_each_overload_gives_what_opencvs_gives(tmp_path, opencv4, rng, name):
    _, *files = saved(tmp_path, HALVES)
    nets, blob = [x.readNet(*files) for x in (dnn, opencv4.dnn)], rng.random(SHAPE, np.float32)
    for net in nets:
        net.setInput(blob)
    assert_same(*map(NET_CALLS[name], nets))


def test_a_classifier_needs_no_opencv(tmp_path, frame):
    twin, *files = saved(tmp_path, CLASSIFIER)
    scores = twin.forward(data=frame[None, :8, :8].transpose(0, 3, 1, 2) / 100)["prob"]
    found = dnn.ClassificationModel(*files).setInputScale(0.01).classify(frame[:8, :8])
    assert found == (scores.argmax(), pytest.approx(scores.max(), rel=1e-4))


def test_a_model_of_the_wrong_kind_is_explained(tmp_path, frame):
    _, *files = saved(tmp_path, CLASSIFIER)
    with pytest.raises(Error, match="ends in a Softmax layer"):
        dnn.DetectionModel(*files).detect(frame)
    with pytest.raises(Error, match=r"not \(1, classes, height, width\)"):
        dnn.SegmentationModel(*files).segment(frame)


def test_a_dump_is_graphviz_whatever_the_names(tmp_path):
    pydot = pytest.importorskip("pydot")
    net = dnn.readNetFromCaffe(FEATURES.replace('"relu"', r'"a \"b\" \\"').encode())
    net.dumpToFile(tmp_path / "net.dot")
    (graph,) = pydot.graph_from_dot_file(tmp_path / "net.dot")
    edges = [edge.get_source() + edge.get_destination() for edge in graph.get_edges()]
    assert edges == ["01", "12", "23"]
