"""Dropping more than single elements: whole items of a batch, or blocks of an image."""

from __future__ import annotations

from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.sizes import product
from dragonlite.graph.calls import modal
from dragonlite.graph.checks import graph_function
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating
from dragonlite.ops.arithmetic import maximum, where
from dragonlite.ops.array import full
from dragonlite.ops.pool import max_pool
from dragonlite.ops.random import drops, new_random_stream, uniform
from dragonlite.ops.settings import whole_number


@graph_function
def _drop_path(x: Tensor, ratio: float, stream: Tensor) -> Tensor:
    draws = uniform(stream, x.shape[:1] + (1,) * (x.ndim - 1))
    return where(draws >= ratio, x * (1 / (1 - ratio)), 0)


@modal
def drop_path(x: Tensor, ratio: float = 0.2) -> Tensor:
    """Zero a share `ratio` of the batch's items and scale up the rest. It does nothing in TEST."""
    return _drop_path(x, ratio, new_random_stream()) if drops(x, ratio) else x


@graph_function
def drop_blocks(x: Tensor, ratio: float | Tensor, side: int, stream: Tensor) -> Tensor:
    """`drop_block` on a given random stream, in any phase."""
    x, size = floating(x), x.shape[2:]
    require_at_least(x.ndim, 3, "drop_block needs (N, C, ...) images, got shape {}", x.shape)
    corners = tuple(dim - side + 1 for dim in size)
    for count in corners:
        message = f"a block of side {side} does not fit in images of shape {{}}"
        require_at_least(count, 1, message, x.shape, fix="use smaller blocks")
    blocks = full(product(size), (), FLOAT32) * (ratio / side ** len(size))
    seeds = uniform(stream, x.shape[:2] + corners) < blocks / product(corners)
    kept = max_pool(seeds, side, pad=side - 1, ceil_mode=False) < 1
    return where(kept, x * (full(x.size, (), x.dtype) / maximum(kept.sum(), 1)), 0)


@modal
def drop_block(x: Tensor, ratio: float = 0.1, block_size: int = 7) -> Tensor:
    """Zero squares of (N, C, ...) images and scale up the rest. It does nothing in TEST.

    The squares would cover a share `ratio` if none overlapped.
    """
    side = whole_number(block_size, "block_size", 1)
    return drop_blocks(x, ratio, side, new_random_stream()) if drops(x, ratio) else x
