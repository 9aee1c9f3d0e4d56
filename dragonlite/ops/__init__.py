"""Operators for scripted graphs. Arithmetic and `@` are on `Tensor` itself."""

from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import elu, log_softmax, relu, sigmoid, softmax, tanh
from dragonlite.ops.arithmetic import (
    equal,
    exp,
    log,
    maximum,
    minimum,
    not_equal,
    sign,
    sqrt,
    stop_gradient,
    where,
)
from dragonlite.ops.array import concat, flatten
from dragonlite.ops.conv import conv2d
from dragonlite.ops.loss import softmax_cross_entropy
from dragonlite.ops.pool import avg_pool, max_pool
from dragonlite.ops.random import dropout

sum = Tensor.sum
mean = Tensor.mean
max = Tensor.max
reshape = Tensor.reshape
transpose = Tensor.transpose

__all__ = [
    "avg_pool",
    "concat",
    "conv2d",
    "dropout",
    "elu",
    "equal",
    "exp",
    "flatten",
    "log",
    "log_softmax",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "minimum",
    "not_equal",
    "relu",
    "reshape",
    "sigmoid",
    "sign",
    "softmax",
    "softmax_cross_entropy",
    "sqrt",
    "stop_gradient",
    "sum",
    "tanh",
    "transpose",
    "where",
]
