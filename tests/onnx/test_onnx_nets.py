"""Exported nets, in ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dragonlite.caffe as caffe
from dragonlite.onnx import ExportError
from tests.support import fork_cases, forks, layer_cases
from tests.support.deploy import CLASSIFIER, DETECTOR, FEATURES, outputs
from tests.support.nets import inputs, make_net

CASES = layer_cases.CASES | fork_cases.CASES | forks.CASES
RANDOM = {"DetectionGroupLoss of cascade-rcnn", "DataAugmentation of flownet"}


def assert_agree(session, net, **arrays):
    expected = outputs(net, **arrays)
    found = session.run(None, {x.name: arrays[x.name] for x in session.get_inputs()})
    for actual, wanted in zip(found, expected.values(), strict=True):
        assert actual.shape == wanted.shape
        assert_allclose(
            actual, wanted, rtol=1e-4, atol=1e-5 * max(1, abs(wanted).max(initial=0) / 10)
        )


@pytest.mark.parametrize("name", [name for name in CASES if name not in RANDOM])
def test_every_layer(tmp_path, exported, name):
    net = make_net(tmp_path, CASES[name].text, caffe.TEST)
    CASES[name].feed(net)
    assert_agree(exported(net), net, **{x: net.blobs[x].data.copy() for x in net.inputs})


@pytest.mark.parametrize(
    ("text", "declared", "sizes"),
    [
        (CLASSIFIER, ["batch", 3, 8, 8], [(8, 8)]),
        (FEATURES, ["batch", 3, "height", "width"], [(8, 8), (11, 14)]),
        (DETECTOR, ["batch", 3, "height", "width"], [(8, 8), (11, 14)]),
    ],
    ids=["classifier", "features", "detector"],
)
def test_the_batch_is_free_and_so_is_the_size_if_it_can_be(
    tmp_path, exported, rng, text, declared, sizes
):
    net = make_net(tmp_path, text, caffe.TEST)
    session = exported(net)
    assert session.get_inputs()[0].shape == declared
    for batch in (1, 3):
        for size in sizes:
            assert_agree(session, net, data=rng.standard_normal((batch, 3, *size), np.float32))


@pytest.mark.parametrize(
    "settings",
    [
        'type: "YoloDetectionOutput" yolo_detection_output_param { biases: [1, 2, 3, 1]',
        'type: "Yolov3DetectionOutput" yolov3_detection_output_param { biases: [9, 9, 8, 20] '
        "mask: [0, 1] mask_group_num: 1 anchors_scale: 8",
    ],
)
def test_yolos_outputs(settings, tmp_path, exported, rng):
    sizes = "num_classes: 3 num_box: 2 confidence_threshold: 0.3 }"
    text = (
        inputs(x=(2, 16, 4, 5)) + f'layer {{ name: "y" bottom: "x" top: "y" {settings} {sizes} }}'
    )
    net = make_net(tmp_path, text, caffe.TEST)
    assert_agree(exported(net), net, x=rng.standard_normal((2, 16, 4, 5), np.float32))
    assert 5 < net.blobs["y"].shape[2] < 80


def test_a_detector_that_finds_nothing(tmp_path, exported):
    net = make_net(tmp_path, DETECTOR.replace("e_threshold: 0.3", "e_threshold: 0.99"), caffe.TEST)
    assert_agree(exported(net), net, data=np.zeros((2, 3, 8, 8), np.float32))
    assert net.blobs["boxes"].data[0, 0, :, 1].tolist() == [-1, -1]


def test_outputs_and_a_fixed_size_can_be_chosen(tmp_path, exported):
    net = make_net(tmp_path, FEATURES, caffe.TEST)
    (y,) = exported(net, outputs="conv", fixed_size=True).get_outputs()
    assert (y.name, y.shape) == ("conv", ["batch", 4, 8, 8])


def test_a_layer_with_no_onnx_form_is_named_and_no_file_is_left(tmp_path, exported):
    text = DETECTOR.replace("nms_threshold: 0.3", "nms_threshold: 0.7 eta: 0.9")
    net = make_net(tmp_path, text, caffe.TEST)
    with pytest.raises(ExportError, match=r"net\.prototxt:\d+: layer 'boxes'.*threshold adapts"):
        exported(net)
    assert [path.name for path in tmp_path.iterdir()] == ["net.prototxt"]
