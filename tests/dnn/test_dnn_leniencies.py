"""Layers, settings and weights that OpenCV 4 accepts and Caffe does not, against OpenCV itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dragonlite import caffe, dnn
from dragonlite.errors import Error
from tests.support.nets import inputs, layer

pytestmark = pytest.mark.filterwarnings("ignore:.*as OpenCV does")

X = (2, 4, 5, 6)
FILTERS, BIAS, CHANNELS = (6, 4, 3, 3), (6,), (4,)


def one(kind, settings="", weights=(), tops="y", **given):
    """A layer on `x` and any other inputs. Shapes stand for values from 0.1 to 0.9 or -2 to 2."""
    given = {"x": X} | given
    return layer(kind, " ".join(given), tops, settings), weights, given


def conv(settings, *weights, kind="Convolution"):
    return one(kind, f"convolution_param {{ {settings} }}", weights)


def loose(kind, settings, *weights, **given):
    """With its settings in a block that no schema has."""
    return one(kind, f"some_param {{ {settings} }}", weights, **given)


def detections(settings, **given):
    corners = np.float32([[10, 20, 30, 50], [11, 20, 31, 50], [0, 0, 2, 2], [1, 1, 3, 3]])
    priors = np.stack([corners, np.full((4, 4), 0.1)]).reshape(1, 2, 16)
    block = f"""detection_output_param {{ num_classes: 3 share_location: true keep_top_k: 6
        background_label_id: 0 nms_param {{ nms_threshold: 0.25 }} {settings} }}"""
    return one("DetectionOutput", block, x=(1, 16), scores=(1, 12), priors=priors, **given)


SHARES = np.linspace(-0.9, 0.9, 24).reshape(2, 3, 2, 2)
ACTIVATIONS = """Mish HardSwish HardSigmoid Gelu GeluApproximation Selu Celu ThresholdedRelu Shrink
    Softplus Softsign Reciprocal Sign Ceil Floor Round Not Sin Cos Erf Sinh Cosh Atan Asinh Identity
    SoftMax ReLU6 Swish BNLL AbsVal ELU Exp Sigmoid TanH Dropout Power MVN Flatten"""
IN_PIXELS = "code_type: CENTER_SIZE normalized_bbox: false"
CASES = {
    **{kind: one(kind) for kind in ACTIVATIONS.split()},
    **{kind: one(kind, x=SHARES) for kind in ("Tan", "Asin", "Acos", "Atanh")},
    **{kind: one(kind, x=SHARES + 2) for kind in ("Sqrt", "Acosh", "Log")},
    "Shrink with settings": loose("Shrink", "bias: 0.2 lambd: 1"),
    "Celu with settings": loose("Celu", "alpha: 2"),
    "ReLU6 with limits": loose("ReLU6", "min_value: 0.1 max_value: 0.5"),
    "a fork's block": one("ReLU", "quantization_param { bits: 8 range { low: -1 } }"),
    "a fork's field": one("ReLU", "relu_param { negative_slope: 0.1 quantize: true } tag: 3"),
    "a setting in another block": loose("ReLU", "negative_slope: 0.1"),
    "spare training settings": one("ReLU", "param { lr_mult: 1 } loss_weight: [1, 2]"),
    "log softmax": loose("Softmax", "log_softmax: 1"),
    "a bias that is denied": conv("num_output: 6 kernel_size: 3 bias_term: false", FILTERS, BIAS),
    "a bias that is missing": conv("num_output: 6 kernel_size: 3", FILTERS),
    "groups from the weights": conv("num_output: 6 kernel_size: 3", (6, 2, 3, 3), BIAS),
    "a wrong group": conv("num_output: 6 kernel_size: 3 group: 2", FILTERS, BIAS),
    "an unknown filler": conv("num_output: 6 kernel_size: 3 weight_filler { type: 'a' }", FILTERS),
    "two spellings": conv(
        "num_output: 6 kernel_size: 1 kernel_h: 3 kernel_w: 3 stride: 2 stride_h: 1", FILTERS
    ),
    "four pads": conv("num_output: 6 kernel_size: 3 pad: [0, 1, 2, 3]", FILTERS),
    "pads by side": loose(
        "Convolution", "num_output: 6 kernel_size: 3 pad_l: 1 pad_t: 0 pad_r: 2 pad_b: 1", FILTERS
    ),
    "depthwise": conv("num_output: 8 kernel_size: 3", (8, 1, 3, 3), kind="ConvolutionDepthwise"),
    "deconvolution": conv(
        "num_output: 6 kernel_size: 2 stride: 2 bias_term: false",
        *((4, 6, 2, 2), BIAS),
        kind="Deconvolution",
    ),
    "filters as a matrix": one(
        "InnerProduct", "inner_product_param { num_output: 6 }", [(6, 4, 5, 6), (1, 1, 1, 6)]
    ),
    "an ignored bias": one(
        "InnerProduct", "inner_product_param { num_output: 6 bias_term: false }", [(6, 120), BIAS]
    ),
    "max pooling": one("Pooling", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }"),
    "global pooling": one("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    "padding that does not count": loose(
        "Pooling", "pool: AVE kernel_size: 3 pad: 1 ave_pool_padded_area: false"
    ),
    "BatchNorm": one("BatchNorm", "", [CHANNELS, CHANNELS, (1,)]),
    "BatchNorm with two blobs": one("BatchNorm", "", [CHANNELS] * 2),
    "BatchNorm with gains": loose("BatchNorm", "has_weight: 1 has_bias: 1", *[CHANNELS] * 4),
    "Scale": one("Scale", "scale_param { bias_term: true }", [CHANNELS] * 2),
    "Scale with only a bias": one("Scale", "scale_param { bias_term: true }", [CHANNELS]),
    "Scale over more axes": one("Scale", "", [(4, 5)]),
    "Scale by a gate": one("Scale", "scale_param { axis: 0 }", gate=(2, 4, 1, 1)),
    "Scale by a matrix": one("Scale", "scale_param { axis: 0 }", gate=(2, 4)),
    "Shift": one("Shift", "", [(2, 4)]),
    "PReLU": one("PReLU", "", [(1, 4, 1, 1)]),
    "PReLU with one slope": one("PReLU", "", [(1,)]),
    "ChannelsPReLU": one("ChannelsPReLU", "", [CHANNELS]),
    "Normalize with no scales": one("Normalize", "norm_param { across_spatial: false }"),
    "Normalize by the weights": loose("NormalizeBBox", "across_spatial: false", CHANNELS),
    "Normalize in L1": loose("Normalize", "p: 1"),
    "a gate": one("Eltwise", "eltwise_param { operation: PROD }", gate=(2, 4, 1, 1)),
    "a gate first": one("Eltwise", "eltwise_param { coeff: [2, -1] }", x=(2, 4, 1, 1), z=X),
    "a shape for one image": one("Reshape", "reshape_param { shape { dim: [1, 120] } }"),
    "a shape from a bottom": one("Reshape", like=(8, 30)),
    "fewer tops than slices": one("Slice", "slice_param { slice_point: [1, 3] }", tops="y z"),
    "both axes": one("Concat", "concat_param { axis: 2 concat_dim: 1 }", z=X),
    "LRN": one("LRN", "lrn_param { local_size: 3 alpha: 2 }"),
    "LRN with a bias": loose("LRN", "bias: 2 norm_by_size: false alpha: 0.5"),
    "MVN of a matrix": one("MVN", "mvn_param { across_channels: true }", x=(3, 7)),
    "Interp by a float": one("Interp", "interp_param { height: 9.0 width: 11.0 }"),
    "Resize": loose("Resize", "interpolation: nearest zoom_factor: 2"),
    "Resize linearly": loose("Resize", "interpolation: bilinear height: 7 width: 11"),
    "Resize at centres": loose("Resize", "interpolation: opencv_linear height: 7 width: 11"),
    "Resize at corners": loose(
        "Resize", "interpolation: bilinear align_corners: 1", like=(1, 1, 8, 9)
    ),
    "Resample": loose("Resample", "type: NEAREST height: 10 width: 9 antialias: false"),
    "Resample by a factor": loose("Resample", "type: NEAREST factor: 2"),
    "Resample with both": loose("Resample", "type: LINEAR factor: 1.0 height: 7 width: 9"),
    "Resample like a bottom": loose("Resample", "type: LINEAR factor: 1.0", like=(2, 1, 8, 9)),
    "Reorg": loose("Reorg", "reorg_stride: 2", x=(2, 8, 4, 6)),
    "MaxUnpool": loose(
        "MaxUnpool",
        "pool_k_h: 2 pool_k_w: 2 pool_stride_h: 2 pool_stride_w: 2 pool_pad_h: 0 pool_pad_w: 0",
        x=(1, 1, 2, 2),
        mask=np.reshape([0, 3, 13, 10], (1, 1, 2, 2)),
    ),
    "Correlation": loose("Correlation", "pad: 2 kernel_size: 1 max_displacement: 2", z=X),
    "Correlation in strides": loose(
        "Correlation", "pad: 4 kernel_size: 1 max_displacement: 4 stride_1: 2 stride_2: 2", z=X
    ),
    "FlowWarp": one("FlowWarp", flow=(2, 2, 5, 6)),
    "Accum": one("Accum", x=(1, 4, 5, 6), z=(1, 3, 3, 3)),
    "Accum like a bottom": loose("Accum", "have_reference: true", like=(2, 1, 9, 9)),
    "DataAugmentation": loose(
        "DataAugmentation", "recompute_mean: 1", (1,), (1, 3, 5, 6), (1, 3, 1, 1), x=(1, 3, 5, 6)
    ),
    "priors": one("PriorBox", "prior_box_param { min_size: 2.5 variance: 0.1 }", z=(2, 3, 9, 9)),
    "priors one by one": one(
        "PriorBox",
        """prior_box_param { width: [2, 3] height: [4, 1] variance: 0.1 clip: false
        offset_h: [0.25, 0.75] offset_w: [0.5, 0.25] }""",
        z=(2, 3, 9, 9),
    ),
    "detections": detections("code_type: CENTER_SIZE confidence_threshold: 0.01"),
    "detections in pixels": detections(IN_PIXELS),
    "detections in pixels, clipped": detections(f"{IN_PIXELS} clip: true", image=(1, 1, 40, 25)),
    "detections with y first": detections("code_type: CORNER } a_param { loc_pred_transposed: 1"),
}


def files(text, weights, rng):
    stored = caffe.proto.caffe_pb2.NetParameter()
    arrays = [rng.uniform(0.1, 0.9, shape) for shape in weights]
    stored.layer.add(name="y").blobs.extend(map(caffe.io.array_to_blobproto, arrays))
    return [np.frombuffer(x, np.uint8) for x in (text.encode(), stored.SerializeToString())]


@pytest.mark.parametrize("name", CASES)
def test_opencv_gives_the_same_result_and_count(opencv4, rng, name):
    text, weights, given = CASES[name]
    arrays = {k: rng.uniform(-2, 2, v) if isinstance(v, tuple) else v for k, v in given.items()}
    shapes = {key: array.shape for key, array in arrays.items()}
    buffers = files(inputs(**shapes) + text, weights, rng)
    theirs, ours = (module.readNetFromCaffe(*buffers) for module in (opencv4.dnn, dnn))
    assert ours.getFLOPS([*shapes.values()]) == theirs.getFLOPS([*shapes.values()])
    for key, array in arrays.items():
        for net in (theirs, ours):
            net.setInput(opencv4.Mat(np.float32(array), wrap_channels=False), key)
    expected, found = theirs.forward(), ours.forward()
    assert found.shape == expected.shape
    assert_allclose(found, expected, 1e-4, 1e-5)


def read(body, **shapes):
    return dnn.readNetFromCaffe((inputs(**shapes) + body).encode())


def test_settings_for_training_may_be_wrong():
    net = read(layer("Dropout", "x", "y", "param {} loss_weight: [1, 2] phase: TRAIN"), x=X)
    net.setInput(np.ones(X))
    assert_allclose(net.forward(), np.ones(X))


def test_a_layer_whose_meaning_follows_the_sizes_follows_them_later_too():
    net = read(layer("Eltwise", "x z", "y"), x=X, z=X)
    for first, second in [(X, X), (X, (2, 4, 1, 1)), ((2, 4, 1, 1), X), (X, X)]:
        x, z = (np.arange(np.prod(shape)).reshape(shape) for shape in (first, second))
        net.setInput(x, "x")
        net.setInput(z, "z")
        assert_allclose(net.forward(), x + z)


def test_weights_that_come_after_a_pass_take_effect():
    net = read(layer("Normalize", "x", "y"), x=(1, 2))
    net.setInput([[3, 4]])
    assert_allclose(net.forward(), [[0.6, 0.8]], 1e-6)
    net.getLayer("y").blobs = [np.float32([10, 20])]
    assert_allclose(net.forward(), [[6, 16]], 1e-6)


def test_a_field_with_no_effect_is_named_in_a_warning():
    net = read(layer("ReLU", "x", "y", "relu_param { negative_slop: 1 }"), x=(1, 2))
    net.setInput([[-1, 2]])
    with pytest.warns(UserWarning, match=r"(?s)ignoring negative_slop.*negative_slope"):
        assert net.forward().tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Celu", "a_param { alpha: big }", "alpha is big"),
        ("Reorg", "a_param { reorg_stride: 0 }", "stride is 0"),
        ("Resize", "a_param { interpolation: 'cubic' zoom_factor: 2 }", "cannot interpolate"),
        ("Pooling", "pooling_param { kernel_size: 2 pad_mode: 'SAME' }", "pad_mode is not supp"),
        ("Pooling", "a_param { kernel_size: 2 pool: MEDIAN }", "pool is MEDIAN"),
        ("Tile", "tile_param { tiles: 2 tile: 3 }", "tile"),
        ("ReLU", "a_param { b: }", "a_param"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(kind, settings, message):
    with pytest.raises(Error, match=f"(?s)<buffer>:2.*{message}"):
        net = read(layer(kind, "x", "y", settings), x=X)
        net.setInput(np.zeros(X))
        net.forward()
