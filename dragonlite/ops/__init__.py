"""Operators for scripted graphs. Arithmetic and `@` are on `Tensor` itself."""

from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import (
    elu,
    log_softmax,
    prelu,
    relu,
    sigmoid,
    softmax,
    softplus,
    swish,
    tanh,
)
from dragonlite.ops.arithmetic import (
    abs,
    clip,
    equal,
    exp,
    log,
    maximum,
    minimum,
    not_equal,
    pow,
    sign,
    sqrt,
    stop_gradient,
    where,
)
from dragonlite.ops.array import channel_shuffle, concat, flatten, split, tile
from dragonlite.ops.convolution import conv, conv2d, conv_transpose, im2col
from dragonlite.ops.indexing import index_add, take, take_along_axis
from dragonlite.ops.loss import sigmoid_cross_entropy, softmax_cross_entropy
from dragonlite.ops.norm import lrn, mvn
from dragonlite.ops.pool import avg_pool, max_pool
from dragonlite.ops.random import dropout
from dragonlite.ops.ranking import argmax, top_k
from dragonlite.ops.resize import resize_bilinear, resize_nearest
from dragonlite.ops.roi import roi_align, roi_pool

sum = Tensor.sum
mean = Tensor.mean
max = Tensor.max
reshape = Tensor.reshape
transpose = Tensor.transpose

__all__ = [
    "abs",
    "argmax",
    "avg_pool",
    "channel_shuffle",
    "clip",
    "concat",
    "conv",
    "conv2d",
    "conv_transpose",
    "dropout",
    "elu",
    "equal",
    "exp",
    "flatten",
    "im2col",
    "index_add",
    "log",
    "log_softmax",
    "lrn",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "minimum",
    "mvn",
    "not_equal",
    "pow",
    "prelu",
    "relu",
    "reshape",
    "resize_bilinear",
    "resize_nearest",
    "roi_align",
    "roi_pool",
    "sigmoid",
    "sigmoid_cross_entropy",
    "sign",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "split",
    "sqrt",
    "stop_gradient",
    "sum",
    "swish",
    "take",
    "take_along_axis",
    "tanh",
    "tile",
    "top_k",
    "transpose",
    "where",
]
