"""A small net for each compiled layer of a fork, and the formula for its top.

A formula takes the inputs, and then the layer's parameters. The net is in the TRAIN phase.
"""

import numpy as np

from tests.support import fork_formulas as f
from tests.support.layer_cases import Case
from tests.support.nets import layer

CASES, FORMULAS = {}, {}

SHAPE = (2, 4, 2, 3)
ROIS = [[1, 0, 0, 9, 7], [0, 2.5, 1.2, 6.6, 4.4], [1, -5, -3, 3, 30], [0, 40, 40, 50, 50]]
MASK = np.array([[0, 3], [9, 11]]) + np.zeros((2, 2, 1, 1))
LABELS = np.array([0, 1, 2, 3, 3, 0, 1, 1, 0, 0, 2, 3]).reshape(2, 2, 3)
WEIGHTS = np.linspace(0, 2, 12).reshape(2, 6)


def case(name, settings, formula, **given):
    """`name` begins with the layer's type."""
    given = {"x": SHAPE} | given
    CASES[name] = Case(layer(name.split()[0], " ".join(given), "y", settings), **given)
    if formula:
        FORMULAS[name] = formula


def length(x, axes, eps):
    return np.sqrt((x * x).sum(axes, keepdims=True) + eps)


# SSD
case("Permute", "permute_param { order: [2, 0] }", lambda x: x.transpose(2, 0, 1, 3))
case(
    "Normalize",
    "norm_param { across_spatial: false eps: 0.5 }",
    lambda x, scale: x / length(x, 1, 0.5) * scale,
)
case("Normalize by default", "", lambda x, scale: x / length(x, (1, 2, 3), 0) * scale)
case(
    "Normalize in Dragon",
    "normalize_param { across_spatial: false eps: 2 }",
    lambda x, scale: x / length(x, 1, 2) * scale,
)
case(
    "PriorBox",
    "prior_box_param { min_size: [8, 16.7] max_size: [18, 25] aspect_ratio: [4, 1, 0.25] "
    "variance: [0.1, 0.1, 0.2, 2] clip: true }",
    lambda x, image: f.priors(
        (2, 3),
        (20, 45),
        [(8, 8), (12, 12), (4, 16), (16, 4), (16, 16), (20, 20), (8, 32), (32, 8)],
        [0.1, 0.1, 0.2, 2],
        clip=True,
    ),
    image=np.zeros((2, 1, 20, 45)),
)
case(
    "PriorBox with steps",
    "prior_box_param { min_size: 8 aspect_ratio: 4 flip: false img_h: 10 img_w: 20 "
    "step_h: 3 step_w: 5 offset: 0.25 }",
    lambda x, image: f.priors((2, 3), (10, 20), [(8, 8), (4, 16)], 0.1, (3, 5), 0.25),
    image=[0],
)

# R-CNN
GRID = "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }"
MAPS = {"x": (2, 1, 4, 5), "rois": ROIS}
case("ROIPooling", GRID, lambda x, rois: f.roi_pooled(x, rois, (2, 3), 0.5), **MAPS)
case("ROIAlign", GRID, lambda x, rois: f.roi_aligned(x, rois, (2, 3), 0.5), **MAPS)
case(
    "PSROIPooling",
    "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.25 }",
    lambda x, rois: f.psroi_pooled(x, rois, 2, 0.25),
    x=(2, 8, 2, 3),
    rois=ROIS,
)
case(
    "SmoothL1Loss",
    "smooth_l1_loss_param { sigma: 1.2 }",
    lambda x, z, inside, outside: (outside * f.smooth_l1(inside * (x - z), 1.2)).sum() / 2,
    x=(2, 6),
    z=(2, 6),
    inside=WEIGHTS,
    outside=WEIGHTS[::-1],
)
case(
    "SmoothL1Loss as a mean",
    "loss_param { normalization: FULL }",
    lambda x, z, inside: f.smooth_l1(inside * (x - z), 1).mean(),
    x=(2, 6),
    z=(2, 6),
    inside=WEIGHTS,
)

# Segmentation
case("Interp", "interp_param { zoom_factor: 2 }", lambda x: f.interp(x, 3, 5))
case("Interp to a size", "interp_param { height: 4 width: 2 }", lambda x: f.interp(x, 4, 2))
case("Interp like a bottom", "", lambda x, z: f.interp(x, 1, 4), z=np.zeros((1, 1, 1, 4)))
case(
    "Interp cropped and shrunk",
    "interp_param { shrink_factor: 3 zoom_factor: 2 pad_beg: -1 pad_end: -2 }",
    lambda x: f.interp(x[..., 1:-2, 1:-2], 3, 3),
    x=(1, 1, 7, 8),
)
case(
    "Upsample",
    "upsample_param { pad_out_h: true }",
    lambda x, mask: f.unpooled(x, mask, 3, 4),
    x=(2, 2, 2, 2),
    mask=MASK,
)
case(
    "Upsample with clashes",
    "upsample_param { upsample_h: 2 upsample_w: 3 }",
    lambda x, mask: f.unpooled(x, mask, 2, 3),
    x=(2, 2, 2, 2),
    mask=MASK % 6,
)
case("Upsample by repeating", "upsample_param { scale: 3 }", lambda x: x.repeat(3, 2).repeat(3, 3))
case("Upsample by default", "", lambda x: x)
case("BN", "bn_param { bn_mode: LEARN }", lambda x, *g: f.affine(f.standardized(x, 1e-9), *g))
case("BN for inference", "bn_param { bn_mode: INFERENCE }", f.affine)
case("BN with two param blocks", "param {} param {}", FORMULAS["BN"])
case(
    "BN of PSPNet",
    "bn_param { eps: 0.5 }",
    lambda x, scale, shift, *_: f.affine(f.standardized(x, 0.5), scale, shift),
)
case(
    "BN frozen",
    "bn_param { frozen: true eps: 0.5 }",
    lambda x, scale, shift, *stored: f.affine(f.by_statistics(x, *stored, 0.5), scale, shift),
)
case(
    "BN of Dragon",
    "batch_norm_param { use_global_stats: true eps: 0.5 }",
    lambda x, mean, variance, *g: f.affine(f.by_statistics(x, mean, variance, 0.5), *g),
)
case(
    "BatchNorm",
    "batch_norm_param { scale_bias: true eps: 0.5 } forward_type: FLOAT16",
    lambda x, mean, variance, _, *g: f.affine(f.standardized(x, 0.5), *g),
)

# Mobile nets
case(
    "ConvolutionDepthwise",
    "convolution_param { kernel_size: 3 pad: 1 stride: 2 }",
    lambda x, weights, bias: f.depthwise(x, weights, bias, 2),
)
case(
    "DepthwiseConvolution",
    "convolution_param { num_output: 4 group: 2 kernel_h: 2 kernel_w: 3 pad: 1 }",
    lambda x, weights, bias: f.depthwise(x, weights, bias, 1),
    x=(2, 2, 2, 3),
)
CASES["ReLU6"] = Case(
    layer("Power", "x", "h", "power_param { scale: 5 }") + layer("ReLU6", "h", "y"), x=(2, 6)
)
FORMULAS["ReLU6"] = lambda x: np.clip(5 * x, 0, 6)
case(
    "ShuffleChannel",
    "shuffle_channel_param { group: 2 }",
    lambda x: x[:, [0, 3, 1, 4, 2, 5]],
    x=(2, 6, 1, 2),
)
case("Axpy", "", lambda a, x, y: a * x + y, x=(2, 2, 1, 1), z=(2, 2, 2, 3), w=(2, 2, 2, 3))
case(
    "Axpy by rows",
    "",
    lambda a, x, y: a[..., None, None] * x + y,
    x=(2, 2),
    z=(2, 2, 2, 2),
    w=(2, 2, 2, 2),
)
case("CropCenter", "crop_center_param { crop_size: [0, 1, 0, 1] }", lambda x: x[:, 1:3, :, 1:2])
case(
    "Pooling by floor",
    "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }",
    lambda x: x[..., :2].max((2, 3), keepdims=True),
)

# Dragon
case("Add", "", np.add, z=(1, 4, 1, 3))
case("Cast", 'cast_param { dtype: "FLOAT64" }', lambda x: x)
case("Cast to integers", 'cast_param { dtype: "int32" }', np.trunc)
case("ExpandDims", "", lambda x: x[..., None])
case("ExpandDims at an axis", "expand_dims_param { axis: 1 }", lambda x: x[:, None])
case("StopGradient", "", lambda x: x)
case(
    "SELU", "", lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x))
)
case("DropBlock", "drop_block_param { block_size: 2 keep_prob: 0.6 }", None, x=(2, 2, 3, 4))
GROUPS = "group_norm_param { group: 2 eps: 0.5 }"
case("GroupNorm", GROUPS, lambda x, *g: f.affine(f.grouped(x, 2, 0.5), *g))
case("GN", GROUPS, FORMULAS["GroupNorm"])
case(
    "NNResize",
    "resize_param { shape { dim: [3, 2] } }",
    lambda x: x[:, :, [0, 0, 1]][..., [0, 1]],
)
case("NNResize by factors", "resize_param { fy: 2 fx: 0.5 }", lambda x: x[:, :, [0, 0, 1, 1], :1])
case(
    "BilinearResize",
    "",
    lambda x, z: f.resampled(x, np.arange(3) * 2 / 3, np.arange(4) * 3 / 4),
    z=np.zeros((1, 1, 3, 4)),
)
case("L2Loss", "", lambda x, z, w: ((w * (x - z)) ** 2).sum() / 4, x=(2, 6), z=(2, 6), w=WEIGHTS)
case("L2Loss of one bottom", "loss_param { normalization: NONE }", lambda x: (x * x).sum() / 2)
case(
    "SigmoidWithFocalLoss",
    "",
    lambda x, labels: f.sigmoid_focal(x, labels, 0.25, 2, 1) / (labels > 0).sum(),
    labels=np.where(LABELS == 2, -1, LABELS + (LABELS == 3)),
)
case(
    "SigmoidWithFocalLoss from label 0",
    "focal_loss_param { alpha: 0.5 gamma: 1.5 neg_id: -1 } loss_param { normalization: FULL }",
    lambda x, labels: f.sigmoid_focal(x, labels, 0.5, 1.5, 0) / x.size,
    labels=LABELS,
)
case(
    "SoftmaxWithFocalLoss",
    "loss_param { ignore_label: 2 }",
    lambda x, labels: f.softmax_focal(x, labels, 0.25, 2, 0, 2) / np.isin(labels, (1, 3)).sum(),
    labels=LABELS,
)
case(
    "SoftmaxWithFocalLoss by batch",
    "focal_loss_param { gamma: 0.5 neg_id: 1 } loss_param { normalize: false }",
    lambda x, labels: f.softmax_focal(x, labels, 0.25, 0.5, 1) / 2,
    labels=LABELS,
)
