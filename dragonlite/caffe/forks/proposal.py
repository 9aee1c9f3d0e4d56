"""Region proposals: the Proposal layers, and a stand-in for Faster R-CNN's Python layer."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dragonlite.caffe.engine.context import LayerContext
from dragonlite.caffe.engine.operator_layer import LayerOp
from dragonlite.caffe.engine.registry import LayerType, layer
from dragonlite.caffe.forks.checks import given, require_positive
from dragonlite.core.dtypes import FLOAT32
from dragonlite.core.memory import Array
from dragonlite.core.sizes import symbol
from dragonlite.errors import blaming
from dragonlite.graph.op import Spec
from dragonlite.graph.tensor import Tensor
from dragonlite.ops.proposals import AnchorGrid, Proposals, anchor_sizes, by_level, pyramid_grids

_BLOCK = "proposal_param"
_MOST_BOTTOMS = 35  # a pyramid of 32 levels, which is more than any image has
_PVANET_FIELDS = ("feat_stride", "base_size", "pre_nms_topn", "post_nms_topn")

# Faster R-CNN's defaults. The counts are of boxes before and after suppression.
_BASE, _RATIOS, _SCALES = 16, (0.5, 1, 2), (8, 16, 32)
_TRAIN_COUNTS, _TEST_COUNTS = (12000, 2000), (6000, 300)

# One entry of a flat YAML mapping, whose value is a number or a list of them.
_ENTRY = re.compile(
    r"""[\s,{]* ['"]?(\w+)['"]? \s*:\s* (?:!!python/\w+\s*)?
        (\[[^\]]*\] | \([^)]*\) | [^\s,}]+) [\s,}]*""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Proposal(LayerOp):
    """Regions and their scores, from any feature maps and then scores, offsets and image sizes."""

    proposals: Proposals

    def initial_shapes(self, *shapes: tuple[int, ...]) -> Sequence[tuple[int, ...]]:
        scores, offsets, _ = shapes[-3:]
        images = (*scores[:1], 3)  # its declared shape may be a placeholder: a pass checks it
        self.proposals.check(scores, offsets, images, shapes[: len(self.proposals.grids)])
        return [(1, 5), (1, 1, 1, 1)]

    def results(self, *inputs: Tensor) -> Sequence[Spec]:
        count = symbol("the count of regions", self.proposals.after or 300)
        return [Spec((count, 5), FLOAT32), Spec((count, 1), FLOAT32)]

    def reference(self, *inputs: Array) -> Any:
        maps = [x.shape for x in inputs[: len(self.proposals.grids)]]
        scores, offsets, images = inputs[-3:]
        rows = self.proposals(scores, offsets, images, maps)
        return [rows[:, :5], rows[:, 5:]]


@dataclass(frozen=True)
class PyramidProposal(Proposal):
    """The same regions, without their scores, as one result for each level of a feature pyramid."""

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


def _require_plain_wiring(ctx: LayerContext) -> None:
    if len(ctx.proto.bottom) != 3:
        fix = "give the scores, the offsets and im_info"
        raise ctx.error(f"it has {len(ctx.proto.bottom)} bottoms, but takes 3", "bottom", fix)
    if len(ctx.proto.top) not in (1, 2):
        fix = "name one for the regions, and one for their scores if you want them"
        raise ctx.error(f"it has {len(ctx.proto.top)} tops, but takes 1 or 2", "top", fix)


def _dragon(ctx: LayerContext) -> Proposal:
    """The operator of Dragon's Proposal layer, which may read and feed a feature pyramid."""
    p, strides = ctx.proto.proposal_param, len(ctx.proto.proposal_param.stride)
    if others := given(ctx, _BLOCK, *_PVANET_FIELDS):
        message = f"it mixes Dragon's stride and PVANet's {others[0]}"
        raise ctx.error(message, f"{_BLOCK}.{others[0]}", "keep the fields of one fork")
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
    p = ctx.proto.proposal_param
    require_positive(ctx, _BLOCK, "stride", "feat_stride", "base_size", "ratio", "scale")
    if p.stride:
        with blaming(ctx.origin(_BLOCK)):
            return _dragon(ctx)
    if given(ctx, _BLOCK, "pre_nms_top_n", "post_nms_top_n"):
        raise ctx.error("it has Dragon's fields, but no stride", _BLOCK, "set stride")
    _require_plain_wiring(ctx)
    sizes = anchor_sizes(p.base_size, p.ratio or _RATIOS, p.scale or _SCALES, halves_up=True)
    grid = AnchorGrid(p.feat_stride, p.base_size, sizes)
    counts = p.pre_nms_topn or None, p.post_nms_topn or None
    return Proposal(Proposals((grid,), *counts, p.nms_thresh, p.min_size))


def _rpn_settings(ctx: LayerContext) -> dict[str, Sequence[float]]:
    """The stride, ratios and scales in the `param_str` of Faster R-CNN's Python layer."""
    text, field = ctx.proto.python_param.param_str.strip(), "python_param.param_str"
    settings: dict[str, Sequence[float]] = {
        "feat_stride": [16],
        "ratios": _RATIOS,
        "scales": _SCALES,
    }
    fix = (
        "the built-in proposal layer takes numbers for feat_stride, ratios and scales; "
        "for more, put your own rpn package on PYTHONPATH"
    )
    if _ENTRY.sub("", text):
        raise ctx.error(f"param_str {text!r} cannot be read", field, fix)
    for name, written in _ENTRY.findall(text):
        try:
            value = ast.literal_eval(written)
            values = [float(x) for x in (value if isinstance(value, list | tuple) else [value])]
        except (ValueError, SyntaxError, TypeError):
            values = []
        one_stride = name != "feat_stride" or (len(values) == 1 and 1 <= values[0] < 2**31)
        if name not in settings or not values or not one_stride:
            raise ctx.error(f"param_str has {name}: {written}", field, fix)
        settings[name] = values
    return settings


def _rpn_proposal(ctx: LayerContext) -> Proposal:
    _require_plain_wiring(ctx)
    settings = _rpn_settings(ctx)
    with blaming(ctx.origin("python_param.param_str")):
        sizes = anchor_sizes(_BASE, settings["ratios"], settings["scales"])
    grid = AnchorGrid(int(settings["feat_stride"][0]), _BASE, sizes)
    return Proposal(Proposals((grid,), *(_TRAIN_COUNTS if ctx.training else _TEST_COUNTS)))


#: Python layers that we have built in, by module and class.
STAND_INS: dict[tuple[str, str], LayerType] = {
    ("rpn.proposal_layer", "ProposalLayer"): LayerType("operator", _rpn_proposal, 3, (1, 2)),
}
