"""Small deploy nets with their weights, as files."""

import dragonlite.caffe as caffe
from tests.support.nets import conv, dense, inputs, layer, make_net, pool

FEATURES = (
    inputs(data=(1, 3, 8, 8))
    + conv("data", "conv", 4, 3, "pad: 1")
    + layer("ReLU", "conv", "conv", name="relu")
    + pool("conv", "pool", "kernel_size: 3 stride: 2")
)
CLASSIFIER = FEATURES + dense("pool", "ip", 5) + layer("Softmax", "ip", "prob")


def _head(name, outputs):
    return (
        conv("pool", name, outputs, 1)
        + layer("Permute", name, f"{name}_last", "permute_param { order: [0, 2, 3, 1] }")
        + layer("Flatten", f"{name}_last", f"{name}_flat")
    )


_PRIORS = "prior_box_param { min_size: 3 variance: [0.1, 0.1, 0.2, 0.2] clip: false }"
_DETECTIONS = """detection_output_param {
  num_classes: 3 share_location: true background_label_id: 0 code_type: CENTER_SIZE
  keep_top_k: 40 confidence_threshold: 0.3 nms_param { nms_threshold: 0.3 top_k: 100 }
}"""
DETECTOR = (
    FEATURES
    + _head("loc", 4)
    + _head("conf", 3)
    + layer("Reshape", "conf_flat", "rows", "reshape_param { shape { dim: [0, -1, 3] } }")
    + layer("Softmax", "rows", "shares", "softmax_param { axis: 2 }")
    + layer("Flatten", "shares", "scores")
    + layer("PriorBox", "pool data", "priors", _PRIORS)
    + layer("DetectionOutput", "loc_flat scores priors", "boxes", _DETECTIONS)
)


def saved(folder, text):
    """The net, and the paths of its prototxt and its caffemodel."""
    net = make_net(folder, text, caffe.TEST)
    net.save(folder / "net.caffemodel")
    return net, str(folder / "net.prototxt"), str(folder / "net.caffemodel")


def outputs(net, **arrays):
    """Copies of a net's outputs, for inputs of any size."""
    for name, array in arrays.items():
        net.blobs[name].reshape(*array.shape)
    return {name: y.copy() for name, y in net.forward(**arrays).items()}
