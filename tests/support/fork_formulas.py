"""The forks' arithmetic in plain NumPy, an element or a box at a time."""

import itertools
import math

import numpy as np


def channelwise(vector):
    return vector.reshape(1, -1, 1, 1)


def standardized(x, eps):
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + eps)


def affine(x, scale, shift):
    return x * channelwise(scale) + channelwise(shift)


def by_statistics(x, mean, variance, eps):
    return (x - channelwise(mean)) / np.sqrt(channelwise(variance) + eps)


def grouped(x, groups, eps):
    rows = x.reshape(len(x), groups, -1)
    rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + eps)
    return rows.reshape(x.shape)


def depthwise(x, weights, bias, stride):
    """With a padding of 1."""
    x = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))).repeat(len(weights) // x.shape[1], 1)
    windows = np.lib.stride_tricks.sliding_window_view(x, weights.shape[2:], (2, 3))
    sums = np.einsum("ncyxij,cij->ncyx", windows[:, :, ::stride, ::stride], weights[:, 0])
    return sums + channelwise(bias)


def sampled(planes, y, x):
    """Bilinear, in the last two axes; beyond the last pixel it is that pixel."""
    height, width = planes.shape[-2:]
    y, x = np.clip(y, 0, height - 1), np.clip(x, 0, width - 1)
    return sum(
        planes[..., i, j] * max(1 - abs(y - i), 0) * max(1 - abs(x - j), 0)
        for i, j in np.ndindex(height, width)
    )


def resampled(x, rows, columns):
    return np.stack([np.stack([sampled(x, i, j) for j in columns], -1) for i in rows], -2)


def interp(x, height, width):
    rows, columns = np.linspace(0, x.shape[2] - 1, height), np.linspace(0, x.shape[3] - 1, width)
    return resampled(x, rows, columns)


def unpooled(x, mask, height, width):
    y = np.zeros((*x.shape[:2], height * width))
    for place in np.ndindex(x.shape):
        y[*place[:2], int(mask[place])] = x[place]
    return y.reshape(*x.shape[:2], height, width)


def c_round(value):
    return int(math.copysign(math.floor(abs(value) + 0.5), value))


def _span(start, stop):
    return slice(max(start, 0), max(stop, 0))


def roi_pooled(x, rois, bins, scale):
    y = np.zeros((len(rois), x.shape[1], *bins))
    for r, i, j in np.ndindex(len(rois), *bins):
        left, top, right, bottom = (c_round(value * scale) for value in rois[r, 1:])
        h, w = max(bottom - top + 1, 1) / bins[0], max(right - left + 1, 1) / bins[1]
        rows = _span(top + math.floor(i * h), top + math.ceil((i + 1) * h))
        columns = _span(left + math.floor(j * w), left + math.ceil((j + 1) * w))
        if (seen := x[int(rois[r, 0]), :, rows, columns]).size:
            y[r, :, i, j] = seen.max((1, 2))
    return y


def roi_aligned(x, rois, bins, scale):
    y = np.zeros((len(rois), x.shape[1], *bins))
    for r, i, j in np.ndindex(len(rois), *bins):
        left, top, right, bottom = rois[r, 1:] * scale
        h, w = max(bottom - top, 1) / bins[0], max(right - left, 1) / bins[1]
        for down, across in itertools.product((0.25, 0.75), repeat=2):
            row, column = top + (i + down) * h, left + (j + across) * w
            if -1 <= row <= x.shape[2] and -1 <= column <= x.shape[3]:
                y[r, :, i, j] += sampled(x[int(rois[r, 0])], row, column) / 4
    return y


def psroi_pooled(x, rois, size, scale):
    y = np.zeros((len(rois), x.shape[1] // size**2, size, size))
    for r, d, i, j in np.ndindex(y.shape):
        left, top, right, bottom = (
            np.array([*map(c_round, rois[r, 1:])]) + np.r_[0, 0, 1, 1]
        ) * scale
        h, w = max(bottom - top, 0.1) / size, max(right - left, 0.1) / size
        rows = _span(math.floor(top + i * h), math.ceil(top + (i + 1) * h))
        columns = _span(math.floor(left + j * w), math.ceil(left + (j + 1) * w))
        if (seen := x[int(rois[r, 0]), (d * size + i) * size + j, rows, columns]).size:
            y[r, d, i, j] = seen.mean()
    return y


def priors(cells, image, sizes, variances, steps=None, offset=0.5, clip=False):
    """`cells`, `image`, `steps` and each of `sizes` are (height, width)."""
    steps, boxes = steps or np.divide(image, cells), []
    for cell in np.ndindex(cells):
        for size in sizes:
            centre = (np.array(cell) + offset) * steps
            for sign in (-0.5, 0.5):
                boxes += list((centre + sign * np.array(size)) / image)[::-1]
    boxes = np.clip(boxes, 0, 1) if clip else boxes
    return np.array([[boxes, np.resize(variances, len(boxes))]])


def smooth_l1(error, sigma):
    size, square = np.abs(error), sigma**2
    return np.where(size < 1 / square, 0.5 * square * error**2, size - 0.5 / square)


def sigmoid_focal(x, labels, alpha, gamma, first_label):
    """The total; label -1 is ignored."""
    total = 0
    for n, c, *pixel in np.ndindex(x.shape):
        p, label = 1 / (1 + math.exp(-x[n, c, *pixel])), labels[n, *pixel]
        if label == c + first_label:
            total -= alpha * (1 - p) ** gamma * math.log(p)
        elif label != -1:
            total -= (1 - alpha) * p**gamma * math.log(1 - p)
    return total


def softmax_focal(x, labels, alpha, gamma, neg_id, ignored=None):
    chances, total = np.exp(x) / np.exp(x).sum(1, keepdims=True), 0
    for n, *pixel in np.ndindex(labels.shape):
        if (label := int(labels[n, *pixel])) != ignored:
            p = chances[n, label, *pixel]
            total -= (alpha if label > neg_id else 1 - alpha) * (1 - p) ** gamma * math.log(p)
    return total


def overlap(a, b, margin):
    width, height = (min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + margin for i in (0, 1))
    if width <= 0 or height <= 0:
        return 0
    areas = sum((box[2] - box[0] + margin) * (box[3] - box[1] + margin) for box in (a, b))
    return width * height / (areas - width * height)


def survivors(boxes, threshold, margin=0, eta=1):
    kept = []
    for place, box in enumerate(boxes):
        if all(overlap(box, boxes[other], margin) <= threshold for other in kept):
            kept.append(place)
            threshold *= eta if threshold > 0.5 else 1
    return kept


def shifted(x, y, width, height, move):
    x, y = x + move[0] * width, y + move[1] * height
    width, height = width * math.exp(move[2]), height * math.exp(move[3])
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
