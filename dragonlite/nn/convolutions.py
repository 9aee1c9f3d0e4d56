"""Convolutions and their transposes. A size is one number, or one for each spatial axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from dragonlite import ops
from dragonlite.errors import ArgumentError
from dragonlite.graph.checks import plain
from dragonlite.graph.primitives.window import Ints
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.tensor import Tensor
from dragonlite.nn.layer import StandardLayer
from dragonlite.ops.settings import whole_number


class _Convolution(StandardLayer):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Ints,
        stride: Ints = 1,
        pad: Ints | str = 0,
        dilation: Ints = 1,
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
        sizes = kernel if isinstance(kernel := plain(kernel), Sequence) else (kernel,) * self._rank
        if len(sizes) != self._rank:
            fix = f"give one size, or {self._rank}"
            raise ArgumentError(f"the kernel is {kernel}", origin=current_origin(), fix=fix)
        window = (whole_number(size, "kernel", 1) for size in sizes)
        self.weight = self._variable(
            "weight", (*self._sides(inputs, outputs), *window), name
        ).GlorotUniform()
        self.bias = self._variable("bias", (outputs,), name).Constant(0) if bias else None

    def _sides(self, inputs: int, outputs: int) -> tuple[int, int]:
        """The first two sizes of the weights."""
        return outputs, inputs // self.group

    def build(self, x: Tensor) -> Tensor:
        convolve = ops.conv2d if self._rank == 2 else ops.conv
        return convolve(x, self.weight, self.bias, self.stride, self.pad, self.dilation, self.group)


class _Transposed(_Convolution):
    pad: Ints

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Ints,
        stride: Ints = 1,
        pad: Ints = 0,
        dilation: Ints = 1,
        group: int = 1,
        bias: bool = True,
        name: str | None = None,
        output_padding: Ints = 0,
    ):
        super().__init__(
            in_channels, out_channels, kernel, stride, pad, dilation, group, bias, name
        )
        self.output_padding = output_padding

    def _sides(self, inputs: int, outputs: int) -> tuple[int, int]:
        return inputs, outputs // self.group

    def build(self, x: Tensor) -> Tensor:
        settings = self.stride, self.pad, self.dilation, self.group
        return ops.conv_transpose(
            x, self.weight, self.bias, *settings, output_padding=self.output_padding
        )


class Conv1d(_Convolution):
    """A convolution of (N, C, L) signals."""

    _rank = 1


class ConvTranspose1d(_Transposed):
    """The transpose of a `Conv1d`."""

    _rank = 1


class Conv2d(_Convolution):
    """A convolution of (N, C, H, W) images."""

    _rank = 2


class ConvTranspose2d(_Transposed):
    """The transpose of a `Conv2d`."""

    _rank = 2


class Conv3d(_Convolution):
    """A convolution of (N, C, D, H, W) volumes."""

    _rank = 3


class ConvTranspose3d(_Transposed):
    """The transpose of a `Conv3d`."""

    _rank = 3
