"""Small models to build others from. Weights have the shapes that Caffe's layers give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dragonlite import ops
from dragonlite.base.attributes import CheckedSettings
from dragonlite.errors import ArgumentError, DTypeError
from dragonlite.graph.checks import plain
from dragonlite.graph.scopes import current_origin, name_scope
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.model import Model
from dragonlite.ops.settings import number, whole_number


class _Weighted(CheckedSettings, Model):
    def _declare(self, shape: tuple[int, ...], bias: bool, name: str | None) -> None:
        with name_scope(name or type(self).__name__):
            self.weight = Tensor("weight", shape).GlorotUniform()
            self.bias = Tensor("bias", shape[:1]).Constant(0) if bias else None


class Dense(_Weighted):
    """A fully connected layer on `x` flattened from `axis` on. For sequences, `axis` is -1."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        axis: int = 1,
        name: str | None = None,
    ):
        self.axis = axis
        rows = whole_number(output_size, "output_size", 1)
        self._declare((rows, whole_number(input_size, "input_size", 1)), bias, name)

    def build(self, x: Tensor) -> Tensor:
        return ops.fully_connected(x, self.weight, self.bias, self.axis)


class Conv2d(_Weighted):
    """A convolution of (N, C, H, W) images. A size is one number, or (height, width)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        pad: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        group: int = 1,
        bias: bool = True,
        name: str | None = None,
    ):
        self.stride, self.pad, self.dilation = stride, pad, dilation
        self.group = whole_number(group, "group", 1)
        inputs = whole_number(in_channels, "in_channels", 1)
        outputs = whole_number(out_channels, "out_channels", 1)
        if inputs % group or outputs % group:
            raise ArgumentError(
                f"{inputs} and {outputs} channels cannot be split into {group} groups",
                origin=current_origin(),
                fix="use a number of groups that divides both",
            )
        sizes = kernel if isinstance(kernel := plain(kernel), Sequence) else (kernel, kernel)
        if len(sizes) != 2:
            fix = "give one size, or (height, width)"
            raise ArgumentError(f"the kernel is {kernel}", origin=current_origin(), fix=fix)
        window = (whole_number(size, "kernel", 1) for size in sizes)
        self._declare((outputs, inputs // group, *window), bias, name)

    def build(self, x: Tensor) -> Tensor:
        settings = self.stride, self.pad, self.dilation, self.group
        return ops.conv2d(x, self.weight, self.bias, *settings)


class BatchNorm(CheckedSettings, Model):
    """`ops.batch_norm` along axis 1. `weight` and `bias` train; `mean` and `variance` follow."""

    def __init__(
        self, channels: int, momentum: float = 0.9, eps: float = 1e-5, name: str | None = None
    ):
        self.momentum, self.eps = number(momentum, "momentum", 0, 1), number(eps, "eps", 0)
        shape = (whole_number(channels, "channels", 1),)
        with name_scope(name or type(self).__name__):
            self.weight = Tensor("weight", shape).Constant(1)
            self.bias = Tensor("bias", shape).Constant(0)
            self.mean = Tensor("mean", shape).Constant(0)
            self.variance = Tensor("variance", shape).Constant(1)
        self.mean.trainable = self.variance.trainable = False

    def build(self, x: Tensor) -> Tensor:
        state = self.mean, self.variance, self.weight, self.bias
        return ops.batch_norm(x, *state, momentum=self.momentum, eps=self.eps)


class Sequential(CheckedSettings, Model):
    """Calls models and plain functions in turn, each on the result of the one before."""

    def __init__(self, *layers: Callable[..., Any]):
        for position, layer in enumerate(layers):
            if isinstance(layer, type) or not callable(layer):
                raise DTypeError(
                    f"step {position} of a Sequential is {layer!r}, not a model or a function",
                    origin=current_origin(),
                    fix="write Sequential(Dense(4, 8), ops.relu, ...)",
                )
        self.layers = list(layers)

    def build(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x
