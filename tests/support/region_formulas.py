"""Pooling of regions as the papers' layers do it: one bin, and one sample, at a time."""

import itertools
import math

import numpy as np


def _rounded(value):
    return math.copysign(math.floor(abs(value) + 0.5), value)


def _bin(start, each, i):
    first, stop = math.floor(start + i * each), math.ceil(start + (i + 1) * each)
    return slice(max(first, 0), max(stop, 0))


def roi_pool(x, rois, size, spatial_scale):
    y = np.zeros((len(rois), x.shape[1], *size))
    for region, (image, *corners) in enumerate(rois):
        x1, y1, x2, y2 = (_rounded(corner * spatial_scale) for corner in corners)
        height, width = max(y2 - y1 + 1, 1) / size[0], max(x2 - x1 + 1, 1) / size[1]
        for i, j in np.ndindex(size):
            seen = x[int(image), :, _bin(y1, height, i), _bin(x1, width, j)]
            y[region, :, i, j] = seen.max((1, 2)) if seen.size else 0
    return y


def psroi_pool(x, rois, size, spatial_scale):
    y = np.zeros((len(rois), x.shape[1] // size**2, size, size))
    for region, (image, *corners) in enumerate(rois):
        x1, y1, x2, y2 = np.add([*map(_rounded, corners)], [0, 0, 1, 1]) * spatial_scale
        height, width = max(y2 - y1, 0.1) / size, max(x2 - x1, 0.1) / size
        for i, j in np.ndindex(size, size):
            planes = x[int(image), i * size + j :: size**2]
            seen = planes[:, _bin(y1, height, i), _bin(x1, width, j)]
            y[region, :, i, j] = seen.mean((1, 2)) if seen.size else 0
    return y


def _neighbours(place, size):
    """The pixels around a sample, with their weights. One too far outside has none."""
    if not -1 <= place <= size:
        return []
    place = min(max(place, 0), size - 1)
    low = int(place)
    return [(low, 1 - (place - low)), (min(low + 1, size - 1), place - low)]


def roi_align(x, rois, size, spatial_scale, sampling_ratio):
    y = np.zeros((len(rois), x.shape[1], *size))
    for region, (image, *corners) in enumerate(rois):
        x1, y1, x2, y2 = np.multiply(corners, spatial_scale)
        height, width = max(y2 - y1, 1) / size[0], max(x2 - x1, 1) / size[1]
        down, across = sampling_ratio or math.ceil(height), sampling_ratio or math.ceil(width)
        for i, j, a, b in np.ndindex(*size, down, across):
            rows = _neighbours(y1 + (i + (a + 0.5) / down) * height, x.shape[2])
            columns = _neighbours(x1 + (j + (b + 0.5) / across) * width, x.shape[3])
            for (row, u), (column, v) in itertools.product(rows, columns):
                y[region, :, i, j] += u * v * x[int(image), :, row, column] / (down * across)
    return y
