"""Resizing images, one axis after another. Positions are exact fractions, so no pixel slips."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from dragonlite.core.sizes import Dim, Shape, Size, example, larger
from dragonlite.errors import ArgumentError, ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.op import as_dims, is_tensor
from dragonlite.graph.primitives.gather import take_unchecked
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.activation import floating
from dragonlite.ops.arithmetic import maximum, minimum
from dragonlite.ops.array import along, arange
from dragonlite.ops.settings import number

TargetSize = int | Size | Sequence[Dim] | Tensor | None
Scale = float | Sequence[float] | None

# A scale that was rounded to float32, such as 0.1 or 1/3, is read as the fraction it stands for.
_MAX_DENOMINATOR = 4096


def _scaled(dim: Dim, scale: float) -> Dim:
    if not 0 < number(scale, "the scale") < math.inf:
        raise ArgumentError(f"the scale is {scale}", fix="make it greater than 0")
    fraction = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    return dim * fraction.numerator // fraction.denominator


def _new_size(x: Tensor, size: TargetSize, scale: Scale) -> Shape:
    old = x.shape[2:]
    if not old:
        raise ShapeError(f"resizing needs (batch, channels, height, width), got shape {x.shape}")
    if (size is None) == (scale is None):
        raise ArgumentError("resizing needs either a size or a scale", fix="give one of the two")
    if is_tensor(size):
        size = size.shape[2:]
    given: list[Any] = list(
        as_dims(size, "the size") if scale is None else np.ravel(scale).tolist()
    )
    if len(given) not in (1, len(old)):
        raise ShapeError(
            f"{len(given)} sizes or scales do not fit images of shape {x.shape}",
            fix="give one, or one for each spatial axis",
        )
    given = given * len(old) if len(given) == 1 else given
    new = tuple(given if scale is None else map(_scaled, old, given))
    for dim in old + new:
        require_at_least(dim, 1, "cannot resize images of size {} to {}", old, new)
    return new


def _cheapest_first(shape: Shape, size: Shape) -> list[tuple[int, Dim]]:
    """Each axis that changes, with its new size, in the order in which to resize them.

    Axes that shrink go first. Resizing the last axis is slowest, so it is done when the tensor is
    smallest.
    """
    changes = [(axis, new) for axis, new in enumerate(size, 2) if new != shape[axis]]
    shrinking = [(axis, new) for axis, new in changes if example(new) < example(shape[axis])]
    return shrinking + [change for change in reversed(changes) if change not in shrinking]


@graph_function
def resize_nearest(
    x: Tensor, size: TargetSize = None, scale: Scale = None, align_corners: bool = False
) -> Tensor:
    """(N, C, ...) images at a new `size`, that of another batch, or `scale` times their own.

    Pixel i copies floor(i * old / new), or with `align_corners` the one nearest to
    i * (old - 1) / (new - 1).
    """
    for axis, new in enumerate(_new_size(x, size, scale), 2):
        if (old := x.shape[axis]) != new:
            i, gaps = arange(new), larger(new - 1, 1)
            source = (i * (2 * old - 2) + gaps) // (2 * gaps) if align_corners else i * old // new
            x = take_unchecked(x, source, axis)
    return x


@graph_function
def resize_bilinear(
    x: Tensor,
    size: TargetSize = None,
    scale: Scale = None,
    align_corners: bool = False,
    half_pixel: bool = True,
) -> Tensor:
    """Like `resize_nearest`, but linear between the neighbours along each spatial axis.

    Pixel i lies at (i + 0.5) * old / new - 0.5. With `align_corners` it lies at
    i * (old - 1) / (new - 1), and otherwise, without `half_pixel`, at i * old / new.
    """
    x = floating(x)
    for axis, new in _cheapest_first(x.shape, _new_size(x, size, scale)):
        old = x.shape[axis]
        i = arange(new)
        if align_corners:
            position, unit = i * (old - 1), larger(new - 1, 1)
        elif half_pixel:
            position, unit = maximum(i * (2 * old) + (old - new), 0), 2 * new
        else:
            position, unit = i * old, new
        before = position // unit
        share = along((position % unit).astype(x.dtype) / unit, axis, x.ndim)
        first = take_unchecked(x, before, axis)
        second = take_unchecked(x, minimum(before + 1, old - 1), axis)
        x = first * (1 - share) + second * share
    return x
