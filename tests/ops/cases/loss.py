"""Losses and accuracy."""

# ruff: noqa: E501

import itertools
from functools import partial

import numpy as np

from dragonlite import ops
from tests.ops.cases.case import CUBE, H, Input, N, W, X, case, in_torch, real, whole
from tests.support import formulas


def sigmoid_focal(x, targets):
    p = 1 / (1 + np.exp(-x))
    return np.where(targets, -0.25 * (1 - p) ** 2 * np.log(p), -0.75 * p**2 * np.log(1 - p)).sum()


def softmax_focal(x, labels):
    p = np.take_along_axis(formulas.softmax(x), labels.clip(0, 4)[:, None], 1)[:, 0]
    return (-np.where(labels == 1, 0.6, 0.4) * (1 - p) ** 1.5 * np.log(p))[labels != 5].mean()


def top_two(x, labels):
    right = (np.argsort(-x, 1)[:, :2] == labels[:, None]).any(1)
    return right[labels != 5].mean()


def padded(draws, sizes):
    """Rows of 3 labels, then of 2, 1 and 0. Few classes make repeats common."""
    return np.where(np.arange(3) < 3 - np.arange(len(draws))[:, None] % 4, np.floor(draws), -1)


def spelled(logits):
    rows = ([x for x, _ in itertools.groupby(path) if x] for path in logits.argmax(2).T)
    return np.array([row + [-1] * (len(logits) - len(row)) for row in rows])


LABELS, PIXEL_LABELS, CHANCES = (
    whole((N,), 0, 19),
    whole((N, W), 0, 6, "uint8"),
    Input((N, 19), 0, 1),
)
SPOKEN = real(H, N, 4)

# fmt: off
CASES = {
    "nll_loss": case(partial(ops.nll_loss, reduction="none"), lambda x, i: -x[range(len(i)), i], X, LABELS),
    "softmax_cross_entropy": case(ops.softmax_cross_entropy, formulas.cross_entropy, X, LABELS),
    "softmax_cross_entropy by pixel": case(partial(ops.softmax_cross_entropy, ignore_label=5), partial(formulas.cross_entropy, ignored=5), CUBE, PIXEL_LABELS),
    "dense_softmax_cross_entropy": case(ops.dense_softmax_cross_entropy, in_torch(lambda F, x, t: F.cross_entropy(x, t)), X, CHANCES),
    "sigmoid_cross_entropy": case(ops.sigmoid_cross_entropy, in_torch(lambda F, x, t: F.binary_cross_entropy_with_logits(x, t)), X, CHANCES),
    "sigmoid_focal_loss": case(partial(ops.sigmoid_focal_loss, reduction="sum"), sigmoid_focal, X, whole((N, 19), 0, 2, "bool")),
    "softmax_focal_loss": case(partial(ops.softmax_focal_loss, alpha=0.4, gamma=1.5, background=1, ignore_label=5), softmax_focal, CUBE, PIXEL_LABELS),
    "l1_loss": case(ops.l1_loss, lambda x, t: abs(x - t).mean(), X, X),
    "l2_loss": case(partial(ops.l2_loss, reduction="batch_mean"), lambda x, t: ((x - t) ** 2).sum() / 2 / len(x), X, X),
    "smooth_l1_loss": case(partial(ops.smooth_l1_loss, beta=0.7, reduction="none"), in_torch(lambda F, x, t: F.smooth_l1_loss(x, t, beta=0.7, reduction="none")), X, X),
    "ctc_loss": case(
        partial(ops.ctc_loss, reduction="none"),
        in_torch(lambda F, x, y: F.ctc_loss(x.log_softmax(2), y.clamp(0), [len(x)] * len(y), (y >= 0).sum(1).tolist(), reduction="none")),
        SPOKEN, Input((N, 3), 1, 3, "int64", shaped=padded),
    ),
    "ctc_loss with lengths": case(
        partial(ops.ctc_loss, blank=3),
        in_torch(lambda F, x, y, *lengths: F.ctc_loss(x.log_softmax(2), y, *lengths, 3, "none").mean()),
        SPOKEN, whole((N, 2), 0, 3), whole((N,), 3, 8), whole((N,), 0, 3),
    ),
    "ctc_loss with no infinity": case(
        partial(ops.ctc_loss, reduction="none", zero_infinity=True),
        in_torch(lambda F, x, y: F.ctc_loss(x.log_softmax(2), y.clamp(0), [2] * len(y), (y >= 0).sum(1).tolist(), reduction="none", zero_infinity=True)),
        real(2, N, 4), Input((N, 3), 1, 3, "int64", shaped=padded),
    ),
    "ctc_decode": case(ops.ctc_decode, spelled, SPOKEN, order=0),
    "mse_loss": case(ops.mse_loss, in_torch(lambda F, x, t: F.mse_loss(x, t)), X, X),
    "kl_div": case(partial(ops.kl_div, reduction="batch_mean"), in_torch(lambda F, x, t: F.kl_div(x, t, reduction="batchmean")), X, CHANCES),
    "softmax_cross_entropy weighted and smoothed": case(
        lambda x, i, w: ops.softmax_cross_entropy(x, i, ignore_label=5, class_weights=w, label_smoothing=0.1),
        in_torch(lambda F, x, i, w: F.cross_entropy(x, i.long(), w, ignore_index=5, label_smoothing=0.1)),
        CUBE, PIXEL_LABELS, Input((5,), 0.5, 2, varies=False),
    ),
    "accuracy": case(partial(ops.accuracy, top_k=2, ignore_label=5), top_two, CUBE, PIXEL_LABELS, order=0, tolerance=1e-6),
}
# fmt: on
