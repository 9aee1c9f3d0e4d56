"""Dragon's proposals, which may read and feed a feature pyramid, and its ROIAlign."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dragonlite import ops
from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.registry import layer
from dragonlite.caffe.forks.checks import require_positive
from dragonlite.caffe.forks.rcnn.proposal import Proposal
from dragonlite.caffe.forks.rcnn.regions import any_regions, bins_of
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import symbol
from dragonlite.errors import blaming
from dragonlite.graph.op import Spec
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.proposals import Proposals, by_level, pyramid_grids

_BLOCK = "proposal_param"
_MOST_BOTTOMS = 35  # a pyramid of 32 levels, which is more than any image has
# ROIAlign has no field for the samples along each side of a bin.
_SAMPLING_RATIO = 2


@dataclass(frozen=True)
class PyramidProposal(Proposal):
    """Proposed regions without scores, as one result for each level of a feature pyramid."""

    levels: range
    #: A region whose side is `canonical_size` goes to `canonical_level`.
    canonical_level: int
    canonical_size: float

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        return [super().initial_shapes(*shapes)[0]] * len(self.levels)

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        counts = (symbol(f"the count of regions at level {level}") for level in self.levels)
        return [Spec((count, 5), FLOAT32) for count in counts]

    def reference(self, *inputs: Array) -> Any:
        regions, _ = super().reference(*inputs)
        return by_level(regions, self.levels, self.canonical_level, self.canonical_size)


def _proposal(ctx: LayerContext) -> Proposal:
    p, strides = ctx.proto.proposal_param, len(ctx.proto.proposal_param.stride)
    if strides > 1 and len(ctx.proto.bottom) != strides + 3:
        fix = "give a feature map for each, and then the scores, the offsets and im_info"
        raise ctx.error(f"it has {strides} strides", f"{_BLOCK}.stride", fix)
    grids = pyramid_grids(p.stride, p.ratio, p.scale)
    counts = p.pre_nms_top_n or None, p.post_nms_top_n or None
    proposals = Proposals(grids, *counts, p.nms_thresh, p.min_size, keeps_small=True)
    if ctx.top_count == 1:
        return Proposal(proposals)
    levels = range(p.min_level, p.max_level + 1)
    if len(levels) != ctx.top_count:
        message = f"it has {ctx.top_count} tops for levels {p.min_level} to {p.max_level}"
        raise ctx.error(message, "top", "give one top, or one for each level")
    require_positive(ctx, _BLOCK, "canonical_scale")
    return PyramidProposal(proposals, levels, p.canonical_level, p.canonical_scale)


@layer("Proposal", (3, _MOST_BOTTOMS), (1, None), kind="operator", constants=range(_MOST_BOTTOMS))
def proposal(ctx: LayerContext) -> Proposal:
    if not ctx.proto.proposal_param.stride:
        raise ctx.error("it has Dragon's fields, but no stride", _BLOCK, "set stride")
    require_positive(ctx, _BLOCK, "stride", "ratio", "scale")
    with blaming(ctx.origin(_BLOCK)):
        return _proposal(ctx)


@layer("ROIAlign", bottoms=2, tops=1, constants=[1], first_shapes=any_regions)
def roi_align(ctx: LayerContext, x: Tensor, rois: Tensor) -> Tensor:
    return ops.roi_align(x, rois, *bins_of(ctx, x), _SAMPLING_RATIO)
