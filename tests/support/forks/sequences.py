"""The layers of the forks that read text and video."""

import itertools

import numpy as np

from tests.support import fork_formulas as f
from tests.support.forks.faces import numeric_diff
from tests.support.forks.table import case, sigmoid, softmax

SCORES = (4, 2, 3)
MARKS = [[0, 0], [1, 1], [1, 1], [1, 0]]
VOLUME = (1, 2, 3, 4, 4)


def spelt(path, blank):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def ctc(scores, words, blank, lengths=(4, 4)):
    """The sum of the words' losses, by trying every path."""
    total = 0
    for own, word, steps in zip(softmax(scores).swapaxes(0, 1), words, lengths, strict=True):
        paths = (x for x in itertools.product(range(3), repeat=steps) if spelt(x, blank) == word)
        total -= np.log(sum(own[range(steps), path].prod() for path in paths))
    return total


def ctc_case(name, settings, *arguments, **given):
    def total(x, *_):
        return ctc(x, *arguments)

    case(name, settings, lambda x, *_: total(x) / 2, numeric_diff(total), x=SCORES, **given)


def decoded(scores, blank, lengths=(4, 4)):
    words = [spelt(path[:n], blank) for path, n in zip(scores.argmax(2).T, lengths, strict=True)]
    return np.reshape([(word + [-1] * 4)[:4] for word in words], (2, 4, 1, 1))


def lstm(x, marks, weights, recurrent, bias):
    hidden, cell, outputs = np.zeros((2, 2)), 0, []
    for step, goes_on in zip(x, np.reshape(marks, (-1, 2, 1)), strict=True):
        i, forget, o, g = np.split(step @ weights.T + (hidden * goes_on) @ recurrent.T + bias, 4, 1)
        cell = sigmoid(forget) * cell * goes_on + sigmoid(i) * np.tanh(g)
        outputs.append(hidden := sigmoid(o) * np.tanh(cell))
    return outputs


def windows(x, kernel, stride, pad):
    x = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in pad)])
    every = np.lib.stride_tricks.sliding_window_view(x, kernel, range(2, x.ndim))
    return every[:, :, *(slice(None, None, n) for n in stride)]


def convolved(x, weights, bias, stride, pad):
    each = windows(x, weights.shape[2:], stride, pad)
    return np.einsum("nczyxijk,ocijk->nozyx", each, weights) + bias.reshape(-1, 1, 1, 1)


def dense_block(x, *blobs):
    for filters, gain, shift in zip(blobs[0:2], blobs[2:4], blobs[4:6], strict=True):
        y = np.maximum(f.affine(f.standardized(x, 1e-5), gain, shift), 0)
        y = np.einsum("ncyxij,ocij->noyx", windows(y, (3, 3), (1, 1), (1, 1)), filters)
        x = np.concatenate([x, y], 1)
    return x


case(
    "Transpose of ctpn", "transpose_param { dim: [3, 0, 2, 1] }", lambda x: x.transpose(3, 0, 2, 1)
)
case("Reverse of ctpn", "reverse_param { axis: 1 }", lambda x: x[:, ::-1])
case(
    "Lstm of ctpn",
    "lstm_param { num_output: 2 }",
    lambda x, *blobs: lstm(x, np.ones(8), *blobs),
    x=SCORES,
)
case("Lstm of ctpn with indicators", "lstm_param { num_output: 2 }", lstm, x=SCORES, marks=MARKS)
case(
    "DenseBlock of ocr",
    "denseblock_param { numTransition: 2 growthRate: 1 }",
    dense_block,
    x=(2, 2, 2, 2),
)
ctc_case("WarpCTCLoss of ocr", "", [[1, 1], [2]], 0, labels=[[1, 1, 0], [2, 0, 0]])
ctc_case(
    "CtcLoss of crnn",
    "ctc_loss_param { blank_label: 2 }",
    [[0, 1], [1]],
    2,
    labels=[[0, 1], [1, 2]],
)
ctc_case(
    "CTCLoss of toolbox",
    "",
    [[0, 1], [1]],
    2,
    (4, 3),
    marks=MARKS,
    labels=[[0, 1], [1, -1], [-1, -1], [-1, -1]],
)
case("CTCGreedyDecoder of ocr", "", lambda x: decoded(x, 0), False, x=SCORES)
case(
    "CTCGreedyDecoder of toolbox",
    "",
    lambda x, marks: decoded(x, 2, (4, 3)),
    False,
    x=SCORES,
    marks=MARKS,
)
case(
    "LabelsequenceAccuracy of crnn",
    "",
    lambda *_: 0.5,
    False,
    x=np.eye(3)[[[1, 1, 0, 1], [2, 2, 1, 0]]],
    labels=[[1, 1, 0], [2, 2, 1]],
)
case(
    "ContinuationIndicator of crnn",
    "continuation_indicator_param { time_step: 3 batch_size: 2 }",
    lambda: [[0, 0], [1, 1], [1, 1]],
    False,
    x=None,
)
case(
    "Convolution3D of c3d",
    "convolution3d_param { num_output: 2 kernel_size: 2 kernel_depth: 3 "
    "temporal_pad: 1 stride: 2 }",
    lambda x, *blobs: convolved(x, *blobs, (1, 2, 2), (1, 0, 0)),
    x=VOLUME,
)
case(
    "Deconvolution3D of c3d",
    "convolution_param { num_output: 1 kernel_size: 2 kernel_depth: 2 }",
    lambda x, w, bias: convolved(
        x, w.swapaxes(0, 1)[..., ::-1, ::-1, ::-1], bias, (1, 1, 1), (1, 1, 1)
    ),
    x=(1, 2, 2, 2, 2),
)
case(
    "Pooling3D of c3d",
    "pooling_param { kernel_size: 2 kernel_depth: 2 stride: 2 }",
    lambda x: windows(x, (2, 2, 2), (1, 2, 2), (0, 0, 0)).max((5, 6, 7)),
    x=VOLUME,
)
WINDOW = "kernel_shape { dim: [2, 3, 2] } stride_shape { dim: [1, 1, 2] }"
case(
    "NdConvolution of video-caffe",
    f"convolution_param {{ num_output: 2 {WINDOW} pad_shape {{ dim: [0, 1, 0] }} }}",
    lambda x, *blobs: convolved(x, *blobs, (1, 1, 2), (0, 1, 0)),
    x=VOLUME,
)
case(
    "NdPooling of video-caffe",
    f"pooling_param {{ pool: AVE {WINDOW} }}",
    lambda x: windows(x, (2, 3, 2), (1, 1, 2), (0, 0, 0)).mean((5, 6, 7)),
    x=VOLUME,
)
