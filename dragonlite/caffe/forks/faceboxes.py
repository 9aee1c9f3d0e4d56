"""FaceBoxes (sfzhang15/FaceBoxes): denser priors for small faces, and square crops."""

from __future__ import annotations

import numpy as np

from dragonlite.caffe.catalog.data import read_ahead
from dragonlite.caffe.data.source import BatchSource
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.boxes import centred
from dragonlite.caffe.forks.ssd.augmentation import Augmentation
from dragonlite.caffe.forks.ssd.data import TRAITS, AnnotatedSource
from dragonlite.caffe.forks.ssd.priors import box_sizes, priors
from dragonlite.caffe.formats.dialects.signs import FACEBOXES_DENSITY
from dragonlite.core.memory import Array
from dragonlite.graph.tensor import Tensor
from dragonlite.proto import Message

# A face is kept only if both its sides have more pixels than this.
_LEAST_SIDE = 16


@layer("PriorBox", bottoms=2, tops=1, constants=[0, 1])
def prior_box(ctx: LayerContext, features: Tensor, image: Tensor) -> Tensor:
    p, usual = ctx.proto.prior_box_param, box_sizes(ctx, cut=True)
    sizes, shifts, each = [], [], len(usual) // len(p.min_size)
    for start in range(0, len(usual), each):
        (side, _), *others = usual[start : start + each]
        density = FACEBOXES_DENSITY.get(int(side), 1)
        steps = [(step - density // 2) * side / 4 for step in range(density)]
        sizes += [(side - 1, side - 1)] * density**2 + others
        shifts += [(x, y) for y in steps for x in steps] + [(0.0, 0.0)] * len(others)
    return priors(ctx, features, image, sizes, (p.offset, p.offset), shifts)


class _SquareCrops(Augmentation):
    def crop_sides(
        self, p: Message, count: int, size: tuple[int, ...], rng: np.random.Generator
    ) -> Array:
        return rng.uniform(p.min_scale, p.max_scale, (count, 1)) * min(size) / size[::-1]

    def emits(self, frame: Array, boxes: Array, size: tuple[int, ...]) -> Array:
        p, kept = self.settings.emit_constraint, super().emits(frame, boxes, size)
        large = (centred(boxes)[:, 2:] * size[::-1] + 1 > _LEAST_SIDE).all(1)
        return kept & large if p.emit_type == p.CENTER else kept


@layer("AnnotatedData", 0, (1, 2), **TRAITS)
def annotated_data(ctx: LayerContext) -> BatchSource:
    return read_ahead(ctx, AnnotatedSource(ctx, _SquareCrops(ctx.proto, ctx.phase)))
