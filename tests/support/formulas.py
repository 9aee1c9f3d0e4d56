"""Textbook forms of the operators, one window at a time. They share no code with the package."""

import math

import numpy as np


def _pair(value):
    return np.broadcast_to(value, 2).tolist()


def conv(x, w, bias=None, stride=1, pad=0, dilation=1, group=1):
    (sy, sx), (py, px), (dy, dx) = map(_pair, (stride, pad, dilation))
    x = np.pad(x, [(0, 0), (0, 0), (py, py), (px, px)])
    span = (w.shape[2] - 1) * dy + 1, (w.shape[3] - 1) * dx + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, span, (2, 3))
    windows = windows[:, :, ::sy, ::sx, ::dy, ::dx]
    pairs = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    y = np.concatenate([np.einsum("nchwrs,kcrs->nkhw", *pair) for pair in pairs], 1)
    return y if bias is None else y + bias[:, None, None]


def _windows(size, kernel, stride, pad, ceil_mode):
    """For each window along one axis, the slice of the image and its length with padding."""
    count = (math.ceil if ceil_mode else math.floor)((size + 2 * pad - kernel) / stride) + 1
    starts = [i * stride - pad for i in range(count) if i * stride - pad < size]
    return [(slice(max(s, 0), s + kernel), min(s + kernel, size + pad) - s) for s in starts]


def pool(x, kind, kernel, stride=1, pad=0, ceil_mode=True):
    axes = zip(x.shape[2:], *map(_pair, (kernel, stride, pad)), strict=True)
    rows, columns = (_windows(*axis, ceil_mode) for axis in axes)
    y = np.empty((*x.shape[:2], len(rows), len(columns)), x.dtype)
    for i, (row, height) in enumerate(rows):
        for j, (column, width) in enumerate(columns):
            seen = x[:, :, row, column]
            y[:, :, i, j] = seen.max((2, 3)) if kind == "max" else seen.sum((2, 3)) / height / width
    return y


def softmax(x, axis=1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def cross_entropy(x, labels, ignored=None):
    rows = np.moveaxis(softmax(x), 1, -1).reshape(-1, x.shape[1])
    pairs = zip(rows, labels.ravel(), strict=True)
    return np.mean([-np.log(row[label]) for row, label in pairs if label != ignored])


def standardize(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)
