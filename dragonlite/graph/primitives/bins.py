"""Primitives that walk the bins of regions of interest, whose sizes depend on the data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import INT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Shape, constant_shape, smaller
from dragonlite.graph.op import Gradients, Op, Spec
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor


class BinPass(Op):
    """After the data come `images`, (regions,), and `rows` and `columns`, (regions, bins, 2).

    Those are int64 and in range: each region's image, and where each bin starts and stops.
    """

    def _pooled_shape(self, x: Tensor, rows: Tensor, columns: Tensor) -> Shape:
        count, pixels = rows.shape[0], x.shape[0] * x.shape[2] * x.shape[3]
        require_at_least(pixels, smaller(count, 1), "images of shape {} hold no region", x.shape)
        require_at_least(2**31, pixels, "images of shape {} are too large", x.shape)
        return rows.shape[0], x.shape[1], rows.shape[1], columns.shape[1]


class BinMaxIndex(BinPass):
    """The place of each bin's first maximum among all pixels of the batch, or -1."""

    def infer(self, x: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Spec:
        return Spec(self._pooled_shape(x, rows, columns), INT32)

    def reference(self, x: Array, images: Array, rows: Array, columns: Array) -> Array:
        batch, channels, height, width = x.shape
        places = np.arange(batch * height * width).reshape(batch, height, width)
        index = np.full((len(images), channels, rows.shape[1], columns.shape[1]), -1, INT32)
        for region, i, j in np.ndindex(len(images), rows.shape[1], columns.shape[1]):
            box = slice(*rows[region, i]), slice(*columns[region, j])
            if (seen := places[images[region]][box].ravel()).size:
                values = np.fmax(x[images[region], :, *box].reshape(channels, seen.size), -np.inf)
                found = values.max(1) > -np.inf
                index[region, :, i, j] = np.where(found, seen[values.argmax(1)], -1)
        return index


class BinSum(BinPass):
    """A weighted sum over each bin. The last two inputs weigh its rows and its columns.

    They are (regions, bins, height) and (regions, bins, width), and are 0 outside the bin.
    """

    def infer(self, x: Tensor, images: Tensor, rows: Tensor, columns: Tensor, *_: Tensor) -> Spec:
        return Spec(self._pooled_shape(x, rows, columns), x.dtype)

    def reference(
        self, x: Array, images: Array, rows: Array, columns: Array, down: Array, across: Array
    ) -> Array:
        y = np.zeros((len(images), x.shape[1], down.shape[1], across.shape[1]), x.dtype)
        for region, image in enumerate(images):
            y[region] = down[region] @ x[image] @ across[region].T
        return y

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, *bins: Tensor) -> Gradients:
        return BinSumGrad(x.shape)(dy, *bins), *[None] * len(bins)


@dataclass(frozen=True)
class BinSumGrad(BinPass):
    """`BinSum` transposed, to images of `shape`."""

    shape: Shape

    def infer(self, dy: Tensor, *bins: Tensor) -> Spec:
        return Spec(self.shape, dy.dtype)

    def reference(
        self, dy: Array, images: Array, rows: Array, columns: Array, down: Array, across: Array
    ) -> Array:
        dx = np.zeros(constant_shape(self.shape), dy.dtype)
        for region, image in enumerate(images):
            dx[image] += down[region].T @ dy[region] @ across[region]
        return dx

    def grad(self, ddx: Tensor, dx: Tensor, dy: Tensor, *bins: Tensor) -> Gradients:
        return BinSum()(ddx, *bins), *[None] * len(bins)
