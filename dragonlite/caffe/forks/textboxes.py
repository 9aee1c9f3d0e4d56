"""TextBoxes (MhLiao/TextBoxes), in which each prior has a twin half a cell lower."""

from __future__ import annotations

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.ssd.priors import box_sizes, interleaved, priors
from dragonlite.graph.tensor import Tensor


@layer("PriorBox", bottoms=2, tops=1, constants=[0, 1])
def prior_box(ctx: LayerContext, features: Tensor, image: Tensor) -> Tensor:
    p, sizes = ctx.proto.prior_box_param, box_sizes(ctx, cut=False)
    p.clip = p.clip or not p.HasField("clip")
    return interleaved([priors(ctx, features, image, sizes, (0.5, y)) for y in (0.5, 1)])
