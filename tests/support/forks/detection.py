"""The compiled layers of the forks that find objects."""

import math

import numpy as np

from tests.support import fork_formulas as f
from tests.support.forks.table import LABELS, case, sigmoid, softmax, softmax_losses

IMAGE = np.zeros((2, 1, 20, 45))


def listed_priors(boxes, size=(20, 45), cells=(2, 3)):
    """`boxes` are (x, y, width, height): the centre in cells, and the sides in pixels."""
    rows = []
    for row, column in np.ndindex(cells):
        for x, y, width, height in boxes:
            centre = np.array([column + x, row + y]) / cells[::-1]
            half = np.array([width, height]) / 2 / size[::-1]
            rows += [*(centre - half), *(centre + half)]
    return np.array([[rows, [0.1] * len(rows)]])


def normalize_diff(dy, x, scale):
    norm = np.sqrt((x * x).sum(1, keepdims=True))
    return (dy - x * (x * dy).sum(1, keepdims=True) / norm**2) / norm * f.channelwise(scale)


case(
    "Normalize of ssd",
    "norm_param { across_spatial: false channel_shared: false }",
    lambda x, scale: x / np.linalg.norm(x, axis=1, keepdims=True) * f.channelwise(scale),
    normalize_diff,
)
TWINS = [(0.5, y, *sides) for sides in [(8, 8), (16, 4)] for y in (0.5, 1)]
SIZES = "min_size: 8 aspect_ratio: 4 flip: false"
case(
    "PriorBox of textboxes",
    f"prior_box_param {{ {SIZES} }}",
    lambda *_: listed_priors(TWINS).clip(0, 1),
    False,
    image=IMAGE,
)
case(
    "PriorBox of textboxes++",
    f"prior_box_param {{ {SIZES} denser_prior_boxes: true }}",
    lambda *_: listed_priors(TWINS),
    False,
    image=IMAGE,
)
case(
    "PriorBoxClustered of toolbox",
    "prior_box_param { width: [3, 9] height: [5, 2] }",
    lambda *_: listed_priors([(0.5, 0.5, 3, 5), (0.5, 0.5, 9, 2)]),
    False,
    image=IMAGE,
)
DENSE = [(0.5 + x / 15, 0.5 + y / 10, 63, 63) for y in (-16, 0) for x in (-16, 0)]
case(
    "PriorBox of faceboxes",
    "prior_box_param { min_size: [64, 128] }",
    lambda *_: listed_priors([*DENSE, (0.5, 0.5, 127, 127)]),
    False,
    image=IMAGE,
)

# One image, one object of class 1, and four priors. The first stage moves the second onto the
# object, and rules out the third, so the two negatives are the first and the last.
PRIORS = [
    [
        np.ravel([[0, 0, 0.2, 0.2], [0.7, 0.7, 0.9, 0.9], [0, 0.5, 0.2, 0.7], [0.5, 0, 0.7, 0.2]]),
        np.ones(16),
    ]
]
TRUTH = [[[[0, 1, 0, 0.4, 0.4, 0.6, 0.6, 0]]]]


def refined(offsets, scores, *_):
    losses = softmax_losses(scores.reshape(4, 3), np.array([[0], [1], [0], [0]]))
    return f.smooth_l1(offsets[0, 4:8] - 0.02, 1).sum() + losses[[0, 1, 3]].sum()


case(
    "MultiBoxLoss of refinedet",
    "multibox_loss_param { num_classes: 3 }",
    refined,
    x=(1, 16),
    scores=(1, 12),
    priors=PRIORS,
    truth=TRUTH,
    objectness=[[0, 1, 0, 1, 1, 0, 0, 1]],
    moves=[np.repeat([0, -0.32, 0, 0], 4)],
)


def darknet_reorg(x, stride=2):
    _, channels, height, width = x.shape
    y, few = np.zeros((len(x), x[0].size)), channels // stride**2
    for index, (k, j, i) in enumerate(np.ndindex(x.shape[1:])):
        down, across = divmod(k // few, stride)
        source = (
            i * stride + across + width * stride * (j * stride + down + height * stride * (k % few))
        )
        y[:, index] = x.reshape(y.shape)[:, source]
    return y.reshape(len(x), -1, height // stride, width // stride)


def darknet_pooling(x):
    x = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)], "edge")
    return np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3)).max((4, 5))


case("Reorg of yolo", "reorg_param { stride: 2 }", darknet_reorg, x=(2, 8, 2, 4))
case("Pooling of yolov3", "pooling_param { kernel_size: 2 stride: 1 }", darknet_pooling)

GRID, ANCHORS = (2, 14, 2, 3), np.array([[1, 0.8], [2, 1.5], [0.4, 0.3]])
OBJECTS = np.array(
    [[[1, 0.4, 0.3, 0.35, 0.45], [0, 0.8, 0.7, 0.6, 0.7]], [[0, 0.2, 0.6, 0.3, 0.4], [0] * 5]]
)


def iou(a, b):
    """Of boxes about their centres."""
    sides = np.minimum(a[:2] + a[2:] / 2, b[:2] + b[2:] / 2) - np.maximum(
        a[:2] - a[2:] / 2, b[:2] - b[2:] / 2
    )
    shared = sides.clip(0).prod()
    return shared / (a[2:].prod() + b[2:].prod() - shared)


def yolo_diffs(x, background, found, anchors=2):
    """`background(raw, ignored)` and `found(raw, box, truth, targets)` give one box's diffs."""
    cells, sides = x.reshape(2, 2, 7, 2, 3).transpose(0, 1, 3, 4, 2), np.array([3, 2])
    diffs = np.zeros_like(cells)

    def box(image, anchor, row, column):
        raw = cells[image, anchor, row, column]
        return np.r_[
            (sigmoid(raw[:2]) + np.array([column, row])) / sides,
            np.exp(raw[2:4]) * ANCHORS[anchor] / sides,
        ]

    for image, rows in enumerate(OBJECTS):
        rows = rows[rows[:, 3] > 0]
        for place in np.ndindex(2, 2, 3):
            best = max(iou(box(image, *place), row[1:]) for row in rows)
            diffs[image, *place] = background(cells[image, *place], best > 0.2)
        for row in rows:
            fits = [
                iou(np.r_[0, 0, size / sides], np.r_[0, 0, row[3:]]) for size in ANCHORS[:anchors]
            ]
            cell = (row[1:3] * sides).astype(int)
            for anchor in (
                n for n in (0, 1) if n == np.argmax(fits) or (anchors > 2 and fits[n] > 0.5)
            ):
                place = image, anchor, cell[1], cell[0]
                targets = np.r_[row[1:3] * sides - cell, np.log(row[3:] * sides / ANCHORS[anchor])]
                diffs[place] = found(cells[place], box(*place), row, targets)
    return diffs.transpose(0, 1, 4, 2, 3).reshape(x.shape)


def region_diffs(x, object_error, pull=0):
    def moves(raw, targets):
        s = sigmoid(raw[:2])
        return np.r_[(s - targets[:2]) * s * (1 - s), raw[2:4] - targets[2:]]

    def background(raw, ignored):
        s = sigmoid(raw[4])
        return [*pull * moves(raw, [0.5, 0.5, 0, 0]), 0 if ignored else 0.5 * s * s * (1 - s), 0, 0]

    def found(raw, box, truth, targets):
        s, classes = sigmoid(raw[4]), softmax(raw[5:]) - np.eye(2)[int(truth[0])]
        return [
            *5 * moves(raw, targets),
            object_error(s, iou(box, truth[1:])) * s * (1 - s),
            *classes,
        ]

    return yolo_diffs(x, background, found)


def yolov3_diffs(x):
    def found(raw, box, truth, targets):
        errors = np.r_[sigmoid(raw[:2]), raw[2:4]] - targets
        classes = sigmoid(raw[5:]) - (0.9 * np.eye(2)[int(truth[0])] + 0.05)
        return [*5 * errors * (2 - truth[3] * truth[4]), sigmoid(raw[4]) - 1, *classes]

    return yolo_diffs(
        x, lambda raw, ignored: np.eye(7)[4] * sigmoid(raw[4]) * (not ignored), found, 3
    )


def yolo_case(name, settings, diffs, divisor, labels=OBJECTS):
    case(
        name,
        settings,
        lambda x, _: (diffs(x) ** 2).sum() / divisor,
        lambda dy, x, _: dy * diffs(x) / 2,
        x=GRID,
        labels=labels,
    )


REGION = f"region_loss_param {{ num_class: 2 num: 2 biases: {ANCHORS[:2].ravel().tolist()} }}"
SSD_ROWS = [
    [
        [
            [image, label + 1, 0, x - w / 2, y - h / 2, x + w / 2, y + h / 2, 0]
            for image, rows in enumerate(OBJECTS)
            for label, x, y, w, h in rows
            if w
        ]
    ]
]
yolo_case("RegionLoss of yolov2", REGION, lambda x: region_diffs(x, lambda s, _: s - 1, 0.01), 1)
yolo_case(
    "RegionLoss of mobilenet-yolo", REGION, lambda x: region_diffs(x, lambda s, fit: s - fit), 2
)
yolo_case(
    "RegionLoss of intel",
    REGION,
    lambda x: region_diffs(x, lambda s, _: -2 * (1 - s) ** 3),
    1,
    SSD_ROWS,
)
yolo_case(
    "Yolov3 of mobilenet-yolo",
    f"yolov3_param {{ num_class: 2 num: 2 mask: [0, 1] "
    f"biases: {(32 * ANCHORS).ravel().tolist()} }}",
    yolov3_diffs,
    2,
)

for name in "SoftmaxWithLossOHEM of rfcn", "SoftmaxWithLoss of cascade-rcnn":
    case(name, "", lambda x, labels: softmax_losses(x, labels).mean(), labels=LABELS)
    case(
        f"{name} for each",
        "loss_weight: [0, 0, 0]",
        softmax_losses,
        False,
        tops="loss chances y",
        labels=LABELS,
    )
case(
    "SmoothL1LossOHEM of rfcn",
    "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 7 }",
    lambda x, z, weights: f.smooth_l1((x - z) * weights, 1).sum() / 7,
    x=(2, 4),
    z=(2, 4),
    weights=np.eye(2, 4) + 0.5,
)
case(
    "BoxAnnotatorOHEM of rfcn",
    "box_annotator_ohem_param { roi_per_img: 2 }",
    lambda *_: np.reshape([1, -1, 3, 4], (4, 1, 1, 1)),
    False,
    tops="y kept",
    x=np.outer([0, 0, 1, 0], np.eye(5)[0]),
    losses=[3, 1, 0, 2],
    labels=[1, 2, 3, 4],
    weights=np.ones((4, 8)),
)

ROIS = [[1, 2, 1, 5, 4]]
case(
    "ROIPooling of cascade-rcnn",
    "roi_pooling_param { pooled_h: 2 pooled_w: 2 pad_ratio: 0.25 }",
    lambda x, rois: f.roi_pooled(x, np.array([[1, 1, 0, 6, 5]]), (2, 2), 1),
    x=(2, 1, 6, 7),
    rois=ROIS,
)
case(
    "ROIAlign of cascade-rcnn",
    "roi_pooling_param { pooled_h: 2 pooled_w: 1 }",
    lambda x, rois: f.resampled(x[1:], [0.5, 2, 3.5], [1.5, 4.5]),
    x=(2, 1, 6, 7),
    rois=ROIS,
)
case(
    "BboxAccuracy of cascade-rcnn",
    "",
    lambda *_: [[[[0.5]]]],
    False,
    x=[[0] * 4 + [0.5, 0, 0, 0], [0] * 8],
    rois=[[0, 0, 0, 9, 9]] * 2,
    matches=[[1, 5, 0, 24, 9, 0.2], [0] * 6],
)
# One anchor of 8x8 pixels in each of three cells: an object, background, and one to ignore.
ANCHOR_LABELS = np.transpose(
    [[1, 6, 4, 16, 8, 0.6], [0, 0, 0, 0, 0, 0.1], [0, 0, 0, 0, 0, 1]]
).reshape(1, 6, 1, 3)
ANCHOR = "cls_num: 2 field_w: 8 field_h: 8 stride: 8"


def group_losses(scores, offsets, _):
    boxes = 3 * f.smooth_l1(offsets[0, :, 0, 0] - [0.25, 0, math.log(2), 0], 1).mean()
    return [[[[softmax_losses(scores, ANCHOR_LABELS[:, :1]).ravel()[:2].mean() + boxes, boxes]]]]


def group_diff(dy, scores, *_):
    return dy.flat[0] * (softmax(scores, 1) - [[[0, 1, 0]], [[1, 0, 0]]]) * [0.5, 0.5, 0]


GRIDS = {"x": (1, 2, 1, 3), "offsets": (1, 4, 1, 3), "labels": ANCHOR_LABELS}
case(
    "DetectionGroupLoss of cascade-rcnn",
    f"detection_group_loss_param {{ {ANCHOR} lambda: 3 }}",
    group_losses,
    group_diff,
    **GRIDS,
)
case(
    "DetectionGroupAccuracy of cascade-rcnn",
    f"detection_group_accuracy_param {{ {ANCHOR} }}",
    lambda *_: [[[[0.5, 1]]]],
    False,
    **GRIDS | {"x": [[[[0, 0, 0]], [[1, 1, 1]]]]},
)
