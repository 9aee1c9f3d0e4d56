"""Intel's random resizing and cropping, which any data layer may ask for."""

from __future__ import annotations

import math

import numpy as np

from dragonlite.caffe.data.interpolation import resampled
from dragonlite.caffe.data.transform import Window
from dragonlite.caffe.forks.ssd.images import interpolation
from dragonlite.core.memory import Array
from dragonlite.errors import NetError
from dragonlite.proto import Message


def _with_shorter_side(
    image: Array, side: int, settings: Message, rng: np.random.Generator
) -> Array:
    height, width = (max(int(x * side / min(image.shape[1:])), side) for x in image.shape[1:])
    return resampled(image, height, width, interpolation(settings, rng))


def random_size(image: Array, transform: Message, rng: np.random.Generator) -> Array:
    p = transform.random_resize_param
    low, high = sorted((p.min_size or min(image.shape[1:]), p.max_size or max(image.shape[1:])))
    return _with_shorter_side(image, int(rng.integers(low, high + 1)), p.resize_param, rng)


def random_part(image: Array, transform: Message, rng: np.random.Generator) -> Array:
    p = transform.random_aspect_ratio_param
    side = transform.crop_size
    size = np.array(image.shape[1:])
    if not (side and 0 < p.aspect_ratio_change <= 1 and 0 < p.min_area_ratio <= p.max_area_ratio):
        fix = "set crop_size, an aspect_ratio_change from 0 to 1, and a range of areas above 0"
        raise NetError("random_aspect_ratio_param cannot make a crop", fix=fix)
    for _ in range(p.max_attempt):
        mean = math.sqrt(rng.uniform(p.min_area_ratio, p.max_area_ratio) * size.prod())
        change = rng.uniform(p.aspect_ratio_change, 1 / p.aspect_ratio_change)
        sides = rng.permutation([int(mean * change), int(mean / change)]).clip(1)
        if (sides <= size).all():
            top, left = rng.integers(size - sides + 1)
            part = Window(top, left, sides[0], sides[1], False).of(image)
            return resampled(part, side, side, interpolation(p.resize_param, rng))
    return _with_shorter_side(image, side, p.resize_param, rng)
