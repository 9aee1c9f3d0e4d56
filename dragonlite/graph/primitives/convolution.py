"""Convolution and its two gradients. The three are each other's gradients too."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dragonlite.core.memory import Array
from dragonlite.core.sizes import Dim, Shape, constant_shape
from dragonlite.graph.op import Gradients, Op, Spec
from dragonlite.graph.primitives.window import Window
from dragonlite.graph.requirements import require_at_least, require_equal
from dragonlite.graph.tensor import Tensor


@dataclass(frozen=True)
class ConvPass(Op):
    """Images are (batch, channels, ...) and filters (outputs, channels / groups, ...)."""

    window: Window
    groups: int

    def _padded(self, x: Array, out: tuple[int, ...]) -> Array:
        padded = np.zeros(x.shape[:2] + self.window.padded_size(x.shape[2:], out), x.dtype)
        padded[self.window.interior(x.shape[2:])] = x
        return padded

    def _grouped(self, images: Array) -> Array:
        """As (batch, group, channel, pixel)."""
        batch, channels, *size = images.shape
        return images.reshape(batch, self.groups, channels // self.groups, int(np.prod(size)))

    def _tap(self, w: Array, tap: tuple[int, ...]) -> Array:
        """One place of every filter, as (group, output, channel)."""
        return w[_at(tap)].reshape(self.groups, -1, w.shape[1])


class Conv(ConvPass):
    def infer(self, x: Tensor, w: Tensor) -> Spec:
        require_equal(
            x.shape[1],
            w.shape[1] * self.groups,
            "the input of shape {} has {} channels, but the filters take {}",
            *(x.shape, x.shape[1], w.shape[1] * self.groups),
            fix="inputs are (batch, channels, height, width); transpose one with channels last",
        )
        return Spec((x.shape[0], w.shape[0], *convolved_size(self.window, x)), x.dtype)

    def reference(self, x: Array, w: Array) -> Array:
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
        return (
            ConvDataGrad(self.window, self.groups, x.shape[2:])(dy, w),
            ConvFilterGrad(self.window, self.groups)(
                _with_channels(x, w.shape[1] * self.groups), dy
            ),
        )


@dataclass(frozen=True)
class ConvDataGrad(ConvPass):
    """Transposed convolution, to images of spatial `size`."""

    size: Shape

    def infer(self, dy: Tensor, w: Tensor) -> Spec:
        return Spec((dy.shape[0], w.shape[1] * self.groups, *self.size), dy.dtype)

    def reference(self, dy: Array, w: Array) -> Array:
        size, out = constant_shape(self.size), dy.shape[2:]
        dx = self._padded(np.zeros((len(dy), w.shape[1] * self.groups, *size), dy.dtype), out)
        for tap, seen in self.window.taps(out):
            part = self._tap(w, tap).swapaxes(1, 2) @ self._grouped(dy)
            dx[seen] += part.reshape(dx.shape[:2] + out)
        return dx[self.window.interior(size)]

    def grad(self, ddx: Tensor, dx: Tensor, dy: Tensor, w: Tensor) -> Gradients:
        window, groups = self.window, self.groups
        return (
            Conv(window, groups)(ddx, w),
            ConvFilterGrad(window, groups)(
                _with_channels(ddx, w.shape[1] * groups), _with_channels(dy, w.shape[0])
            ),
        )


class ConvFilterGrad(ConvPass):
    def infer(self, x: Tensor, dy: Tensor) -> Spec:
        return Spec((dy.shape[1], x.shape[1] // self.groups, *self.window.kernel), x.dtype)

    def reference(self, x: Array, dy: Array) -> Array:
        padded = self._padded(x, dy.shape[2:])
        shape = (dy.shape[1], x.shape[1] // self.groups)
        dw = np.zeros(shape + constant_shape(self.window.kernel), x.dtype)
        for tap, seen in self.window.taps(dy.shape[2:]):
            part = self._grouped(dy) @ self._grouped(padded[seen]).swapaxes(2, 3)
            dw[_at(tap)] = part.sum(0).reshape(shape)
        return dw

    def grad(self, ddw: Tensor, dw: Tensor, x: Tensor, dy: Tensor) -> Gradients:
        window, groups = self.window, self.groups
        return ConvDataGrad(window, groups, x.shape[2:])(dy, ddw), Conv(window, groups)(x, ddw)


def convolved_size(window: Window, x: Tensor) -> Shape:
    out = []
    for axis, size in enumerate(x.shape[2:]):
        slack = size + 2 * window.pad[axis] - window.span(axis)
        require_at_least(
            slack,
            0,
            "the kernel of size {} does not fit in the input of shape {} with padding {}",
            *(window.kernel, x.shape, window.pad),
            fix="use a larger input, a smaller kernel or more padding",
        )
        out.append(slack // window.stride[axis] + 1)
    return tuple(out)


def _at(tap: tuple[int, ...]) -> tuple[slice | int, ...]:
    return (slice(None), slice(None), *tap)


def _with_channels(x: Tensor, channels: Dim) -> Tensor:
    """`x` with its channel count, which the filters fix, as a constant."""
    return x.broadcast_to((x.shape[0], channels, *x.shape[2:]))
