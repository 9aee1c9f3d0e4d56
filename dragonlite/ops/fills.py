"""Tensors made from nothing: constants, and random numbers that each call draws afresh."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from dragonlite.core.arrays import as_array
from dragonlite.core.dtypes import INT64, DType, as_dtype, is_float
from dragonlite.core.sizes import Dim, Shape, Size, constant_shape
from dragonlite.errors import ArgumentError, DTypeError, ShapeError
from dragonlite.graph.checks import graph_function
from dragonlite.graph.fillers import fan
from dragonlite.graph.op import as_dims
from dragonlite.graph.primitives.random import RANDOM_BITS
from dragonlite.graph.requirements import require_at_least
from dragonlite.graph.scopes import current_origin
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.arithmetic import clip, cos, log, maximum, sqrt, where
from dragonlite.ops.array import full
from dragonlite.ops.random import new_random_stream, uniform
from dragonlite.ops.ranking import argmax
from dragonlite.ops.settings import number, whole_number

#: Sizes, which may be symbolic, or a tensor whose shape is wanted.
ShapeLike = int | Size | Sequence[Dim] | Tensor

# A normal draw lies beyond two sigma once in 22 times, so all of these do once in 5 million.
_TRUNCATED_ATTEMPTS = 5
_WIDEST_RANGE = 2**40


def _shape(given: ShapeLike) -> Shape:
    shape = given.shape if isinstance(given, Tensor) else as_dims(given, "a shape")
    for dim in shape:
        require_at_least(dim, 0, "shape {} has a negative size", shape)
    return shape


def _float_type(dtype: DTypeLike) -> DType:
    known = as_dtype(dtype)
    if not is_float(known):
        raise DTypeError(f"random numbers cannot be {known}", fix="draw floats, then use astype")
    return known


@graph_function
def fill(shape: ShapeLike, value: float = 0, dtype: DTypeLike = "float32") -> Tensor:
    wanted = as_dtype(dtype)
    array = as_array(value, wanted, "the value")
    if array.ndim:
        raise ShapeError("fill takes one number", fix="for an array, use dragonlite.constant")
    return full(array.item(), _shape(shape), wanted)


@graph_function
def _uniform(stream: Tensor, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    return uniform(stream, _shape(shape)).astype(_float_type(dtype))


@graph_function
def _normal(stream: Tensor, shape: ShapeLike, dtype: DTypeLike, attempt: int = 0) -> Tensor:
    """Standard normal numbers, by Box and Muller's method. Each `attempt` gives others."""
    dims, wanted = _shape(shape), _float_type(dtype)
    radius, turn = (uniform(stream, dims, 2 * attempt + i).astype(wanted) for i in range(2))
    return sqrt(-2 * log(1 - radius)) * cos(turn * math.tau)


def random_uniform(
    shape: ShapeLike, low: float = 0, high: float = 1, dtype: DTypeLike = "float32"
) -> Tensor:
    low = number(low, "low")
    return _uniform(new_random_stream(), shape, dtype) * (number(high, "high", low) - low) + low


def random_normal(
    shape: ShapeLike, mean: float = 0, std: float = 1, dtype: DTypeLike = "float32"
) -> Tensor:
    return _normal(new_random_stream(), shape, dtype) * number(std, "std", 0) + mean


def truncated_normal(
    shape: ShapeLike, mean: float = 0, std: float = 1, dtype: DTypeLike = "float32"
) -> Tensor:
    """Normal random numbers, with values beyond two sigma drawn again."""
    stream = new_random_stream()
    y = _normal(stream, shape, dtype)
    for attempt in range(1, _TRUNCATED_ATTEMPTS):
        y = where(abs(y) > 2, _normal(stream, shape, dtype, attempt), y)
    return clip(y, -2, 2) * number(std, "std", 0) + mean


def _glorot_spread(shape: Sequence[int], scale: float, mode: str) -> float:
    dims = _shape(shape)
    if any(isinstance(dim, Size) for dim in dims):
        raise ShapeError(f"the fan of shape {dims} is not fixed", fix="give every size as a number")
    return math.sqrt(number(scale, "scale", 0) / fan(constant_shape(dims), mode))


@graph_function
def glorot_uniform(
    shape: Sequence[int], scale: float = 3, mode: str = "fan_in", dtype: DTypeLike = "float32"
) -> Tensor:
    """Uniform random numbers within sqrt(scale / fan). `mode` is fan_in, fan_out or average."""
    limit = _glorot_spread(shape, scale, mode)
    return random_uniform(shape, -limit, limit, dtype)


@graph_function
def glorot_normal(
    shape: Sequence[int], scale: float = 2, mode: str = "fan_in", dtype: DTypeLike = "float32"
) -> Tensor:
    """Normal random numbers with a variance of scale / fan."""
    return random_normal(shape, 0, _glorot_spread(shape, scale, mode), dtype)


@graph_function
def _multinomial(logits: Tensor, samples: int, stream: Tensor) -> Tensor:
    """Draws by the Gumbel-max trick: the argmax of noisy logits follows their softmax."""
    require_at_least(logits.ndim, 1, "logits of shape {} have no classes", logits.shape)
    draws = uniform(stream, (*logits.shape[:-1], samples, logits.shape[-1]))
    return argmax(logits[..., None, :] - log(-log(maximum(draws, 2.0**-RANDOM_BITS))), -1)


def multinomial(logits: Tensor, samples: int = 1) -> Tensor:
    """Classes drawn, with replacement, from the softmax of the last axis: int64 (..., samples)."""
    return _multinomial(logits, whole_number(samples, "samples", 1), new_random_stream())


@graph_function
def _whole_numbers(stream: Tensor, shape: ShapeLike, count: int) -> Tensor:
    """Random int64 below `count`. Each takes two draws, since a float32 has too few bits."""
    dims, unit = _shape(shape), 2**RANDOM_BITS
    coarse, fine = ((uniform(stream, dims, draw) * unit).astype(INT64) for draw in range(2))
    wide: Tensor = coarse * unit + fine
    return wide % count


def randint(shape: ShapeLike, low: int, high: int) -> Tensor:
    """Random int64 from `low` up to `high`, which is left out."""
    low = whole_number(low, "low", -(2**62))
    if (count := whole_number(high, "high", low + 1) - low) > _WIDEST_RANGE:
        message = f"a range of {count} numbers is too wide to draw evenly from"
        raise ArgumentError(message, origin=current_origin(), fix="join two narrower draws")
    return _whole_numbers(new_random_stream(), shape, count) + low
