"""The geometry that convolution and pooling share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dragonlite.core.sizes import Dim, Shape, constant_shape
from dragonlite.errors import ShapeError
from dragonlite.graph.op import as_dims
from dragonlite.graph.requirements import require_at_least

Ints = int | Sequence[int]

_LONGEST = 2**31


@dataclass(frozen=True)
class Window:
    """A box that slides over the axes after batch and channels. Each field has one per axis."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: tuple[int, ...]

    @classmethod
    def of(cls, kernel: Shape, stride: Ints, pad: Ints, dilation: Ints) -> Window:
        rank = len(kernel)
        return cls(
            kernel,
            per_axis(stride, rank, "stride", 1),
            per_axis(pad, rank, "pad", 0),
            per_axis(dilation, rank, "dilation", 1),
        )

    @property
    def rank(self) -> int:
        return len(self.kernel)

    def require_valid(self) -> None:
        """Part of the shape rule of each operator that has a window."""
        if not len(self.stride) == len(self.pad) == len(self.dilation) == self.rank:
            raise ShapeError(f"the settings of a window differ in length: {self}")
        message = "there is a window with {} where it needs at least {}"
        for least, dims in ((1, self.kernel + self.stride + self.dilation), (0, self.pad)):
            for dim in dims:
                require_at_least(dim, least, message, dim, least)

    def require_addressable(self) -> None:
        """Refuse a window from a file if it could overflow the kernels' index arithmetic."""
        settings = self.kernel + self.stride + self.pad + self.dilation
        if any(isinstance(dim, int) and dim >= _LONGEST for dim in settings):
            raise ShapeError("a window is too large")

    def span(self, axis: int) -> Dim:
        """The distance that the kernel covers along `axis`, with its dilation."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def padded_size(self, size: Sequence[int], out: Sequence[int]) -> tuple[int, ...]:
        """A spatial size that holds the padded input of `size` and all `out` windows."""
        padded = constant_shape(tuple(n + 2 * p for n, p in zip(size, self.pad, strict=True)))
        reach = tuple((n - 1) * self.stride[i] + self.span(i) for i, n in enumerate(out))
        return tuple(map(max, padded, constant_shape(reach)))

    def interior(self, size: Sequence[int]) -> tuple[slice, ...]:
        """The slices at which an input of `size` lies in the padded one."""
        return (slice(None),) * 2 + tuple(
            slice(p, p + n) for p, n in zip(constant_shape(self.pad), size, strict=True)
        )

    def taps(
        self, out: Sequence[int], size: Sequence[int] | None = None
    ) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """Each position in the window, with the slices of the padded input that it visits.

        Given the input's `size`, the positions that stay before it or beyond it are left out.
        """
        steps = list(zip(self.dilation, constant_shape(self.stride), out, strict=True))
        positions = list(map(range, constant_shape(self.kernel)))
        if size is not None:
            positions = [
                every[max(0, -(((n - 1) * s - pad) // d)) : -(-(pad + length) // d)]
                for every, (d, s, n), pad, length in zip(
                    positions, steps, constant_shape(self.pad), size, strict=True
                )
            ]
        for tap in itertools.product(*positions):
            visited = (
                slice(t * d, t * d + n * s, s) for t, (d, s, n) in zip(tap, steps, strict=True)
            )
            yield tap, (slice(None), slice(None), *visited)


def per_axis(value: Ints, rank: int, name: str, least: int) -> tuple[int, ...]:
    """One number for each spatial axis, from one number or from `rank` of them."""
    values = constant_shape(as_dims(value, name))
    if len(values) not in (1, rank):
        raise ShapeError(
            f"{name} has {len(values)} values, but there are {rank} spatial axes",
            fix="give one value, or one for each axis",
        )
    if values and min(values) < least:
        raise ShapeError(f"{name} is {min(values)}", fix=f"make it at least {least}")
    return values * rank if len(values) == 1 else values
