"""What we lack is named with its fork, and a wrong setting with its line and a remedy."""

import re

import pytest

import dragonlite as dg
from tests.support.nets import inputs, layer, make_net

X = inputs(x=(1, 4, 5, 5), rois=(1, 5))


def complaint(tmp_path, text):
    with pytest.raises(dg.Error) as caught:
        make_net(tmp_path, text)
    assert caught.value.fix
    return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("MPIGather", "mpi_param { root: 0 }", "'dragon'.*not supported"),
        ("FixedNeuron", "", "'xilinx'.*dragonlite quantize"),
        ("MultiStageMeanfield", "", "'crf-as-rnn'.*register_layer"),
        ("Pooling", "pooling_param { avg_include_pad: false }", "avg_include_pad.*'intel'"),
        ("Wavelet", "", "unknown layer type 'Wavelet'.*register_layer"),
        ("Wavelet", "wavelet_param {}", "wavelet_param.*register_layer"),
    ],
)
def test_what_we_lack_is_named(kind, settings, words, tmp_path):
    text = complaint(tmp_path, X + layer(kind, "x", "y", settings))
    assert re.search(rf"(?s)net.prototxt:2: layer 'y' \({kind}\).*{words}", text)


def test_a_forks_type_in_the_older_syntax_is_named(tmp_path):
    assert "C3D" in complaint(tmp_path, 'layers { name: "y" type: VOXEL_SOFTMAX }')


@pytest.mark.parametrize(
    ("kind", "bottoms", "settings", "words"),
    [
        ("Permute", "x", "permute_param { order: [1, 1] }", "order [1, 1]"),
        ("PriorBox", "x x", "", "no min_size"),
        ("PriorBox", "x x", "prior_box_param { min_size: 8 max_size: 4 }", "max_size [4.0]"),
        ("PriorBox", "x x", "prior_box_param { min_size: 8 variance: [1, 2] }", "2 variances"),
        ("PriorBox", "x x", "prior_box_param { min_size: 8 step_h: 4 }", "step_w is 0"),
        ("PriorBox", "x rois", "prior_box_param { min_size: 8 }", "shape (1, 5)"),
        ("DetectionOutput", "x x x", "", "num_classes is 0"),
        ("DetectionOutput", "x x rois", "detection_output_param { num_classes: 2 }", "(1, 5)"),
        ("ROIPooling", "x rois", "", "pooled_h is 0"),
        (
            "PSROIPooling",
            "x rois",
            "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 1 }",
            "2 outputs in 2x2 bins",
        ),
        ("Proposal", "x x rois", "", "225 anchors"),
        ("Proposal", "x x rois", "proposal_param { stride: 8 }", "ratios []"),
        ("Proposal", "x x rois", "proposal_param { stride: 8 base_size: 8 }", "mixes"),
        ("Interp", "x", "interp_param { height: 3 }", "no size"),
        ("Interp", "x", "interp_param { zoom_factor: 2 pad_beg: -5 }", "leave nothing"),
        ("Upsample", "x", "upsample_param { scale: 0 }", "scale is 0"),
        (
            "BN",
            "x",
            "bn_param { frozen: true bn_mode: LEARN }",
            "pspnet's frozen, and segnet's bn_mode",
        ),
        ("ConvolutionDepthwise", "x", "convolution_param { num_output: 3 kernel_size: 1 }", "4 ch"),
        ("ShuffleChannel", "x", "shuffle_channel_param { group: 3 }", "3 groups"),
        ("Axpy", "x x x", "", "a factor for each image and channel"),
        ("CropCenter", "x", "crop_center_param { crop_size: [0, 2, 0, 0] }", "leaves nothing"),
        (
            "Pooling",
            "x",
            "pooling_param { kernel_size: 2 ceil_mode: 1 round_mode: FLOOR }",
            "disag",
        ),
        ("GN", "x", "", "32 groups"),
        ("Cast", "x", 'cast_param { dtype: "text" }', "'text'"),
        ("NNResize", "x", "", "no size"),
        ("SmoothL1Loss", "x rois", "", "differ in count"),
        ("SigmoidWithFocalLoss", "x rois", "", "25 labels"),
    ],
)
def test_a_wrong_setting(kind, bottoms, settings, words, tmp_path):
    text = complaint(tmp_path, X + layer(kind, bottoms, "y", settings))
    assert f"net.prototxt:2: layer 'y' ({kind})" in text
    assert words in text
