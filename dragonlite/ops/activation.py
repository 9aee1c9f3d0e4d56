"""Activation functions, and softmax."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import is_float
from dragonlite.core.memory import Array
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import Composite, Gradients, Spec, normalize_axis
from dragonlite.graph.primitives.activation import Elu, Relu, Sigmoid, Softplus, Tanh
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import exp, log, where
from dragonlite.ops.array import along
from dragonlite.ops.sizing import channels_on_axis, sizes

# With these, inputs of mean 0 and variance 1 give outputs that have them too.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@dataclass(frozen=True)
class LogSoftmax(Composite, saved_as="log_softmax"):
    axis: int

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True)))

    def expand(self, x: Tensor) -> Tensor:
        shifted = x - x.max(self.axis, keepdims=True)
        return shifted - log(exp(shifted).sum(self.axis, keepdims=True))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [dy - exp(y) * dy.sum(self.axis, keepdims=True)]


@dataclass(frozen=True)
class Softmax(Composite, saved_as="softmax"):
    axis: int

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, x: Array) -> Array:
        return np.exp(LogSoftmax(self.axis).reference(x))

    def expand(self, x: Tensor) -> Tensor:
        powers = exp(x - x.max(self.axis, keepdims=True))
        return powers / powers.sum(self.axis, keepdims=True)

    def grad(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return [y * (dy - (dy * y).sum(self.axis, keepdims=True))]


def relu(x: Tensor, negative_slope: float = 0.0) -> Tensor:
    return Relu(float(negative_slope))(x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return Elu(float(alpha))(x)


def selu(x: Tensor) -> Tensor:
    return elu(x, _SELU_ALPHA) * _SELU_SCALE


def sigmoid(x: Tensor) -> Tensor:
    return Sigmoid()(x)


def tanh(x: Tensor) -> Tensor:
    return Tanh()(x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return Softplus()(x)


def swish(x: Tensor, beta: float = 1.0) -> Tensor:
    return x * sigmoid(x * beta)


@sizes(slope=channels_on_axis)
@graph_function
def prelu(x: Tensor, slope: Tensor, axis: int = 1) -> Tensor:
    """`x` where it is positive, else `x * slope`: one slope, or one for each index on `axis`."""
    if slope.ndim:
        slope = along(slope, normalize_axis(axis, x.ndim), x.ndim)
    return where(x > 0, x, x * slope)


def floating(x: Tensor) -> Tensor:
    """`x` if it is a float, and otherwise `x` as float32."""
    return x if is_float(x.dtype) else x.astype("float32")


@graph_function
def softmax(x: Tensor, axis: int = 1) -> Tensor:
    return Softmax(normalize_axis(axis, x.ndim))(floating(x))


@graph_function
def log_softmax(x: Tensor, axis: int = 1) -> Tensor:
    return LogSoftmax(normalize_axis(axis, x.ndim))(floating(x))
