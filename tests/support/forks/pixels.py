"""The layers of the forks that label each pixel."""

import numpy as np

from tests.support import fork_formulas as f
from tests.support.forks.table import LABELS, case, cross_entropy, sigmoid, softmax_losses

EDGES = np.array([[1, 0, 0, 0.5, 0, 1], [0, 0, 0, 0, 1, 0]])


def edge_weights(targets, negative, others):
    weights = np.full(targets.shape, float(others))
    for own, row in zip(weights, targets, strict=True):
        ones, zeros = np.sum(row == 1), np.sum(row == 0)
        own[row == 1], own[row == 0] = zeros / (ones + zeros), negative * ones / (ones + zeros)
    return weights / len(targets)


def figures(x, labels):
    table = np.zeros((4, 4))
    for wanted, found in zip(labels.ravel().astype(int), x.argmax(1).ravel(), strict=True):
        table[wanted, found] += wanted != 3
    right, present, union = (
        table.diagonal(),
        table.sum(1),
        table.sum(0) + table.sum(1) - table.diagonal(),
    )
    overlaps = [a / b if b else 1 for a, b in zip(right, union, strict=True)]
    return [[[[right.sum() / table.sum(), np.mean(right[:3] / present[:3]), np.mean(overlaps)]]]]


case(
    "SoftmaxWithLoss of segnet",
    "loss_param { weight_by_label_freqs: true class_weighting: [1, 2, 3, 4] ignore_label: 1 }",
    lambda x, labels: (softmax_losses(x, labels) * (labels + 1))[labels != 1].mean(),
    labels=LABELS,
)
case(
    "SegAccuracy of deeplab",
    "seg_accuracy_param { ignore_label: 3 }",
    figures,
    False,
    labels=LABELS,
)
case("Interp of openvino", "interp_param { zoom_factor: 2 }", lambda x: f.interp(x, 4, 6))
case(
    "SigmoidCrossEntropyLoss of hed",
    "",
    lambda x, edges: (cross_entropy(x, edges) * edge_weights(edges, 1, 0)).sum(),
    lambda dy, x, edges: dy * (sigmoid(x) - edges) * edge_weights(edges, 1, 1),
    x=(2, 6),
    edges=EDGES,
)
case(
    "SigmoidCrossEntropyLoss of rcf",
    "",
    lambda x, edges: (cross_entropy(x, edges) * edge_weights(edges, 1.1, 0)).sum(),
    x=(2, 6),
    edges=EDGES,
)
for name in "Crop of hed", "AutoCrop of rcf":
    case(
        name, "crop_param { offset: [0, 1] }", lambda x, z: x[..., :1, 1:], z=np.zeros((2, 4, 1, 2))
    )
case(
    "SigmoidCrossEntropyLoss of mnc",
    "",
    lambda x, edges, weights: (cross_entropy(x, edges) * weights).sum() / weights.sum(),
    x=(2, 6),
    edges=EDGES,
    weights=EDGES[::-1] + 0.25,
)
case("MaskPooling of mnc", "", np.multiply, z=(2, 1, 2, 3))
case(
    "MaskResize of mnc",
    "mask_resize_param { output_height: 4 output_width: 2 }",
    lambda x: f.resampled(x, np.arange(4) / 2, np.arange(2) * 1.5),
)
case(
    "ROIWarping of mnc",
    "roi_warping_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }",
    lambda x, rois: f.resampled(x[1:], 1 + np.arange(2) * 1.5, np.arange(3) * 4 / 3),
    x=(2, 1, 5, 5),
    rois=[[1, 0.4, 1.6, 8.2, 7.9]],
)
MASKS = (np.arange(4).reshape(4, 1, 1) == LABELS).astype(float)
case(
    "YoloSeg of mobilenet-yolo",
    "",
    lambda x, masks: ((5 * (sigmoid(x) - masks)) ** 2).sum() / 2,
    lambda dy, x, masks: dy * 5 * (sigmoid(x) - masks) / 2,
    masks=MASKS,
)
case(
    "SegmentationEvaluate of mobilenet-yolo",
    "",
    lambda x, masks: [
        [[((x > 0.5) * masks)[0].sum((1, 2)) / np.maximum(x > 0.5, masks)[0].sum((1, 2))]]
    ],
    False,
    masks=MASKS,
)
