"""Operators that compute any one element from their inputs in memory.

Each is `(kernel, op, index, *operands) -> value`. One entry of `index` may be a vector.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dragonlite.graph.op import Op
from dragonlite.graph.primitives import convolution
from dragonlite.graph.primitives import pooling as pool
from dragonlite.graph.primitives.gather import Gather
from dragonlite.graph.primitives.matmul import BatchMatMul, MatMul
from dragonlite.graph.primitives.views import Pad
from dragonlite.kernels.sources import array, pooling, products

SOURCES: dict[type[Op], Callable[..., Any]] = {
    Pad: array.pad,
    Gather: array.gather,
    MatMul: products.matmul,
    BatchMatMul: products.matmul,
    convolution.Conv: products.convolve,
    convolution.ConvDataGrad: products.conv_data_grad,
    convolution.ConvFilterGrad: products.conv_filter_grad,
    pool.MaxPool: lambda *args: pooling.window_maximum(*args)[0],
    pool.MaxPoolIndex: lambda *args: pooling.window_maximum(*args)[1],
    pool.SampledPoolIndex: pooling.sampled_index,
    pool.MaxPoolGrad: pooling.max_pool_grad,
    pool.AvgPool: pooling.avg_pool,
    pool.AvgPoolGrad: pooling.avg_pool_grad,
}
