"""The layers of the forks for faces, and other small ones."""

import math

import numpy as np

from tests.support.forks.table import case, softmax

WHO = [2, 0, 2]


def unit(rows, eps=0):
    return rows / np.sqrt((rows * rows).sum(1, keepdims=True) + eps)


def with_margin(x, labels, weights, factor, mix):
    y = x @ unit(weights).T
    for row, label in enumerate(labels.astype(int)):
        length = np.linalg.norm(x[row])
        angle = math.acos(y[row, label] / length)
        piece = int(angle * factor / math.pi)
        margin = length * ((-1) ** piece * math.cos(factor * angle) - 2 * piece)
        y[row, label] = (margin + mix * y[row, label]) / (1 + mix)
    return y


def numeric_diff(formula):
    """The true gradient, for the first bottom of a layer whose parameters' is not."""

    def diff(dy, x, *others):
        steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
        changes = [formula(x + step, *others) - formula(x - step, *others) for step in steps]
        return np.reshape([np.sum(change * dy) / 2e-6 for change in changes], x.shape)

    return diff


for factor, kind in enumerate(["SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE"], 1):

    def formula(x, labels, weights, factor=factor):
        return with_margin(x, labels, weights, factor, 8 * (1 + 0.5 * 3) ** -2)

    settings = f"num_output: 3 type: {kind} base: 8 gamma: 0.5 power: 2 iteration: 2"
    case(
        f"MarginInnerProduct of sphereface {kind}",
        f"margin_inner_product_param {{ {settings} }}",
        formula,
        numeric_diff(formula),
        x=(3, 4),
        labels=WHO,
    )
case(
    "CenterLoss of center-loss",
    "center_loss_param { num_output: 3 }",
    lambda x, labels, centres: ((x - centres[WHO]) ** 2).sum() / 6,
    lambda dy, x, labels, centres: dy * (x - centres[WHO]) / 3,
    x=(3, 4),
    labels=WHO,
)
case("Normalize of happynear", "", lambda x: unit(x, 1e-6))
case(
    "Normalize of happynear by L1",
    'normalize_param { normalize_type: "L1" }',
    lambda x: x / abs(x).sum(1, keepdims=True),
)
case(
    "InnerProduct of happynear",
    "inner_product_param { num_output: 2 normalize: true }",
    lambda x, weights, bias: x @ unit(weights, 1e-6).T + bias,
    lambda dy, x, weights, bias: dy @ unit(weights, 1e-6),
    x=(3, 4),
)
case(
    "InnerProduct of happynear with given weights",
    "",
    lambda x, w, bias: x @ w.T + bias,
    x=(3, 4),
    w=(2, 4),
)
case(
    "InnerDistance of happynear",
    "inner_distance_param { num_output: 2 }",
    lambda x, points: ((x[:, None] - points) ** 2).sum(2),
    x=(3, 4),
)
case("Flip of happynear", "", lambda x: x[..., ::-1])
case("Insanity of happynear", "insanity_param { lb: 4 ub: 4 }", lambda x: np.where(x > 0, x, x / 4))
case("ChannelScale of happynear", "", np.multiply, z=(2, 1, 2, 3))
case(
    "LabelSpecificAdd of happynear",
    "label_specific_add_param { bias: -0.35 }",
    lambda x, labels: x - 0.35 * np.eye(4)[WHO] * (x > 0.35),
    x=(3, 4),
    labels=WHO,
)
case(
    "SeLu of selu",
    "selu_param { lambda: 2 alpha: 3 }",
    lambda x: 2 * np.where(x > 0, x, 3 * np.expm1(x)),
)
case("SeLuDropout of selu", "selu_dropout_param { dropout_ratio: 0.4 }", None)
case("Mish of yolov3", "", lambda x: x * np.tanh(np.log1p(np.exp(x))))
case("GRN of toolbox", "grn_param { bias: 0.5 }", lambda x: unit(x, 0.5))
case("ScaleFilter of toolbox", "scale_filter_param { min_scale: 3 max_scale: 3 }", lambda x: 3 * x)
case("Parameter of toolbox", "parameter_param { shape { dim: 3 } }", lambda values: values, x=None)
case(
    "Embed of bottom-up",
    "embed_param { num_output: 2 input_dim: 3 }",
    lambda x, table, bias: table[WHO] + bias,
    x=np.reshape(WHO, (3, 1)),
)
SOFT = softmax(np.arange(48.0).reshape(2, 4, 2, 3) % 5, 1)
case(
    "SoftmaxCrossEntropyLoss of colorization",
    "",
    lambda x, soft: (soft * np.log(soft / softmax(x, 1))).sum() / 2,
    lambda dy, x, soft: dy * (softmax(x, 1) - soft) / 2,
    soft=SOFT,
)
COLORS = np.array([[255, 0, 0], [0, 255, 0], [119, 119, 119]]).reshape(3, 3, 1, 1)


def lab(bgr):
    rgb = bgr[:, ::-1, 0, 0] / 255
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    mixing = [
        [0.4124564, 0.3575761, 0.1804375],
        [0.2126729, 0.7151522, 0.072175],
        [0.0193339, 0.119192, 0.9503041],
    ]
    x, y, z = np.cbrt(linear @ np.transpose(mixing) / [0.95074, 1, 1.08883]).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1).reshape(3, 3, 1, 1)


case(
    "ColorConv of colorization", "color_conv_param { input: BGR output: Lab }", lab, False, x=COLORS
)
case(
    "ColorConv of colorization and back",
    "color_conv_param { input: Lab output: BGR }",
    lambda x: COLORS.clip(1.0),
    False,
    x=lab(COLORS.clip(1)),
)
