"""A small net for each of Caffe's layers, with inputs on which its gradient is smooth."""

import math

import numpy as np

from tests.support.nets import FILLERS, conv, dense, inputs, layer, pool

SHAPE = (2, 4, 3, 3)
RANDOM = 'filler { type: "gaussian" }'
SCALE = f"scale_param {{ bias_term: true {RANDOM} }}"


class Case:
    """An input given as a tuple is a shape, and has a gradient. Any other holds fixed values."""

    def __init__(self, body, **given):
        self.given = {"x": SHAPE} | given if "x" in body.split('"') else given
        self.varied = [name for name, value in self.given.items() if isinstance(value, tuple)]
        shapes = {k: v if k in self.varied else np.shape(v) for k, v in self.given.items()}
        self.text = "force_backward: true\n" + (inputs(**shapes) if shapes else "") + body

    def feed(self, net):
        rng = np.random.default_rng(0)
        for number, (name, value) in enumerate(self.given.items()):
            if name in self.varied:  # from -1.8 to 1.8, and away from ties and kinks
                count = math.prod(value)
                steps = rng.permutation(count) - count // 2 + 0.5 + 0.15 * number
                value = steps.reshape(value) * 3.6 / max(count, 4)
            net.blobs[name].data[...] = value


def one(kind, options="", tops="y", block=None, **given):
    """A layer on the inputs, which are `x` and any that are given."""
    settings = f"{block or kind.lower()}_param {{ {options} }}" if options else ""
    return Case(layer(kind, " ".join({"x": 0} | given), tops, settings), **given)


def filtered(kind, options, tops="y", **given):
    return one(kind, f"{options} {FILLERS}", tops, "convolution", **given)


def loss(kind, options="", **given):
    return one(kind, options, block="loss", **given)


def recurrent(kind, tops="y", **given):
    options = f"num_output: 2 expose_hidden: {str(tops != 'y').lower()} {FILLERS}"
    cont = [[1, 1], [1, 0], [1, 1]] if tops != "y" else [[0, 0], [1, 0], [1, 1]]
    return one(kind, options, tops, "recurrent", x=(3, 2, 3), cont=cont, **given)


_IN_PLACE = {
    "Scale": SCALE,
    "Bias": f"bias_param {{ {RANDOM} }}",
    "ReLU": "relu_param { negative_slope: -0.5 }",
    "Power": "power_param { power: 3 scale: 0.5 shift: 0.2 }",
    "LRN": "lrn_param { local_size: 3 alpha: 2 }",
}


def in_place(*kinds, then="", **given):
    steps = (layer(k, "y", "y", _IN_PLACE.get(k, ""), f"step{i}") for i, k in enumerate(kinds))
    return Case(
        layer("Flatten", "x", "y", "flatten_param { axis: 3 }") + "".join(steps) + then, **given
    )


LABELS = np.arange(18).reshape(2, 3, 3) % 4
STATE = (1, 2, 2)
SHARED = 'param { name: "w" share_mode: PERMISSIVE }'

#: Each name begins with the type that the case is for.
CASES = {
    "AbsVal": one("AbsVal"),
    "BatchNorm": one("BatchNorm"),
    "BatchNorm of rows": one("BatchNorm", x=(5, 3)),
    "BatchReindex": one("BatchReindex", x=(3, 2), order=[2, 0, 2, 2]),
    "Bias": one("Bias", RANDOM),
    "Bias from a bottom": one("Bias", "axis: 1", z=(4, 3)),
    "BNLL": one("BNLL"),
    "Clip": one("Clip", "min: -1 max: 0.5"),
    "Concat": one("Concat", "axis: 2", z=(2, 4, 1, 3)),
    "ContrastiveLoss": one(
        "ContrastiveLoss",
        "margin: 3",
        block="contrastive_loss",
        x=(4, 3),
        z=(4, 3),
        same=[1, 0, 0, 0],
    ),
    "ContrastiveLoss legacy": one(
        "ContrastiveLoss",
        "margin: 9 legacy_version: true",
        block="contrastive_loss",
        x=(4, 3),
        z=(4, 3),
        same=[1, 0, 0, 0],
    ),
    "Convolution": Case(conv("x", "y", 2, 2, "pad: 1 stride: 2")),
    "Convolution grouped": Case(conv("x", "y", 4, 2, "group: 2 dilation: 2 bias_term: false")),
    "Convolution 1-d of two bottoms": filtered(
        "Convolution", "num_output: 2 kernel_size: 2", "y w", x=(2, 2, 4), z=(2, 2, 4)
    ),
    "Convolution 3-d": filtered(
        "Convolution", "num_output: 2 kernel_size: [2, 1, 2] pad: [1, 0, 0]", x=(1, 2, 3, 2, 3)
    ),
    "Crop": one("Crop", "offset: [1, 0]", like=np.zeros((2, 4, 2, 2))),
    "Deconvolution": filtered("Deconvolution", "num_output: 2 kernel_size: 3 stride: 2 pad: 1"),
    "Deconvolution 3-d grouped": filtered(
        "Deconvolution", "num_output: 2 kernel_size: 2 group: 2 dilation: 2", x=(1, 2, 2, 2, 2)
    ),
    "Dropout": one("Dropout"),
    "Eltwise sum": one("Eltwise", "coeff: [2, -1]", z=SHAPE),
    "Eltwise product": one("Eltwise", "operation: PROD", z=SHAPE),
    "Eltwise max": one("Eltwise", "operation: MAX", z=SHAPE),
    "ELU": one("ELU", "alpha: 0.5"),
    "Embed": one("Embed", f"num_output: 2 input_dim: 4 {FILLERS}", x=[[3, 0], [3, 1]]),
    "EuclideanLoss": loss("EuclideanLoss", z=SHAPE),
    "Exp": one("Exp", "base: 2 scale: 0.5 shift: 1"),
    "Filter": one("Filter", x=(3, 2), keep=[1, 0, 1]),
    "Flatten": one("Flatten"),
    "HingeLoss": loss("HingeLoss", x=(3, 4), label=[0, 3, 1]),
    "HingeLoss L2": one("HingeLoss", "norm: L2", block="hinge_loss", x=(3, 4), label=[0, 3, 1]),
    "Im2col": one("Im2col", "kernel_size: 2 pad: 1 stride: 2", block="convolution"),
    "InfogainLoss": loss("InfogainLoss", "ignore_label: 1", label=LABELS, gains=np.tri(4) + 0.5),
    "InnerProduct": Case(dense("x", "y", 2)),
    "InnerProduct transposed": Case(dense("x", "y", 2, "axis: 2 transpose: true")),
    "InnerProduct with shared weights": Case(
        dense("x", "h", 2, "axis: 3", SHARED) + dense("h", "y", 3, "axis: 3", SHARED)
    ),
    "Log": one("Log", "base: 10 scale: 0.5 shift: 1.5"),
    "LRN": one("LRN", "local_size: 3 alpha: 2 k: 1.5"),
    "LRN within a channel": one("LRN", "local_size: 3 alpha: 2 norm_region: WITHIN_CHANNEL"),
    "LSTM": recurrent("LSTM", static=(2, 2)),
    "LSTM with exposed state": recurrent("LSTM", "y h c", h0=STATE, c0=STATE),
    "LSTMUnit": one("LSTMUnit", tops="c h", x=STATE, gates=(1, 2, 8), cont=[[1, 0]]),
    "MultinomialLogisticLoss": Case(
        layer("Sigmoid", "x", "p") + layer("MultinomialLogisticLoss", "p label", "y"),
        x=(3, 4),
        label=[0, 3, 1],
    ),
    "MVN with a large eps": one("MVN", "eps: 0.5"),
    "MVN of the mean only": one("MVN", "across_channels: true normalize_variance: false"),
    "Parameter": Case(
        layer("Parameter", "", "w", "parameter_param { shape { dim: 3 } }") + layer("Exp", "w", "y")
    ),
    "Pooling max": Case(pool("x", "y")),
    "Pooling average": Case(pool("x", "y", "pool: AVE kernel_h: 3 kernel_w: 2 stride: 2 pad: 1")),
    "Pooling global": Case(pool("x", "y", "pool: AVE global_pooling: true")),
    "Pooling 3-d": Case(pool("x", "y"), x=(1, 2, 3, 3, 4)),
    "Pooling stochastic": Case(
        layer("Exp", "x", "h") + pool("h", "y", "pool: STOCHASTIC kernel_size: 2"), x=(1, 2, 3, 3)
    ),
    "Power": one("Power", "power: -1.5 scale: 0.5 shift: 2"),
    "PReLU": one("PReLU", RANDOM),
    "PReLU with one slope": one("PReLU", "channel_shared: true"),
    "Reduction ASUM": one("Reduction", "operation: ASUM axis: 2 coeff: 2"),
    "Reduction MEAN": one("Reduction", "operation: MEAN"),
    "Reduction SUMSQ": one("Reduction", "operation: SUMSQ axis: -1"),
    "ReLU": one("ReLU", "negative_slope: 0.1"),
    "Reshape": one("Reshape", "shape { dim: [0, -1, 2] }"),
    "RNN": recurrent("RNN", static=(2, 2)),
    "RNN with exposed state": recurrent("RNN", "y h", h0=STATE),
    "Scale": Case(layer("Scale", "x", "y", SCALE)),
    "Scale by a bottom": one("Scale", "axis: 0", z=(2, 4)),
    "Sigmoid": one("Sigmoid"),
    "SigmoidCrossEntropyLoss": loss(
        "SigmoidCrossEntropyLoss", "ignore_label: 9", x=(2, 3), truth=[[0, 1, 9], [0.3, 1, 0]]
    ),
    "Silence": Case(layer("Slice", "x", "y rest") + layer("Silence", "rest", "", name="hush")),
    "Slice": one("Slice", "slice_point: 1", "y w"),
    "Softmax": one("Softmax"),
    "SoftmaxWithLoss": loss("SoftmaxWithLoss", "ignore_label: 1", label=LABELS),
    "Split": Case(layer("Eltwise", "x x z", "y", "eltwise_param { operation: PROD }"), z=SHAPE),
    "SPP": one("SPP", "pyramid_height: 2", x=(1, 2, 5, 4)),
    "Swish": one("Swish", "beta: 1.5"),
    "TanH": one("TanH"),
    "Tile": one("Tile", "axis: 2 tiles: 2"),
    "in place: TanH, Dropout": in_place("TanH", "Dropout"),
    "in place: Softmax, ELU": in_place("Softmax", "ELU"),
    "in place: BatchNorm, Scale, TanH": in_place("BatchNorm", "Scale", "TanH"),
    "in place: PReLU, Bias": in_place("PReLU", "Bias"),
    # Caffe gets these wrong, or refuses them.
    "in place: Power": in_place("Power"),
    "in place: BNLL": in_place("BNLL"),
    "in place: AbsVal, Exp, Swish": in_place("AbsVal", "Exp", "Swish"),
    "in place: Sigmoid, Sigmoid": in_place("Sigmoid", "Sigmoid"),
    "in place: Sigmoid, Scale": in_place("Sigmoid", "Scale"),
    "in place: ReLU, Scale": in_place("ReLU", "Scale"),
    "in place: ReLU, BatchNorm": in_place("ReLU", "BatchNorm"),
    "in place: Scale after LRN": Case(
        layer("LRN", "x", "y", _IN_PLACE["LRN"]) + layer("Scale", "y", "y", SCALE)
    ),
    "in place: Convolution": in_place("TanH", then=conv("y", "y", 4, 3, "pad: 1", "again")),
    "in place: Eltwise sum": in_place("TanH", then=layer("Eltwise", "y z", "y"), z=SHAPE),
    "in place: Eltwise product": in_place(
        "TanH", then=layer("Eltwise", "y z", "y", "eltwise_param { operation: PROD }"), z=SHAPE
    ),
}
