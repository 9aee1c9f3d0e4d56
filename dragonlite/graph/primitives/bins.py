"""Primitives that walk the bins of regions of interest, whose sizes depend on the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import FLOATS, INT32, INT64
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Shape, constant_shape, product, smaller
from dragonlite.graph.op import Gradients, Op, Spec
from dragonlite.graph.primitives.arithmetic import Maximum, Minimum
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor


class BinPass(Op):
    """An operator over the bins of regions. Its first input is the data.

    Then come `images`, (regions,), and `rows` and `columns`, (regions, bins, 2): each region's
    image, and where each bin starts and stops. They are int64, and the kernels trust them to be in
    range. Any further inputs are the weights of each bin's rows and columns.
    """

    def images_shape(self, data: Tensor) -> Shape:
        """The shape of the batch of images in which the regions lie."""
        return data.shape

    def sanitize(self, *inputs: Tensor) -> Sequence[Tensor]:
        data, *indices = inputs[:4]
        batch, _, height, width = self.images_shape(data)
        limits = zip(indices, (batch - 1, height, width), strict=True)
        return [data, *(Maximum()(0, Minimum()(most, x)) for x, most in limits), *inputs[4:]]

    def _pooled_shape(self, data: Tensor, images: Tensor, *bins: Tensor) -> Shape:
        """(regions, channels, bins down, bins across). It requires the inputs to fit together."""
        shape, extents, weights = self.images_shape(data), bins[:2], bins[2:]
        self.require_dtype(FLOATS, data, *weights)
        self.require_exact_dtype(INT64, images, *extents)
        self.require_rank(4, shape)
        self.require_rank(1, images.shape)
        self.require_rank(3, *(x.shape for x in bins))
        count, pixels = extents[0].shape[0], product((shape[0], *shape[2:]))
        require_at_least(pixels, smaller(count, 1), "images of shape {} hold no region", shape)
        require_at_least(2**31, pixels, "images of shape {} are too large", shape)
        self.require_shape((count,), images.shape)
        for extent in extents:
            self.require_shape((count, extent.shape[1], 2), extent.shape)
        for weight, extent, size in zip(weights, extents, shape[2:], strict=False):
            self.require_shape((count, extent.shape[1], size), weight.shape)
        return count, shape[1], *(extent.shape[1] for extent in extents)


class BinMaxIndex(BinPass, saved_as="bin_max_index"):
    """The index of each bin's first maximum among all pixels of the batch, or -1."""

    def infer(self, x: Tensor, *bins: Tensor) -> Spec:
        return Spec(self._pooled_shape(x, *bins), INT32)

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


class BinSum(BinPass, saved_as="bin_sum"):
    """A weighted sum over each bin. The last two inputs weigh its rows and its columns.

    Those weights are (regions, bins, height) and (regions, bins, width), and are 0 outside the bin.
    """

    def infer(self, x: Tensor, *bins: Tensor) -> Spec:
        return Spec(self._pooled_shape(x, *bins), x.dtype)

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
class BinSumGrad(BinPass, saved_as="bin_sum_grad"):
    """The gradient of `BinSum` for its images, which have this `shape`."""

    shape: Shape

    def images_shape(self, data: Tensor) -> Shape:
        return self.shape

    def infer(self, dy: Tensor, *bins: Tensor) -> Spec:
        self.require_shape(self._pooled_shape(dy, *bins), dy.shape)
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
