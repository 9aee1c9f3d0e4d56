"""Exported layers, in OpenCV 4's own ONNX reader."""

import re

import pytest
from numpy.testing import assert_allclose

import dragonlite.caffe as caffe
from dragonlite.onnx import export
from tests.support import fork_cases, layer_cases
from tests.support.deploy import outputs
from tests.support.nets import make_net

# What docs/onnx.md says that OpenCV refuses; and cases with an unread input, or with no input.
REFUSED = re.compile(
    r"Loss|ROI|Filter|Reduction MEAN|Deconvolution 3-d|^Upsample( with clashes)?$"
    r"|^Crop$|like a bottom|BilinearResize|Parameter|PriorBox"
)
CASES = layer_cases.CASES | fork_cases.CASES


@pytest.mark.parametrize("name", [name for name in CASES if not REFUSED.search(name)])
def test_every_layer_at_a_fixed_size(tmp_path, name):
    cv2, onnx = pytest.importorskip("cv2"), pytest.importorskip("onnx")
    net, path = make_net(tmp_path, CASES[name].text, caffe.TEST), str(tmp_path / "net.onnx")
    CASES[name].feed(net)
    arrays = {x: net.blobs[x].data.copy() for x in net.inputs}
    export(net, path, fixed_batch=True)
    theirs = cv2.dnn.readNetFromONNX(path)
    for x, array in arrays.items():
        theirs.setInput(array, x)
    found = theirs.forward([y.name for y in onnx.load(path).graph.output])
    for actual, wanted in zip(found, outputs(net, **arrays).values(), strict=True):
        assert_allclose(actual.ravel(), wanted.ravel(), rtol=2e-3, atol=1e-4)
