"""Temporal segment networks (yjxiong/caffe), which stack snippets of a video as channels."""

from __future__ import annotations

import re

import numpy as np

from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.data.place import Place
from dragonlite.caffe.data.resize import resize
from dragonlite.caffe.data.samples import Sample
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.data.transform import Window
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.caffe.forks.clips import BLOCK, ClipSource
from dragonlite.core.memory import Array
from dragonlite.core.sizes import replaced
from dragonlite.errors import ShapeError
from dragonlite.proto import Message

_SCALES = (1, 0.875, 0.75, 0.66)
# Where fix_crop may put a crop, as (top, left) in quarters of the spare pixels: the four corners
# and the centre, and then eight more for more_fix_crop.
_PLACES = [
    (0, 0),
    (0, 4),
    (4, 0),
    (4, 4),
    (2, 2),
    (0, 2),
    (4, 2),
    (2, 0),
    (2, 4),
    (1, 1),
    (1, 3),
    (3, 1),
    (3, 3),
]
_PATTERN = re.compile(r"[^%]*(%c[^%]*)?%0?\d?d[^%]*")


def _planes(p: Message) -> int:
    return int(
        p.num_segments * p.new_length * (2 if p.modality == p.FLOW else 1 if p.grayscale else 3)
    )


class _Segments(ClipSource):
    number = "frames"
    own_fields = "fix_crop more_fix_crop multi_scale max_distort scale_ratios is_flow"

    def __init__(self, ctx: LayerContext):
        p, self._cropping = ctx.proto.video_data_param, ctx.proto.transform_param
        require_positive(ctx, BLOCK, "num_segments")
        self._pattern = p.name_pattern or (
            "flow_%c_%04d.jpg" if p.modality == p.FLOW else "image_%04d.jpg"
        )
        if not (match := _PATTERN.fullmatch(self._pattern)) or bool(match[1]) != (
            p.modality == p.FLOW
        ):
            fix = "write it like image_%04d.jpg, or for FLOW like flow_%c_%04d.jpg"
            raise ctx.error(f"name_pattern is {self._pattern!r}", f"{BLOCK}.name_pattern", fix)
        means = list(self._cropping.mean_value)
        super().__init__(ctx, (means * _planes(p))[: _planes(p)])

    def sample(self, entry: tuple[str, int, int], rng: np.random.Generator, place: Place) -> Sample:
        p, (folder, duration, label) = self.settings, entry
        each = duration // p.num_segments
        room, starts = each - p.new_length + 1, np.zeros(p.num_segments, int)
        if room > 0:
            starts = np.arange(p.num_segments) * each + (
                rng.integers(room, size=len(starts)) if self.training else room // 2
            )
        numbers = (starts[:, None] + np.arange(p.new_length) + 1).ravel().tolist()
        is_flow = p.modality == p.FLOW
        names = [
            self._pattern % key
            for n in numbers
            for key in ([("x", n), ("y", n)] if is_flow else [n])
        ]
        frames = self.frames(folder, names, not (is_flow or p.grayscale))
        planes = frames.reshape(-1, *frames.shape[2:])
        if self.training and self._cropping.crop_size:
            planes = self._cropped(planes, rng)
        window = self.transform.window(planes.shape, rng)
        if window.mirrored and self._cropping.is_flow:
            planes[::2] = 255 - planes[::2]
        return self.transform.applied(planes, window), np.array(label)

    def _cropped(self, planes: Array, rng: np.random.Generator) -> Array:
        p, size = self._cropping, planes.shape[1:]
        if not (p.multi_scale or p.fix_crop):
            return planes
        sides = [p.crop_size] * 2
        if p.multi_scale:
            lengths = [int(min(size) * ratio) for ratio in p.scale_ratios or _SCALES]
            lengths = [p.crop_size if abs(x - p.crop_size) < 3 else x for x in lengths]
            pairs = [
                [a, b]
                for i, a in enumerate(lengths)
                for j, b in enumerate(lengths)
                if abs(i - j) <= max(p.max_distort, 0)
            ]
            sides = pairs[rng.integers(len(pairs))]
        if (slack := np.subtract(size, sides)).min() < 0 or min(sides) < 1:
            raise ShapeError(f"a crop of {sides} does not fit frames of {size}", fix="crop less")
        if p.fix_crop:
            top, left = slack // 4 * _PLACES[rng.integers(len(_PLACES) if p.more_fix_crop else 5)]
        else:
            top, left = rng.integers(slack + 1)
        return resize(
            Window(top, left, sides[0], sides[1], False).of(planes), p.crop_size, p.crop_size
        )


def _assumed_tops(proto: Message, images: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [replaced(images, 1, _planes(proto.video_data_param)), images[:1]]


@layer("VideoData", 0, (1, 2), kind="source", source_block=BLOCK, assumed_shapes=_assumed_tops)
def video_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, _Segments(ctx))
