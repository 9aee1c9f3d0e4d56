"""NVIDIA's random resizing, which any data layer may ask for."""

from __future__ import annotations

import numpy as np

from dragonlite.caffe.data.interpolation import resampled
from dragonlite.core.memory import Array
from dragonlite.proto import Message


def random_size(image: Array, p: Message, rng: np.random.Generator) -> Array:
    def between(name: str) -> float:
        return float(
            rng.uniform(*sorted(getattr(p, f"{name}_{end}") for end in ("lower", "upper")))
        )

    old = np.array(image.shape[1:])
    size = old.astype(float)
    if p.img_rand_resize_lower and p.img_rand_resize_upper:
        low, high = sorted((p.img_rand_resize_lower, p.img_rand_resize_upper))
        size *= rng.integers(low, high + 1) / old.min()
    if p.rand_resize_ratio_lower >= 1 and p.rand_resize_ratio_upper > 1:
        longer = rng.integers(2) if old[0] == old[1] else old.argmax()
        size[longer] = size[1 - longer] * between("rand_resize_ratio")
    for axis, name in enumerate(("vertical_stretch", "horizontal_stretch")):
        if getattr(p, f"{name}_lower") > 0 and getattr(p, f"{name}_upper") > 0:
            size[axis] *= between(name)
    new = np.maximum(np.floor(size + 0.5).astype(int), max(p.crop_size, 1))
    new = new if p.allow_upscale else np.minimum(new, old)
    method = p.interpolation_algo_down if (new <= old).all() else p.interpolation_algo_up
    return resampled(image, new[0], new[1], p.InterpolationAlgo.Name(method).removeprefix("INTER_"))
