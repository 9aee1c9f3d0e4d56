"""The built-in layers that run on the host: in a net, called on tensors, and exported."""

import numpy as np
import pytest

import dragonlite as dg
import dragonlite.caffe as caffe
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.graph.walk import ancestors
from tests.support.graphs import assert_close
from tests.support.nets import inputs, layer, make_net

RPN = inputs(scores=(1, 18, 4, 5), offsets=(1, 36, 4, 5), im_info=(1, 3))
POOLED = layer("ROIPooling", "scores rois", "y", "roi_pooling_param { pooled_h: 2 pooled_w: 2 }")
LEVELS = "stride: 16 ratio: [0.5, 1, 2] scale: [1, 2, 4] min_level: 2 max_level: 3"
STAND_IN = "python_param { module: 'rpn.proposal_layer' layer: 'ProposalLayer' }"
FILTER = inputs(x=(4, 3), keep=(4,)) + layer("Filter", "x keep", "kept")

NETS = {
    "Filter": FILTER + layer("TanH", "kept", "y"),
    "DetectionOutput": inputs(offsets=(2, 12), scores=(2, 6), priors=(1, 2, 12))
    + layer(
        "DetectionOutput", "offsets scores priors", "a", "detection_output_param { num_classes: 2 }"
    )
    + layer("TanH", "a", "y"),
    "Proposal": RPN + layer("Proposal", "scores offsets im_info", "rois chances") + POOLED,
    "stand-in": RPN + layer("Python", "scores offsets im_info", "rois", STAND_IN) + POOLED,
    "pyramid": RPN
    + layer("Proposal", "scores offsets im_info", "rois high", f"proposal_param {{ {LEVELS} }}")
    + POOLED,
}


def arrays_for(net, rng):
    fixed = {"im_info": np.float32([[64, 80, 1]]), "keep": np.float32([1, 0, 0, 2])}
    return {x: fixed.get(x, rng.random(net.blobs[x].shape, np.float32)) for x in net.inputs}


@pytest.mark.parametrize("declared", [False, True], ids=["unknown shapes", "known shapes"])
@pytest.mark.parametrize("name", NETS)
def test_called_on_tensors_it_gives_what_the_net_does(tmp_path, backend, rng, name, declared):
    net = make_net(tmp_path, NETS[name], caffe.TEST)
    assert all(type(x) is caffe.Layer for x in net.layers)
    arrays = arrays_for(net, rng)
    xs = [dg.Tensor(x, shape=a.shape if declared else None).Variable() for x, a in arrays.items()]
    ys = dg.function(xs, [*net(*xs, outputs=net.outputs)])(*arrays.values())
    expected = net.forward(**arrays)
    for output, y in zip(net.outputs, ys, strict=True):
        assert_close(y, expected[output], 1e-5)
    assert any(isinstance(node.op, LayerOp) for node in ancestors([net.blobs["y"].tensor]))


@pytest.mark.parametrize("name", sorted(NETS.keys() - {"pyramid"}))
def test_later_layers_are_exported_with_it(tmp_path, reference, rng, name):
    runtime = pytest.importorskip("onnxruntime")
    net = make_net(tmp_path, NETS[name], caffe.TEST)
    arrays = arrays_for(net, rng)
    dg.onnx.export(net, tmp_path / "net.onnx")
    found = runtime.InferenceSession(tmp_path / "net.onnx").run(net.outputs, arrays)
    expected = net.forward(**arrays)
    for output, y in zip(net.outputs, found, strict=True):
        assert_close(y, expected[output], 1e-4)


@pytest.mark.parametrize("keep", [[1, 0, 0, 2], [0, 0, 0, 0]])
def test_filters_gradient_goes_to_the_selected_samples(tmp_path, backend, rng, keep):
    net = make_net(tmp_path, "force_backward: true\n" + FILTER)
    values, keep = rng.random((4, 3), np.float32), np.float32(keep)
    expected = 2 * values * (keep != 0)[:, None]
    x, selector = dg.Tensor("x").Variable(), dg.Tensor("keep").Variable()
    kept = net.layer_dict["kept"](x, selector)
    gradient = dg.function([x, selector], dg.grad((kept * kept).sum(), x))
    assert_close(gradient(values, keep), expected)
    assert_close(net.backward(kept=2 * net.forward(x=values, keep=keep)["kept"])["x"], expected)


def test_reshape_sizes_filters_top_by_its_selector(tmp_path):
    net = make_net(tmp_path, FILTER)
    assert net.blobs["kept"].shape == (4, 3)
    net.blobs["keep"].data[1] = 1
    net.reshape()
    assert net.blobs["kept"].shape == (1, 3)
