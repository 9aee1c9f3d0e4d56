"""Convolution and its two gradients. The three are each other's gradients too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dragonlite.core.dtypes import FLOATS
from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, constant_shape, product
from dragonlite.graph.op import Contraction, Gradients, Spec
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class ConvPass(Contraction):
    """A pass of a convolution: it takes two of images, filters and results, and gives the third.

    Images are (batch, channels, ...) and filters (outputs, channels / groups, ...).
    """

    window: Window
    groups: int
    diagram_role = "convolution"

    def infer(self, a: Tensor, b: Tensor) -> Spec:
        dtype = self.require_dtype(FLOATS, a, b)
        if self.groups < 1 or self.window.rank < 2:
            raise self.invalid("it needs a group, and two spatial axes")
        self.window.require_valid()
        self.require_rank(2 + self.window.rank, a.shape, b.shape)
        return Spec(self.result_shape(a.shape, b.shape), dtype)

    def result_shape(self, a: Shape, b: Shape, /) -> Shape:
        """The result's shape. It requires all three shapes to be those of one convolution."""
        raise NotImplementedError

    def sanitize(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.window.require_addressable()
        return inputs

    @property
    def forward(self) -> Conv:
        """The forward pass of the same convolution."""
        return Conv(self.window, self.groups, precision=self.precision)

    def data_grad(self, size: Shape) -> ConvDataGrad:
        """The pass of the same convolution that gives images of this spatial size."""
        return ConvDataGrad(self.window, self.groups, size, precision=self.precision)

    @property
    def filter_grad(self) -> ConvFilterGrad:
        """The pass of the same convolution that gives filters."""
        return ConvFilterGrad(self.window, self.groups, precision=self.precision)

    def _convolved_shape(self, x: Shape, w: Shape) -> Shape:
        """The shape of the results, for images of shape `x` and filters of shape `w`."""
        window, channels = self.window, w[1] * self.groups
        fixed = all(isinstance(dim, int) for dim in w + window.stride + window.pad)
        if not fixed or 0 in w or w[2:] != window.kernel:
            raise self.invalid(f"its filters have shape {w}")
        if constant_shape(w)[0] % self.groups:
            raise self.invalid(f"its filters are not in {self.groups} groups")
        require_equal(
            x[1],
            channels,
            "the input of shape {} has {} channels, but the filters take {}",
            *(x, x[1], channels),
            fix="inputs are (batch, channels, height, width); transpose one with channels last",
        )
        return (x[0], w[0], *convolved_size(window, x))

    def _padded(self, x: Array, out: tuple[int, ...]) -> Array:
        """The images `x` with enough zeros around them for results of spatial size `out`."""
        padded = np.zeros(x.shape[:2] + self.window.padded_size(x.shape[2:], out), x.dtype)
        padded[self.window.interior(x.shape[2:])] = x
        return padded

    def _grouped(self, images: Array) -> Array:
        """`images` reshaped to (batch, group, channel, pixel)."""
        batch, channels, *size = images.shape
        return images.reshape(batch, self.groups, channels // self.groups, int(np.prod(size)))

    def _tap(self, w: Array, tap: tuple[int, ...]) -> Array:
        """The weights of all filters at one position of the kernel, as (group, output, channel)."""
        return w[_at(tap)].reshape(self.groups, -1, w.shape[1])


class Conv(ConvPass, saved_as="conv"):
    """The forward pass: from images and filters to results."""

    def result_shape(self, x: Shape, w: Shape, /) -> Shape:
        return self._convolved_shape(x, w)

    def flops(self, y: Tensor) -> Dim:
        return 2 * y.size * product(y.inputs[1].shape[1:])

    def contract(self, x: Array, w: Array, /) -> Array:
        window = self.window
        out = constant_shape(
            tuple(
                (size + 2 * window.pad[axis] - window.span(axis)) // window.stride[axis] + 1
                for axis, size in enumerate(x.shape[2:])
            )
        )
        padded = self._padded(x, out)
        y = sum(self._tap(w, tap) @ self._grouped(padded[seen]) for tap, seen in window.taps(out))
        return np.reshape(y, (len(x), len(w), *out))

    def grad(self, dy: Tensor, y: Tensor, x: Tensor, w: Tensor) -> Gradients:
        images = _with_channels(x, w.shape[1] * self.groups)
        dx = self.data_grad(x.shape[2:]).with_gradient_as(0)(dy, w)
        return dx, self.filter_grad.with_gradient_as(1)(images, dy)


@dataclass(frozen=True)
class ConvDataGrad(ConvPass, saved_as="conv_data_grad"):
    """The gradient of the images, whose spatial size is `size`: a transposed convolution."""

    size: Shape

    def result_shape(self, dy: Shape, w: Shape, /) -> Shape:
        self.require_rank(self.window.rank, self.size)
        x = (dy[0], w[1] * self.groups, *self.size)
        self.require_shape(self._convolved_shape(x, w), dy)
        return x

    def flops(self, y: Tensor) -> Dim:
        dy, w = y.inputs
        return 2 * dy.size * product(w.shape[1:])

    def contract(self, dy: Array, w: Array, /) -> Array:
        size, out = constant_shape(self.size), dy.shape[2:]
        dx = self._padded(np.zeros((len(dy), w.shape[1] * self.groups, *size), dy.dtype), out)
        for tap, seen in self.window.taps(out):
            part = self._tap(w, tap).swapaxes(1, 2) @ self._grouped(dy)
            dx[seen] += part.reshape(dx.shape[:2] + out)
        return dx[self.window.interior(size)]

    def grad(self, ddx: Tensor, dx: Tensor, dy: Tensor, w: Tensor) -> Gradients:
        images = _with_channels(ddx, w.shape[1] * self.groups)
        ddy = self.forward.with_gradient_as(0)(ddx, w)
        return ddy, self.filter_grad.with_gradient_as(0)(images, _with_channels(dy, w.shape[0]))


class ConvFilterGrad(ConvPass, saved_as="conv_filter_grad"):
    """The gradient of the filters, from the images and the gradient of the results."""

    def result_shape(self, x: Shape, dy: Shape, /) -> Shape:
        w = (dy[1], x[1] // self.groups, *self.window.kernel)
        self.require_shape(self._convolved_shape(x, w), dy)
        return w

    def flops(self, y: Tensor) -> Dim:
        return 2 * y.inputs[1].size * product(y.shape[1:])

    def contract(self, x: Array, dy: Array, /) -> Array:
        padded = self._padded(x, dy.shape[2:])
        shape = (dy.shape[1], x.shape[1] // self.groups)
        dw = np.zeros(shape + constant_shape(self.window.kernel), x.dtype)
        for tap, seen in self.window.taps(dy.shape[2:]):
            part = self._grouped(dy) @ self._grouped(padded[seen]).swapaxes(2, 3)
            dw[_at(tap)] = part.sum(0).reshape(shape)
        return dw

    def grad(self, ddw: Tensor, dw: Tensor, x: Tensor, dy: Tensor) -> Gradients:
        dx = self.data_grad(x.shape[2:]).with_gradient_as(1)(dy, ddw)
        return dx, self.forward.with_gradient_as(1)(x, ddw)


def convolved_size(window: Window, images: Shape) -> Shape:
    """How many times `window` fits along each spatial axis of images of this shape."""
    out = []
    for axis, size in enumerate(images[2:]):
        slack = size + 2 * window.pad[axis] - window.span(axis)
        require_at_least(
            slack,
            0,
            "the kernel of size {} does not fit in the input of shape {} with padding {}",
            *(window.kernel, images, window.pad),
            fix="use a larger input, a smaller kernel or more padding",
        )
        out.append(slack // window.stride[axis] + 1)
    return tuple(out)


def _at(tap: tuple[int, ...]) -> tuple[slice | int, ...]:
    return (slice(None), slice(None), *tap)


def _with_channels(x: Tensor, channels: Dim) -> Tensor:
    """`x` with a constant channel count, which the filters fix, in place of a symbolic one."""
    return x.broadcast_to((x.shape[0], channels, *x.shape[2:]))
