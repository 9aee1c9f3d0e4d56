"""Reading images between their pixels."""

from __future__ import annotations

from collections.abc import Iterator

from dragonlite.core.dtypes import INT64
from dragonlite.core.sizes import Dim
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import clip, floor, stop_gradient, where
from dragonlite.ops.array import along, arange, full


def bilinear_at(x: Tensor, columns: Tensor, rows: Tensor, images: Tensor | None = None) -> Tensor:
    """Samples of NCHW `x`, as (count, channels, ...), at places of shape (count, ...) in pixels.

    Each of the count reads the image that `images` numbers, or else its own. A pixel outside the
    image is 0. The places have a gradient too.
    """
    batch, channels, height, width = x.shape
    pixels = x.transpose((0, 2, 3, 1)).reshape((batch * height * width, channels))
    first = along((arange(batch) if images is None else images) * height, 0, rows.ndim)
    total = None
    for row, row_share in _neighbours(rows, height):
        for column, column_share in _neighbours(columns, width):
            values = take_unchecked(pixels, (first + row) * width + column, 0)
            part = values * (row_share * column_share)[..., None]
            total = part if total is None else total + part
    assert total is not None
    return total.transpose((0, total.ndim - 1, *range(1, total.ndim - 1)))


def _neighbours(places: Tensor, size: Dim) -> Iterator[tuple[Tensor, Tensor]]:
    """The pixels on either side of each place, with their shares. One outside has none."""
    # Far places and NaN must not reach the conversion to integers.
    near = where((places > -1) & (places < full(size, (), places.dtype)), places, -1)
    before = floor(stop_gradient(near))
    for pixel, share in ((before, 1 - (near - before)), (before + 1, near - before)):
        index = pixel.astype(INT64)
        yield clip(index, 0, size - 1), where((index >= 0) & (index < size), share, 0)
